package ipvs

import (
	"bytes"
	"context"
	"fmt"
	"net"
	"net/netip"
	"strings"
	"testing"
	"time"

	"github.com/gopacket/gopacket"
	"github.com/gopacket/gopacket/layers"
	"golang.org/x/net/icmp"
	"golang.org/x/net/ipv4"
	"golang.org/x/net/ipv6"

	"fairlead/internal/lab"
	"fairlead/internal/lab/labtest"
	"fairlead/internal/lab/testlab"
	"fairlead/internal/site"
)

func (s *twoBalancers) routerShell(t *testing.T, script string) {
	t.Helper()
	_, err := s.Router.Run(context.Background(), "sh", "-ec", script)
	labtest.Must(t, err)
}

func (s *twoBalancers) tooBigFollowsFlow(t *testing.T) {
	s.lb1.apply(t, s.web, s.udp)
	// The router's own packets, which its errors are, go to the balancer that sees none of the client's.
	s.routerShell(t, fmt.Sprintf(`ip route add %s via %s table 100; ip route add %s via %s table 100
		ip -4 rule add iif lo table 100; ip -6 rule add iif lo table 100`, lab.VIP4, s.lb2.IPv4, lab.VIP6, s.lb2.IPv6))
	defer s.routerShell(t, `ip -4 rule delete table 100; ip -6 rule delete table 100`)

	for _, vip := range bothVIPs {
		for _, b := range s.web.Backends {
			s.checkShortQuote(t, s.dial(t, s.web, vip, b.Name).Flow, b.Name)
		}
	}

	labtest.Must(t, testlab.LimitClientMTU(s.Lab, 1300))
	defer func() { labtest.Must(t, testlab.LimitClientMTU(s.Lab, 1500)) }()
	for _, vip := range bothVIPs {
		_, err := s.Client.Download(patiently(t), vip, 100_000)
		labtest.Must(t, err)
	}
}

// checkShortQuote sends an error that quotes 8 bytes of a reply, and checks that only the owner gets it.
func (s *twoBalancers) checkShortQuote(t *testing.T, flow site.Flow, owner string) {
	t.Helper()
	vip, network := flow.VIP.Addr(), "ip4:icmp"
	// A UDP header has the ports where TCP has them, and is 8 bytes long.
	quote := packet(t, flow.VIP, flow.Client, layers.IPProtocolTCP)
	const mtu = 1500
	message := icmp.Message{Type: ipv4.ICMPTypeDestinationUnreachable, Code: 4, Body: &icmp.RawBody{Data: append([]byte{0, 0, mtu >> 8, mtu & 0xff}, quote...)}}
	if vip.Is6() {
		network, message.Type, message.Code = "ip6:ipv6-icmp", ipv6.ICMPTypePacketTooBig, 0
	}
	wire, err := message.Marshal(nil)
	labtest.Must(t, err)

	listeners := map[string]net.PacketConn{}
	for _, h := range s.Backends() {
		listeners[h.Name], err = h.ListenPacket(network, "")
		labtest.Must(t, err)
		defer listeners[h.Name].Close()
	}
	sender, err := s.Router.ListenPacket(network, "")
	labtest.Must(t, err)
	defer sender.Close()
	_, err = sender.WriteTo(wire, &net.IPAddr{IP: vip.AsSlice()})
	labtest.Must(t, err)

	hears := func(name string, wait time.Duration) bool {
		labtest.Must(t, listeners[name].SetReadDeadline(time.Now().Add(wait)))
		for buffer := make([]byte, mtu); ; {
			if n, _, err := listeners[name].ReadFrom(buffer); err != nil || bytes.HasSuffix(buffer[:n], quote) {
				return err == nil
			}
		}
	}
	if !hears(owner, labtest.Patience) {
		t.Fatalf("the error about %v did not reach %s", flow, owner)
	}
	for name := range listeners {
		if hears(name, 10*time.Millisecond) {
			t.Errorf("the error about %v also reached %s", flow, name)
		}
	}
}

// packet returns an IP header and a UDP header, whatever the protocol.
func packet(tb testing.TB, from, to netip.AddrPort, protocol layers.IPProtocol) []byte {
	tb.Helper()
	src, dst := from.Addr().AsSlice(), to.Addr().AsSlice()
	var header gopacket.SerializableLayer = &layers.IPv4{Version: 4, TTL: 64, Protocol: protocol, SrcIP: src, DstIP: dst}
	if to.Addr().Is6() {
		header = &layers.IPv6{Version: 6, HopLimit: 64, NextHeader: protocol, SrcIP: src, DstIP: dst}
	}
	buffer := gopacket.NewSerializeBuffer()
	labtest.Must(tb, gopacket.SerializeLayers(buffer, gopacket.SerializeOptions{FixLengths: true},
		header, &layers.UDP{SrcPort: layers.UDPPort(from.Port()), DstPort: layers.UDPPort(to.Port())}))
	return buffer.Bytes()
}

func (s *twoBalancers) narrowUnderlay(t *testing.T) {
	s.lb1.shell(t, "ip link set eth0 mtu 1500")
	defer s.lb1.shell(t, "ip link set eth0 mtu 1600")
	s.lb1.apply(t, s.web)
	before := s.lb1.stats(t).Drops["too_big"]
	// Each step down makes the client learn again.
	for _, step := range []struct {
		backend string
		mtu     int
	}{{"a", 1472}, {"c", 1452}} {
		for _, vip := range bothVIPs {
			labtest.Must(t, s.dial(t, s.web, vip, step.backend).Exchange(patiently(t), 20000))
			route, err := s.Client.Run(t.Context(), "ip", "route", "get", vip.String())
			if err != nil || !strings.Contains(route, fmt.Sprint("mtu ", step.mtu)) {
				t.Errorf("after an upload to %s the client has the route %q, %v; want MTU %d", step.backend, route, err, step.mtu)
			}
		}
	}
	if after := s.lb1.stats(t).Drops["too_big"]; after < before+4 {
		t.Errorf("too_big went from %d to %d, want 4 more at least", before, after)
	}
}
