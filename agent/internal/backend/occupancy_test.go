package backend

import (
	"fmt"
	"io"
	"net"
	"net/netip"
	"os/exec"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"

	"fairlead/internal/lab/labtest"
	"fairlead/internal/lab/netns"
	"fairlead/internal/site"
	"fairlead/internal/snapshot"
)

// host is a backend named "a" with a client next to it.
type host struct {
	t               *testing.T
	client, backend *netns.Namespace
	snapshot        *snapshot.Snapshot
	want            map[string]map[int]uint32
}

func service(name, backend string, protocol site.Protocol, port uint16, vips ...string) snapshot.Service {
	svc := snapshot.Service{Backends: []snapshot.Backend{{Name: backend}}}
	svc.Name, svc.Protocol, svc.Ports = name, protocol, []site.PortRange{{First: port, Last: port}}
	svc.Table, svc.Hash, svc.Buckets = site.Adaptive, site.HashFlow, 1<<16
	for _, vip := range vips {
		svc.Addresses = append(svc.Addresses, netip.MustParsePrefix(vip))
	}
	return svc
}

func newHost(t *testing.T) *host {
	t.Parallel()
	h := &host{t: t, client: labtest.Namespace(t), backend: labtest.Namespace(t)}
	p := netip.MustParsePrefix
	labtest.Must(t, netns.Veth(h.client, "eth0", h.backend, "eth0", 0),
		h.client.AddAddress("eth0", p("192.0.2.1/24"), p("2001:db8::1/64")),
		h.backend.AddAddress("eth0", p("192.0.2.10/24"), p("192.0.2.20/24"), p("2001:db8::10/64")))

	vips := []string{"192.0.2.8/29", "2001:db8::10/128"}
	dns, quic := service("dns", "a", site.UDP, 53, vips...), service("quic", "a", site.UDP, 443, vips...)
	dns.UDP, quic.Hash = site.Datagram, site.HashQUIC
	web := service("web", "a", site.TCP, 80, vips...)
	web.Table = site.Maglev
	h.snapshot = &snapshot.Snapshot{Key: site.Key{1}, Services: []snapshot.Service{
		dns, service("game", "a", site.UDP, 80, vips...), service("other", "b", site.TCP, 81, vips...), quic, web,
	}}
	h.want = map[string]map[int]uint32{"game": {}, "web": {}}
	return h
}

func (h *host) listen(address string) net.Listener {
	l, err := h.backend.Listen("tcp", address)
	labtest.Must(h.t, err)
	h.t.Cleanup(func() { _ = l.Close() })
	return l
}

func (h *host) dial(network, address string) net.Conn {
	c, err := h.client.DialContext(h.t.Context(), network, address)
	labtest.Must(h.t, err)
	h.t.Cleanup(func() { _ = c.Close() })
	return c
}

func (h *host) connect(l net.Listener, address string) (client, server net.Conn) {
	client = h.dial("tcp", address)
	server, err := l.Accept()
	labtest.Must(h.t, err)
	h.t.Cleanup(func() { _ = server.Close() })
	return client, server
}

func (h *host) expect(service string, client net.Conn, open uint32) {
	from := netip.MustParseAddrPort(client.LocalAddr().String())
	h.want[service][snapshot.ShapeOf(&h.snapshot.Service(service).Frontend, h.snapshot.Key).Bucket(from)] += open
}

func (h *host) run(tool, arguments string) {
	labtest.Must(h.t, h.backend.Do(func() error {
		if out, err := exec.Command(labtest.NeedTool(h.t, tool), strings.Fields(arguments)...).CombinedOutput(); err != nil {
			return fmt.Errorf("%s %s: %w: %s", tool, arguments, err, out)
		}
		return nil
	}))
}

func (h *host) check() {
	var diff string
	defer func() { h.t.Log(diff) }()
	labtest.Eventually(h.t, "the expected buckets", func() bool {
		labtest.Must(h.t, h.backend.Do(func() error {
			tally := newTally(h.snapshot, "a", nil)
			err := tally.list()
			diff = cmp.Diff(h.want, tally.usage(0).Services)
			return err
		}))
		return diff == ""
	})
}

// finish closes a connection from the server's side, which leaves that side in TIME_WAIT.
func finish(t *testing.T, client, server net.Conn) {
	labtest.Must(t, server.Close())
	_, err := io.ReadAll(client)
	labtest.Must(t, err, client.Close())
}

func TestListsConnectionsOfOwnServices(t *testing.T) {
	h := newHost(t)
	dualStack := h.listen(":80")
	// Enough to need several netlink messages.
	for range 300 {
		for _, vip := range []string{"192.0.2.10:80", "[2001:db8::10]:80"} {
			client, _ := h.connect(dualStack, vip)
			h.expect("web", client, 1)
		}
	}
	h.connect(dualStack, "192.0.2.20:80")
	h.connect(h.listen(":81"), "192.0.2.10:81")
	h.check()
}

