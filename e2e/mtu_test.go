package e2e

import (
	"encoding/binary"
	"errors"
	"net"
	"net/netip"
	"os"
	"syscall"
	"testing"
	"time"

	"github.com/gopacket/gopacket"
	"github.com/gopacket/gopacket/layers"
	"golang.org/x/net/icmp"
	"golang.org/x/net/ipv4"
	"golang.org/x/net/ipv6"
	"golang.org/x/sys/unix"

	"fairlead/internal/lab"
	"fairlead/internal/lab/testlab"
	"fairlead/internal/site"
)

func TestPacketTooBigReachesTheConnectionsBackend(t *testing.T) {
	t.Parallel()
	eachTable(t, func(t *testing.T, keys lab.Keys) {
		s := newSite(t, lab.Options{})
		balancers, backends := s.addBalancers("lb1", "lb2"), s.addBackends("a", "b", "c")
		s.start(lab.Service{Name: "web", Keys: keys})
		s.steer(balancers[0])
		conns := []*lab.Conn{s.dialTo(backends[0], lab.VIP4), s.dialTo(backends[0], lab.VIP6)}
		s.steer(balancers[1])

		check := func(name string, mtu int) {
			t.Run(name, func(t *testing.T) {
				s := s.on(t)
				for _, conn := range conns {
					s.sendShortQuote(conn, backends)
				}
				// Replies of this size get through only if the backend hears what the router says of them.
				s.must(testlab.LimitClientMTU(s.Lab, mtu))
				for _, conn := range conns {
					s.must(conn.Exchange(s.ctx(), 32<<10))
				}
			})
		}
		check("as the current backend", 1400)
		s.drainBackend(backends[0])
		check("as the previous backend", 1300)
	})
}

// sendShortQuote sends a "packet too big" that quotes only 8 bytes of TCP, and checks who gets it.
func (s *testSite) sendShortQuote(conn *lab.Conn, backends []*lab.Host) {
	s.t.Helper()
	vip, network := conn.Flow.VIP.Addr(), "ip6:ipv6-icmp"
	if vip.Is4() {
		network = "ip4:icmp"
	}

	sockets := map[string]net.PacketConn{}
	for _, h := range backends {
		sockets[h.Name] = s.listen(h, network, "")
	}
	message, err := tooBig(conn.Flow, s.expectedSequence(conn))
	s.must(err, sendRaw(s.listen(s.Client, network, ""), vip, message))

	receive := func(socket net.PacketConn) error {
		for packet := make([]byte, 1500); ; {
			_, from, err := socket.ReadFrom(packet)
			if err != nil || from.String() == conn.Flow.Client.Addr().String() {
				return err
			}
		}
	}
	s.must(receive(sockets[conn.Answer.Backend]))
	for name, socket := range sockets {
		s.must(socket.SetReadDeadline(time.Now().Add(20 * time.Millisecond)))
		if err := receive(socket); !errors.Is(err, os.ErrDeadlineExceeded) {
			s.t.Errorf("%s got an extra error about %v, which is on %s", name, conn.Flow, conn.Answer.Backend)
		}
	}
}

// expectedSequence returns the sequence number of the next segment for the client, which only TCP's repair mode tells.
func (s *testSite) expectedSequence(conn *lab.Conn) uint32 {
	const receiveQueue = 1
	var sequence int
	raw, err := conn.Socket.(*net.TCPConn).SyscallConn()
	s.must(err)
	s.must(raw.Control(func(fd uintptr) {
		set := func(option, value int) error { return unix.SetsockoptInt(int(fd), unix.SOL_TCP, option, value) }
		s.must(set(unix.TCP_REPAIR, unix.TCP_REPAIR_ON), set(unix.TCP_REPAIR_QUEUE, receiveQueue))
		sequence, err = unix.GetsockoptInt(int(fd), unix.SOL_TCP, unix.TCP_QUEUE_SEQ)
		s.must(err, set(unix.TCP_REPAIR, unix.TCP_REPAIR_OFF_NO_WP))
	}))
	return uint32(sequence)
}

