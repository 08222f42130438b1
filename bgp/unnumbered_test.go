package bgp

import (
	"fmt"
	"net/netip"
	"strings"
	"testing"

	"github.com/vishvananda/netlink"

	"fairlead/internal/lab/labtest"
	"fairlead/internal/lab/testlab"
)

var ourLinkLocal = addr("fe80::2")

// newUnnumberedRouter makes a link whose only addresses are fe80::1 on the router's swp1, and ourLinkLocal.
func newUnnumberedRouter(t *testing.T, device string) *router {
	t.Helper()
	r := &router{Namespace: labtest.Namespace(t), t: t, device: device, v4: addr("198.51.100.1")}
	labtest.Must(t, r.Sysctl("net/ipv6/conf/default/addr_gen_mode", "1"), r.Sysctl("net/ipv6/conf/all/forwarding", "1"))
	link := &netlink.Veth{LinkAttrs: netlink.NewLinkAttrs(), PeerName: "swp1", PeerNamespace: netlink.NsFd(r.Fd())}
	link.Name = device
	labtest.Must(t, netlink.LinkAdd(link), r.SetUp("swp1", true), r.AddAddress("swp1", prefix("fe80::1/64")))
	ip(t, "link set %s addrgenmode none", device)
	ip(t, "link set %s up", device)
	ip(t, "address add %v/64 dev %s nodad", ourLinkLocal, device)
	return r
}

func TestDocumentedUnnumberedRoutersGetBothFamilies(t *testing.T) {
	onHost(t, func(t *testing.T) {
		bird, frr := newUnnumberedRouter(t, "eth0"), newUnnumberedRouter(t, "eth1")
		bird.runBIRD(sample(t, "bird.conf, unnumbered"))
		runFRR(t, frr.Namespace, sample(t, "frr.conf, unnumbered"))
		peers := samplePeers(sampleAgent(t, "agent.yaml, unnumbered"))
		for i := range peers {
			peers[i].BFD = calmBFD
		}
		d := announce(t, onlyBFD, routesTo(vip4, vip6), peers...)
		for i, stats := range awaitBFD(t, d) {
			if stats.Address != addr("fe80::1%"+peers[i].Interface) || stats.ASN != routerASN {
				t.Errorf("got %+v", stats)
			}
		}
		losses := map[*router]func() []netip.Prefix{}
		for _, r := range []*router{bird, frr} {
			r.awaitRoutes(via(vip4, ourLinkLocal), via(vip6, ourLinkLocal))
			losses[r] = r.watchLosses()
		}

		labtest.Must(t, d.CloseForRestart())
		d = announce(t, onlyBFD, routesTo(vip4, vip6, range4), peers...)
		awaitBFD(t, d)
		for r, lost := range losses {
			r.awaitRoutes(via(vip4, ourLinkLocal), via(vip6, ourLinkLocal), via(range4, ourLinkLocal))
			if len(lost()) > 0 {
				t.Errorf("the router on %s lost %v in a graceful restart", r.device, lost())
			}
		}

		// Both routers have the same address, so only the link tells their packets apart.
		labtest.Must(t, testlab.Mute(t.Context(), frr.Namespace, "swp1"))
		awaitPeer(t, d, 1, Connecting, "BFD no longer hears the router")
		frr.awaitRoutes()
		apply(t, d, routesTo(vip6), peers...)
		bird.awaitRoutes(via(vip6, ourLinkLocal))
		if stats := awaitPeer(t, d, 0, Established, ""); stats.BFDFailures > 0 {
			t.Errorf("got %+v", stats)
		}
	})
}

func TestOddLinkLocalPeersAreExplainedAndHarmNoOther(t *testing.T) {
	onHost(t, func(t *testing.T) {
		const neighbour = "fe80::2%swp1"
		extended := strings.Replace(channels, "import all;", "import all; extended next hop on;", 1)
		sound, plain, inner := newUnnumberedRouter(t, "sound"), newUnnumberedRouter(t, "plain"), newUnnumberedRouter(t, "inner")
		sound.serve(neighbour, routerASN, extended)
		plain.serve(neighbour, routerASN, channels)
		inner.serve(neighbour, ourASN, "direct;"+extended)
		labtest.Must(t, newUnnumberedRouter(t, "host").Sysctl("net/ipv6/conf/all/forwarding", "0"))
		crowded := newUnnumberedRouter(t, "crowded")
		port, err := crowded.Link("swp1")
		labtest.Must(t, err)
		second := &netlink.Macvlan{LinkAttrs: netlink.LinkAttrs{Name: "second", ParentIndex: port.Attrs().Index, TxQLen: -1}}
		labtest.Must(t, crowded.Netlink.LinkAdd(second), crowded.AddAddress("second", prefix("fe80::3/64")), crowded.SetUp("second", true))

		cases := []struct {
			peer    Peer
			state   SessionState
			problem string
		}{
			{Peer{Address: addr("fe80::1")}, Connecting, "needs its interface"},
			{Peer{Interface: "absent"}, Connecting, "no such interface"},
			{Peer{Interface: "host"}, Connecting, "no router has answered on host"},
			{Peer{Interface: "crowded"}, Connecting, "several routers"},
			{Peer{Address: addr("fe80::1%sound")}, Established, ""},
			{Peer{Interface: "plain"}, Established, "RFC 8950"},
			{Peer{Interface: "inner"}, Established, fmt.Sprint("in our own AS, ", ourASN)},
		}
		var peers []Peer
		for _, c := range cases {
			c.peer.External = true
			peers = append(peers, c.peer)
		}
		d := announce(t, Config{}, routesTo(vip4, vip6), peers...)
		for i, c := range cases {
			awaitPeer(t, d, i, c.state, c.problem)
		}
		sound.awaitRoutes(via(vip4, ourLinkLocal), via(vip6, ourLinkLocal))
		plain.awaitRoutes(via(vip6, ourLinkLocal))
		inner.awaitRoutes()
	})
}
