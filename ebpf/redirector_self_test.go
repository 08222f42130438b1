package ebpf

import (
	"net/netip"
	"slices"
	"testing"

	"github.com/vishvananda/netlink"
	"go4.org/netipx"
	"golang.org/x/sys/unix"

	"fairlead/internal/lab/labtest"
	"fairlead/internal/lab/netns"
)

func tunnelToSelf(t *testing.T, s *hopSite) {
	serveWeb(t, s.a, s.b)
	own := udpSocket(t, s.b.Namespace, netip.AddrPort{}, netip.AddrPort{})
	inEachTunnel(t, func(t *testing.T, kind tunnelKind, v6 bool) {
		a, b := s.a.address.in(kind.outer6), s.b.address.in(kind.outer6)
		balanceOnB := func(bucket []*hopBackend, slots ...netip.Addr) {
			s.configure(t, kind, bucket...)
			s.setBalancer(func(packet []byte) { sendTunnel(own, kind.encap, packet, slots...) })
		}
		balanceOnB([]*hopBackend{s.b}, b)
		onB := s.connect(t, v6, s.b)
		client, dns := netip.AddrPortFrom(hopClient.in(v6), 1111), netip.AddrPortFrom(hopVIP.in(v6), 53)
		resolver := udpSocket(t, s.b.Namespace, dns, netip.AddrPort{})
		for _, text := range []string{"first", "second"} {
			sendTunnel(own, kind.encap, udpPacket(client, dns, []byte(text)), b)
			expectDatagram(t, resolver, text)
		}

		balanceOnB([]*hopBackend{s.a, s.b}, a, b)
		onA := s.connect(t, v6, s.a)
		expectEcho(t, onB)
		balanceOnB([]*hopBackend{s.b, s.a}, b, a)
		expectEcho(t, onA)
		expectEcho(t, onB)
	})
}

func probeAnswered(t *testing.T, s *hopSite) {
	stranger := dualOf("198.51.100.99", "2001:db8:1::99")
	labtest.Must(t, s.edge.AddAddress("lo", stranger.alone()...))
	for name, kind := range tunnelKinds {
		t.Run(name, func(t *testing.T) {
			s.configure(t, kind, s.a, s.b)
			self := netip.AddrPortFrom(s.a.address.in(kind.outer6), 7)
			target := udpSocket(t, s.a.Namespace, self, netip.AddrPort{})
			probe := func(n *netns.Namespace, from netip.Addr, text string) {
				socket := udpSocket(t, n, netip.AddrPortFrom(from, 0), netip.AddrPort{})
				sendTunnel(socket, kind.encap, udpPacket(netip.AddrPortFrom(from, 7), self, []byte(text)), self.Addr())
			}
			before := s.a.stats(t).Drops["tunnel_unknown_sender"]
			probe(s.edge, stranger.in(kind.outer6), "from a stranger")
			labtest.Eventually(t, "the drop to be counted", func() bool { return s.a.stats(t).Drops["tunnel_unknown_sender"] > before })
			probe(s.edge, hopNear.in(kind.outer6), "from a conductor")
			expectDatagram(t, target, "from a conductor")
			probe(s.a.Namespace, self.Addr(), "from a conductor on the backend")
			expectDatagram(t, target, "from a conductor on the backend")
		})
	}
}

func balancerOnBackend(t *testing.T, s *hopSite) {
	serveWeb(t, s.a, s.b)
	var balancer *Balancer
	labtest.Must(t, s.b.Do(func() (err error) {
		balancer, err = NewBalancer(BalancerConfig{Interfaces: s.b.cfg.Interfaces, StateDir: "/balancer"})
		return err
	}))
	defer func() { labtest.Must(t, balancer.Close(), s.b.Do(func() error { return Remove("/balancer") })) }()
	vips, err := s.edge.Link("vips")
	labtest.Must(t, err)
	for i, vip := range hopVIP.alone() {
		to, v6 := netipx.PrefixIPNet(vip), i == 1
		labtest.Must(t, s.edge.Netlink.RouteReplace(&netlink.Route{Dst: to, Gw: s.b.address.in(v6).AsSlice(), Src: hopClient.in(v6).AsSlice()}))
		defer func() {
			labtest.Must(t, s.edge.Netlink.RouteReplace(&netlink.Route{Dst: to, LinkIndex: vips.Attrs().Index}))
		}()
	}
	inEachTunnel(t, func(t *testing.T, kind tunnelKind, v6 bool) {
		balance := func(bucket ...*hopBackend) {
			s.configure(t, kind, bucket...)
			state := hopState(kind.encap, s.b.address.in(kind.outer6), addressesOf(kind, bucket)...)
			labtest.Eventually(t, "the balancer to reach its backends", func() bool { return balancer.Apply(t.Context(), state) == nil })
		}
		balance(s.b)
		onB := s.connect(t, v6, s.b)
		balance(s.a, s.b)
		onA := s.connect(t, v6, s.a)
		expectEcho(t, onB)
		balance(s.b, s.a)
		expectEcho(t, onA)
		expectEcho(t, onB)
	})
}

func joinedPacketsDropped(t *testing.T, s *hopSite) {
	s.configure(t, tunnelKind{}, s.a)
	packet := udpPacket(netip.AddrPortFrom(hopClient.v4, 1111), netip.AddrPortFrom(hopVIP.v4, 53), []byte("query"))
	// Over lo, what UDP_SEGMENT sends arrives whole, just as UDP GRO would have joined it.
	own := udpSocket(t, s.a.Namespace, netip.AddrPort{}, netip.AddrPort{})
	raw, err := own.SyscallConn()
	labtest.Must(t, err)
	labtest.Must(t, raw.Control(func(fd uintptr) { err = unix.SetsockoptInt(int(fd), unix.SOL_UDP, unix.UDP_SEGMENT, len(packet)) }))
	labtest.Must(t, err)
	sendTunnel(own, FOU, slices.Repeat(packet, 3), s.a.address.v4)
	labtest.Eventually(t, "the drop to be counted", func() bool { return s.a.stats(t).Drops["tunnel_coalesced"] == 1 })
}