// tooBig names an MTU that changes nothing.
func tooBig(flow site.Flow, sequence uint32) ([]byte, error) {
	const mtu = 1500
	from, to := flow.VIP.Addr().AsSlice(), flow.Client.Addr().AsSlice()
	var header gopacket.SerializableLayer = &layers.IPv6{Version: 6, Length: mtu, NextHeader: layers.IPProtocolTCP, HopLimit: 60, SrcIP: from, DstIP: to}
	if flow.VIP.Addr().Is4() {
		header = &layers.IPv4{Version: 4, IHL: 5, Length: mtu + 40, Flags: layers.IPv4DontFragment, Protocol: layers.IPProtocolTCP, TTL: 60, SrcIP: from, DstIP: to}
	}
	tcp := make([]byte, 8)
	binary.BigEndian.PutUint16(tcp, flow.VIP.Port())
	binary.BigEndian.PutUint16(tcp[2:], flow.Client.Port())
	binary.BigEndian.PutUint32(tcp[4:], sequence)
	quote := gopacket.NewSerializeBuffer()
	if err := gopacket.SerializeLayers(quote, gopacket.SerializeOptions{ComputeChecksums: true}, header, gopacket.Payload(tcp)); err != nil {
		return nil, err
	}
	message := icmp.Message{Type: ipv6.ICMPTypePacketTooBig, Body: &icmp.RawBody{Data: append(binary.BigEndian.AppendUint32(nil, mtu), quote.Bytes()...)}}
	if flow.VIP.Addr().Is4() {
		const fragmentationNeeded = 4
		message.Type, message.Code = ipv4.ICMPTypeDestinationUnreachable, fragmentationNeeded
	}
	return message.Marshal(nil)
}

func TestClientLearnsTheMTUOfTheTunnel(t *testing.T) {
	t.Parallel()
	const underlay, fouOverIPv4, udpHeader = 1500, 20 + 8, 8
	s := newSite(t, lab.Options{MTU: underlay, AgentKeys: lab.Keys{"clamp_mss": "false"}})
	lb := s.addBalancers("lb1")[0]
	s.addBackends("a")
	s.start(lab.Service{Name: "web"}, lab.Service{Name: "game", Protocol: site.UDP}, lab.Service{Name: "upload", VIPs: []netip.Addr{otherVIP}, Keys: adaptive()})

	for vip, ipHeader := range map[netip.Addr]int{lab.VIP4: ipv4.HeaderLen, lab.VIP6: ipv6.HeaderLen} {
		dropped := total(s.report(lb).Drops)
		conn, exactFit := s.dial(site.UDP, vip, 0), underlay-fouOverIPv4-ipHeader-udpHeader
		s.must(conn.Exchange(s.ctx(), exactFit))
		// The client's own kernel is the judge of whether the error is well-formed.
		if err := conn.Exchange(s.ctx(), underlay-ipHeader-udpHeader); !errors.Is(err, syscall.EMSGSIZE) {
			t.Fatalf("a full packet to %s: %v, want %v", vip, err, syscall.EMSGSIZE)
		}
		routes, err := s.Client.Netlink.RouteGet(vip.AsSlice())
		if s.must(err); routes[0].MTU != underlay-fouOverIPv4 {
			t.Errorf("the client takes the MTU towards %s for %d, want %d", vip, routes[0].MTU, underlay-fouOverIPv4)
		}
		s.await(func() error { return atLeast("drops counted", int(total(s.report(lb).Drops)-dropped), 1) })
	}
	for _, vip := range []netip.Addr{lab.VIP4, lab.VIP6, otherVIP} {
		_, err := s.Client.Upload(s.ctx(), vip, 1<<20)
		s.must(err)
	}
}

func TestUploadsFitTheTunnelThoughClientsDropICMP(t *testing.T) {
	t.Parallel()
	for name, overIPv6 := range map[string]bool{"IPv4 backends": false, "IPv6 backends": true} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			s := newSite(t, lab.Options{MTU: 1500})
			s.addBalancers("lb1")
			backends := s.addBackends("a", "b")
			s.start(lab.Service{Name: "web", OverIPv6: overIPv6}, lab.Service{Name: "gue", VIPs: []netip.Addr{otherVIP}, OverIPv6: overIPv6, Keys: adaptive()})
			_, err := s.Client.Run(s.ctx(), "sh", "-ec", "iptables -A INPUT -p icmp -j DROP; ip6tables -A INPUT -p icmpv6 --icmpv6-type packet-too-big -j DROP")
			s.must(err)
			var conns []*lab.Conn
			for _, vip := range []netip.Addr{lab.VIP4, lab.VIP6, otherVIP} {
				conns = append(conns, s.dialTo(backends[0], vip))
			}
			// After the drain they take a second hop, which has the largest header.
			s.drainBackend(backends[0])
			for _, conn := range conns {
				s.must(conn.Exchange(s.ctx(), 32<<10))
				_, err := s.Client.Upload(s.ctx(), conn.Flow.VIP.Addr(), 1<<20)
				s.must(err)
			}
			s.shell(backends[1], "nft list ruleset | nft --check --file -")
		})
	}
}