func TestClosingConnections(t *testing.T) {
	h := newHost(t)
	l := h.listen("192.0.2.10:80")

	client, server := h.connect(l, "192.0.2.10:80")
	finish(t, client, server)

	client, server = h.connect(l, "192.0.2.10:80")
	labtest.Must(t, server.Close())
	h.expect("web", client, 0)

	client, server = h.connect(l, "192.0.2.10:80")
	labtest.Must(t, server.(*net.TCPConn).CloseWrite())
	h.expect("web", client, 1)

	client, _ = h.connect(l, "192.0.2.10:80")
	labtest.Must(t, client.(*net.TCPConn).CloseWrite())
	h.expect("web", client, 1)
	h.check()
}

func TestHalfOpenAndUnsentDataCount(t *testing.T) {
	h := newHost(t)
	l := h.listen("192.0.2.10:80")
	client, server := h.connect(l, "192.0.2.10:80")
	h.run("iptables", "-A INPUT -p tcp --tcp-flags SYN NONE -j DROP")
	_, err := server.Write([]byte("never acknowledged"))
	labtest.Must(t, err, server.Close())
	h.expect("web", client, 1)
	h.expect("web", h.dial("tcp", "192.0.2.10:80"), 1)
	h.check()
}

func TestOnlyConnectedUDPSocketsCount(t *testing.T) {
	h := newHost(t)
	unconnected, err := h.backend.ListenPacket("udp", "[2001:db8::10]:80")
	labtest.Must(t, err)
	defer unconnected.Close()
	client := h.dial("udp", "192.0.2.10:80")
	connected, err := h.backend.DialWith(t.Context(), &net.Dialer{LocalAddr: client.RemoteAddr()}, "udp", client.LocalAddr().String())
	labtest.Must(t, err)
	defer connected.Close()
	h.expect("game", client, 1)
	h.check()
}

func TestTranslatedConnectionsCountWhileOpen(t *testing.T) {
	h := newHost(t)
	for _, protocol := range []string{"tcp", "udp"} {
		h.run("iptables", "-t nat -A PREROUTING -d 192.0.2.10 -p "+protocol+" --dport 80 -j DNAT --to 192.0.2.20:8080")
	}
	h.run("ip6tables", "-t nat -A PREROUTING -p tcp --dport 80 -j DNAT --to [2001:db8::10]:8080")
	pod := h.listen(":8080")
	for _, vip := range []string{"192.0.2.10:80", "[2001:db8::10]:80"} {
		client, _ := h.connect(pod, vip)
		h.expect("web", client, 1)
		client, server := h.connect(pod, vip)
		finish(t, client, server)
	}
	// This one is tracked but not translated, and must count once, for its socket.
	labtest.Must(t, h.backend.AddAddress("eth0", netip.MustParsePrefix("192.0.2.11/24")))
	client, _ := h.connect(h.listen(":80"), "192.0.2.11:80")
	h.expect("web", client, 1)

	udp := h.dial("udp", "192.0.2.10:80")
	_, err := udp.Write([]byte("hello"))
	labtest.Must(t, err)
	h.expect("game", udp, 1)
	h.check()
}

func BenchmarkSortAmongThousandServices(b *testing.B) {
	s := &snapshot.Snapshot{}
	for i := range 1000 {
		s.Services = append(s.Services, service(fmt.Sprint(i), "a", site.TCP, 80, fmt.Sprintf("10.%d.%d.0/%d", i/256, i%256, 24+i%8)))
	}
	t := newTally(s, "a", nil)
	c := connection{Flow: site.Flow{Protocol: site.TCP, VIP: netip.MustParseAddrPort("10.3.231.1:80")}}
	for port := uint16(0); b.Loop(); port++ {
		c.Client = netip.AddrPortFrom(netip.AddrFrom4([4]byte{192, 0, 2, 1}), port)
		t.add(c)
	}
	if len(t.usage(0).Services["999"]) == 0 {
		b.Fatal("no connection was counted")
	}
}

func TestConnectionsThatNoTableLeadsToAreStraysUnlessTheClientIsLocal(t *testing.T) {
	h := newHost(t)
	h.snapshot.Service("web").ListsSince = 1
	client, _ := h.connect(h.listen("192.0.2.10:80"), "192.0.2.10:80")
	own, err := h.backend.DialContext(t.Context(), "tcp", "192.0.2.10:80")
	labtest.Must(t, err)
	defer own.Close()
	stray := map[int]uint32{snapshot.StrayShape.Bucket(netip.MustParseAddrPort(client.LocalAddr().String())): 1}
	// Behind an interface that takes no tunnel packets, the client is as a pod would be.
	for arrival, want := range map[string]map[int]uint32{"eth0": stray, "eth9": {}} {
		tally := newTally(h.snapshot, "a", []string{arrival})
		labtest.Must(t, h.backend.Do(tally.list))
		if diff := cmp.Diff(want, tally.usage(0).Strays["web"]); diff != "" {
			t.Errorf("with tunnel packets on %s: %s", arrival, diff)
		}
	}
}
