package ebpf

import (
	"bytes"
	"encoding/binary"
	"net"
	"net/netip"
	"strings"
	"testing"

	"github.com/gopacket/gopacket"
	"github.com/gopacket/gopacket/layers"
	"golang.org/x/sys/unix"

	"fairlead/internal/lab/labtest"
	"fairlead/internal/lab/netns"
)

// hopScenarios use real sockets. Each leaves the site fit for the next, so that the guest can share one among them.
var hopScenarios = []struct {
	name string
	run  func(*testing.T, *hopSite)
}{
	{"old connections take the second hop and new ones stay", oldConnectionsHop},
	{"a packet that nobody holds hops once", strayPacketHopsOnce},
	{"the second hop may be of the other family", hopChangesFamily},
	{"an ICMP error follows its flow through both hops", errorFollowsFlow},
	{"a UDP flow stays with its connected socket", udpFlowStays},
	{"handshakes by SYN cookie finish on a dual-stack listener", cookieHandshakes},
	{"of two half-open backends the answered one finishes", bothHalfOpen},
	{"TIME_WAIT keeps its packets", timeWaitStays},
	{"an old socket hides no live one", oldSocketHidesNothing},
	{"a bad inner checksum is rejected", badChecksumRejected},
	{"headers outside the linear part are read", nonLinearPacket},
	{"the host's tunnel to itself delivers once", tunnelToSelf},
	{"the tunnel probe is answered for known senders only", probeAnswered},
	{"the host's own XDP balancer hands packets over", balancerOnBackend},
	{"tunnel packets that were joined are dropped and counted", joinedPacketsDropped},
	{"the first hop asks one holder after another", holdersAreAsked},
	{"a full-size packet fits every leg, and is counted once", fullSizePacketWalks},
	{"a new UDP flow goes to the current backend", newFlowGoesToCurrent},
	{"fragments follow their flow", fragmentsFollowTheirFlow},
	{"a SYN goes to the current backend", synGoesToCurrent},
	{"an unclaimed packet is reset only by a host that is sure", unclaimedPackets},
	{"a dead doubtful holder hides no other", doubtfulComesLater},
	{"a stock holder comes last", stockComesLast},
	{"a holder answers without tables", holderNeedsNoTable},
	{"holders may be of the other family", holdersOfOtherFamily},
	{"a new image ends the walks under way", imageChangesInMidWalk},
	{"translated connections stay with their pod", translatedStay},
	{"translated connections are found in a list", translatedHolder},
}

func TestRedirector(t *testing.T) {
	t.Parallel()
	for _, scenario := range hopScenarios {
		t.Run(scenario.name, func(t *testing.T) {
			t.Parallel()
			scenario.run(t, newHopSite(t))
		})
	}
}

func oldConnectionsHop(t *testing.T, s *hopSite) {
	serveWeb(t, s.a, s.b, s.c)
	inEachTunnel(t, func(t *testing.T, kind tunnelKind, v6 bool) {
		s.steer(t, kind, s.a)
		old := s.connect(t, v6, s.a)
		// No router sent the packet to b, and one did to c.
		for _, newcomer := range []*hopBackend{s.b, s.c} {
			s.steer(t, kind, newcomer, s.a)
			before := newcomer.stats(t).SecondHops["web"]
			newcomer.run(t, "ip neighbour flush dev eth0")
			expectEcho(t, old)
			if newcomer.stats(t).SecondHops["web"] == before {
				t.Errorf("%s counted no second hop", newcomer.name)
			}
			recent := s.connect(t, v6, newcomer)

			// A balancer that lags still reaches both.
			s.setBalancer(func(packet []byte) {
				sendTunnel(s.socket, kind.encap, packet, s.a.address.in(kind.outer6), newcomer.address.in(kind.outer6))
			})
			expectEcho(t, recent)
			expectEcho(t, old)
		}
	})
}

func strayPacketHopsOnce(t *testing.T, s *hopSite) {
	serveWeb(t, s.c)
	inEachTunnel(t, func(t *testing.T, kind tunnelKind, v6 bool) {
		s.steer(t, kind, s.c)
		c := s.connect(t, v6, s.c)
		before := s.a.stats(t)
		s.steer(t, kind, s.b, s.a)
		expectReset(t, c)
		if after := s.a.stats(t); after.SecondHops["web"] != before.SecondHops["web"] || after.Services["web"] == before.Services["web"] {
			t.Errorf("the second hop did not keep the packet: %+v", after)
		}
	})
}

