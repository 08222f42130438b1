package ebpf

import (
	"io"
	"net"
	"net/netip"
	"testing"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"fairlead/internal/lab/labtest"
	"fairlead/internal/lab/netns"
)

// hasSocket reports whether the backend has a socket in that state for the client's port.
func (b *hopBackend) hasSocket(t *testing.T, state uint8, clientPort int) (found bool) {
	labtest.Must(t, b.Do(func() error {
		for _, family := range []uint8{unix.AF_INET, unix.AF_INET6} {
			sockets, err := netlink.SocketDiagTCP(family)
			if err != nil {
				return err
			}
			for _, s := range sockets {
				found = found || (s.State == state && int(s.ID.DestinationPort) == clientPort)
			}
		}
		return nil
	}))
	return found
}

func cookieHandshakes(t *testing.T, s *hopSite) {
	serveWeb(t, s.a, s.b)
	labtest.Must(t, s.b.Sysctl("net/ipv4/tcp_syncookies", "2"))
	defer func() { labtest.Must(t, s.b.Sysctl("net/ipv4/tcp_syncookies", "1")) }()
	inEachTunnel(t, func(t *testing.T, kind tunnelKind, v6 bool) {
		s.steer(t, kind, s.a)
		old := s.connect(t, v6, s.a)
		s.steer(t, kind, s.b, s.a)
		s.connect(t, v6, s.b)
		expectEcho(t, old)
	})
}

// splitHandshake lets the client answer one backend, gives its SYN to the other too, and only then lets the rest of
// the handshake through to the bucket (b, a).
func splitHandshake(t *testing.T, s *hopSite, kind tunnelKind, v6 bool, answered, other *hopBackend, halfOpen func(*hopBackend, int) bool) {
	bucket, syns := s.configure(t, kind, s.b, s.a), make(chan []byte, 1)
	s.setBalancer(func(packet []byte) {
		if tcp := tcpOf(packet); tcp != nil && tcp.SYN {
			offer(syns, packet)
			sendTunnel(s.socket, kind.encap, packet, answered.address.in(kind.outer6))
		}
	})
	c := s.dial(t, "tcp", v6, 80)
	sendTunnel(s.socket, kind.encap, <-syns, other.address.in(kind.outer6))
	port := c.LocalAddr().(*net.TCPAddr).Port
	labtest.Eventually(t, "both to be half-open", func() bool { return halfOpen(answered, port) && halfOpen(other, port) })

	s.setBalancer(bucket)
	_, err := io.WriteString(c, "hello")
	labtest.Must(t, err)
	expectText(t, c, answered.name+"hello")
}

func bothHalfOpen(t *testing.T, s *hopSite) {
	serveWeb(t, s.a, s.b)
	inEachTunnel(t, func(t *testing.T, kind tunnelKind, v6 bool) {
		halfOpen := func(b *hopBackend, port int) bool { return b.hasSocket(t, netlink.TCP_SYN_RECV, port) }
		splitHandshake(t, s, kind, v6, s.a, s.b, halfOpen)
		splitHandshake(t, s, kind, v6, s.b, s.a, halfOpen)
	})
}

func timeWaitStays(t *testing.T, s *hopSite) {
	l, err := s.b.Listen("tcp", ":80")
	labtest.Must(t, err)
	defer l.Close()
	lastPort := 2000
	inEachTunnel(t, func(t *testing.T, kind tunnelKind, v6 bool) {
		bucket, fins := s.configure(t, kind, s.b, s.a), make(chan []byte, 1)
		lastPort++
		port := lastPort
		s.setBalancer(func(packet []byte) {
			// Connections of earlier tests may still be closing, and those would take the second hop.
			if tcp := tcpOf(packet); tcp != nil && int(tcp.SrcPort) == port {
				if bucket(packet); tcp.FIN {
					offer(fins, packet)
				}
			}
		})
		dialer := &net.Dialer{LocalAddr: &net.TCPAddr{Port: port}}
		c, err := s.edge.DialWith(t.Context(), dialer, "tcp", netip.AddrPortFrom(hopVIP.in(v6), 80).String())
		labtest.Must(t, err)
		server, err := l.Accept()
		labtest.Must(t, err)
		labtest.Must(t, server.Close())
		_, err = io.ReadAll(c)
		labtest.Must(t, err, c.Close())
		labtest.Eventually(t, "TIME_WAIT", func() bool { return s.b.hasSocket(t, netlink.TCP_TIME_WAIT, port) })

		before := s.b.stats(t).Services["web"]
		bucket(<-fins)
		labtest.Eventually(t, "b to keep the repeated FIN", func() bool { return s.b.stats(t).Services["web"] != before })
	})
}

// addPod makes a backend translate the VIP's port 80 into a namespace behind it, as kube-proxy does.
func addPod(t *testing.T, b *hopBackend) *netns.Namespace {
	pod, gateway, address := labtest.Namespace(t), dualOf("10.244.0.1", "fd00::1"), dualOf("10.244.0.2", "fd00::2")
	labtest.Must(t, netns.Veth(b.Namespace, "pod", pod, "eth0", hopMTU),
		b.AddAddress("pod", gateway.subnets()...), pod.AddAddress("eth0", address.subnets()...), pod.SetDefaultRoute(gateway.v4, gateway.v6),
		b.Sysctl("net/ipv4/ip_forward", "1"), b.Sysctl("net/ipv6/conf/all/forwarding", "1"))
	for tool, to := range map[string]netip.Addr{"iptables": address.v4, "ip6tables": address.v6} {
		for _, protocol := range []string{"tcp", "udp"} {
			b.run(t, tool+" -t nat -A PREROUTING -p "+protocol+" --dport 80 -j DNAT --to "+netip.AddrPortFrom(to, 8080).String())
		}
	}
	serveName(t, pod, b.name, ":8080")
	return pod
}

func translatedStay(t *testing.T, s *hopSite) {
	serveWeb(t, s.a)
	pod := addPod(t, s.b)
	inPod := udpSocket(t, pod, netip.AddrPortFrom(netip.IPv6Unspecified(), 8080), netip.AddrPort{})
	inEachTunnel(t, func(t *testing.T, kind tunnelKind, v6 bool) {
		s.steer(t, kind, s.a)
		old := s.connect(t, v6, s.a)
		s.steer(t, kind, s.b, s.a)
		if warnings := s.b.stats(t).Warnings; len(warnings) > 0 {
			t.Fatal(warnings)
		}
		expectUpload(t, s.connect(t, v6, s.b), 100_000)
		expectEcho(t, old)

		halfOpen := func(b *hopBackend, port int) bool {
			if b == s.b {
				b = &hopBackend{Namespace: pod}
			}
			return b.hasSocket(t, netlink.TCP_SYN_RECV, port)
		}
		splitHandshake(t, s, kind, v6, s.a, s.b, halfOpen)
		splitHandshake(t, s, kind, v6, s.b, s.a, halfOpen)

		datagram := udpPacket(netip.AddrPortFrom(hopClient.in(v6), 3333), netip.AddrPortFrom(hopVIP.in(v6), 80), []byte("play"))
		s.configure(t, kind, s.b)(datagram)
		expectDatagram(t, inPod, "play")
		before := s.b.stats(t).SecondHops["game"]
		s.configure(t, kind, s.b, s.a)(datagram)
		expectDatagram(t, inPod, "play")
		if s.b.stats(t).SecondHops["game"] != before {
			t.Error("a translated UDP flow took the second hop")
		}
	})
}