func hopChangesFamily(t *testing.T, s *hopSite) {
	serveWeb(t, s.a)
	inEachTunnel(t, func(t *testing.T, kind tunnelKind, v6 bool) {
		s.steer(t, tunnelKind{kind.encap, !kind.outer6}, s.a)
		old := s.connect(t, v6, s.a)
		slots := []netip.Addr{s.b.address.in(kind.outer6), s.a.address.in(!kind.outer6)}
		for i, b := range []*hopBackend{s.b, s.a} {
			state := hopState(kind.encap, slots[i], slots...)
			state.TunnelSources = hopNear.subnets()
			labtest.Must(t, b.redirector.Apply(t.Context(), state))
		}
		s.setBalancer(func(packet []byte) { sendTunnel(s.socket, kind.encap, packet, slots...) })
		expectEcho(t, old)
	})
}

func TestRedirectorWithoutSecondHopBreaksConnections(t *testing.T) {
	t.Parallel()
	s := newHopSite(t)
	serveWeb(t, s.a, s.b)
	s.b.cfg.NoSecondHop = true
	s.b.restart(t)
	inEachTunnel(t, func(t *testing.T, kind tunnelKind, v6 bool) {
		s.steer(t, kind, s.a)
		old := s.connect(t, v6, s.a)
		s.steer(t, kind, s.b, s.a)
		expectReset(t, old)
	})
}

func TestRedirectorCarriesJumboUploadsWithAndWithoutGRO(t *testing.T) {
	t.Parallel()
	s := newHopSite(t)
	serveWeb(t, s.a)
	inEachTunnel(t, func(t *testing.T, kind tunnelKind, v6 bool) {
		for _, gro := range []bool{true, false} {
			labtest.Must(t, s.a.SetOffload("eth0", netns.GRO, gro), s.b.SetOffload("eth0", netns.GRO, gro))
			s.steer(t, kind, s.a)
			c := s.connect(t, v6, s.a)
			expectUpload(t, c, 2<<20)
			s.steer(t, kind, s.b, s.a)
			expectUpload(t, c, 2<<20)
		}
	})
	for _, b := range []*hopBackend{s.a, s.b} {
		for reason, n := range b.stats(t).Drops {
			// A last acknowledgement may meet the next subtest's backends.
			if n > 0 && !strings.Contains(reason, "unknown") {
				t.Errorf("%s dropped %d as %s", b.name, n, reason)
			}
		}
	}
}

func errorFollowsFlow(t *testing.T, s *hopSite) {
	serveWeb(t, s.a)
	mtu := hopMTU - 100
	inEachTunnel(t, func(t *testing.T, kind tunnelKind, v6 bool) {
		toA, sent := s.configure(t, kind, s.a), make(chan *layers.TCP, 10_000)
		s.setBalancer(func(packet []byte) {
			offer(sent, tcpOf(packet))
			toA(packet)
		})
		port := layers.TCPPort(s.connect(t, v6, s.a).LocalAddr().(*net.TCPAddr).Port)
		// The error must quote the sequence number that the server would send next, which the last segment acknowledges.
		var next uint32
		learnt := func() bool {
			for len(sent) > 0 {
				if tcp := <-sent; tcp != nil && tcp.SrcPort == port {
					next = tcp.Ack
				}
			}
			reply := serializeLayers(networkLayer(hopVIP.in(v6), hopClient.in(v6), layers.IPProtocolTCP),
				gopacket.Payload(binary.BigEndian.AppendUint64(nil, 80<<48|uint64(port)<<32|uint64(next))))
			s.configure(t, kind, s.b, s.a)(tooBigPacket(hopFar.in(v6), hopVIP.in(v6), mtu, reply))
			routes, err := s.a.Netlink.RouteGet(hopClient.in(v6).AsSlice())
			labtest.Must(t, err)
			return routes[0].MTU == mtu
		}
		mtu -= 100
		labtest.Eventually(t, "a to learn the path's MTU", learnt)
	})
}

func udpFlowStays(t *testing.T, s *hopSite) {
	inEachTunnel(t, func(t *testing.T, kind tunnelKind, v6 bool) {
		vip, dns := netip.AddrPortFrom(hopVIP.in(v6), 80), netip.AddrPortFrom(hopVIP.in(v6), 53)
		old, recent := netip.AddrPortFrom(hopClient.in(v6), 1111), netip.AddrPortFrom(hopClient.in(v6), 2222)
		onA, onB := udpSocket(t, s.a.Namespace, vip, old), udpSocket(t, s.b.Namespace, vip, netip.AddrPort{})
		send := s.configure(t, kind, s.b, s.a)

		udpSocket(t, s.a.Namespace, dns, old)
		resolver := udpSocket(t, s.b.Namespace, dns, netip.AddrPort{})
		send(udpPacket(old, dns, []byte("query")))
		expectDatagram(t, resolver, "query")
		if hops := s.b.stats(t).SecondHops["dns"]; hops > 0 {
			t.Errorf("%d datagrams took a second hop", hops)
		}

		if kind.encap == GUE {
			// XDP visits the previous backend first.
			send = func(packet []byte) {
				sendTunnel(s.socket, GUE, packet, s.a.address.in(kind.outer6), s.b.address.in(kind.outer6))
			}
		}
		send(udpPacket(old, vip, []byte("old")))
		send(udpPacket(recent, vip, []byte("new")))
		expectDatagram(t, onA, "old")
		expectDatagram(t, onB, "new")
	})
}

func badChecksumRejected(t *testing.T, s *hopSite) {
	inEachTunnel(t, func(t *testing.T, kind tunnelKind, v6 bool) {
		// GRO verifies the outer checksum, as a network card would.
		client, vip := netip.AddrPortFrom(hopClient.in(v6), 1111), netip.AddrPortFrom(hopVIP.in(v6), 80)
		socket := udpSocket(t, s.a.Namespace, vip, client)
		for _, bucket := range [][]*hopBackend{{s.a}, {s.b, s.a}} {
			send := s.configure(t, kind, bucket...)
			bad := udpPacket(client, vip, []byte("damaged"))
			bad[len(bad)-1]++
			send(bad)
			send(udpPacket(client, vip, []byte("intact")))
			expectDatagram(t, socket, "intact")
		}
	})
}

func nonLinearPacket(t *testing.T, s *hopSite) {
	// GRO would pull the outer headers in.
	labtest.Must(t, s.c.SetOffload("eth0", netns.GRO, false))
	defer func() { labtest.Must(t, s.c.SetOffload("eth0", netns.GRO, true)) }()
	wire, err := s.edge.Link("c")
	labtest.Must(t, err)
	eth0, err := s.c.Link("eth0")
	labtest.Must(t, err)
	var fd int
	labtest.Must(t, s.edge.Do(func() (err error) {
		fd, err = unix.Socket(unix.AF_PACKET, unix.SOCK_RAW|unix.SOCK_CLOEXEC, 0)
		return err
	}))
	defer unix.Close(fd)

	inEachTunnel(t, func(t *testing.T, kind tunnelKind, v6 bool) {
		// A packet socket puts all but the Ethernet header of a frame this large in pages.
		payload := bytes.Repeat([]byte("jumbo"), 1600)
		client, vip := netip.AddrPortFrom(hopClient.in(v6), 1111), netip.AddrPortFrom(hopVIP.in(v6), 80)
		for _, bucket := range [][]*hopBackend{{s.c}, {s.c, s.a}} {
			holder := bucket[len(bucket)-1]
			socket := udpSocket(t, holder.Namespace, vip, client)
			s.configure(t, kind, bucket...)
			frame := tunnelFrame(kind.encap, netip.AddrPortFrom(hopFar.in(kind.outer6), 50000), udpPacket(client, vip, payload),
				s.c.address.in(kind.outer6), holder.address.in(kind.outer6))
			copy(frame, eth0.Attrs().HardwareAddr)
			labtest.Must(t, unix.Sendto(fd, frame, 0, &unix.SockaddrLinklayer{Ifindex: wire.Attrs().Index}))
			expectDatagram(t, socket, string(payload))
			labtest.Must(t, socket.Close())
		}
	})
}
