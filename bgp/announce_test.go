package bgp

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"testing"
	"time"

	"fairlead/internal/lab/labtest"
)

func TestEveryLivePeerGetsTheRoutesWhateverTheOthersLack(t *testing.T) {
	onHost(t, func(t *testing.T) {
		full, only4, abrupt, down := newRouter(t, 0), newRouter(t, 1), newRouter(t, 2), newRouter(t, 3)
		full.serve(full.ours4, routerASN, channels+"hold time 30;")
		only4.serve(only4.ours4, routerASN, channel4)
		abrupt.serve(abrupt.ours4, routerASN, channels+"graceful restart off;")
		d := announce(t, Config{GracefulRestart: time.Minute, HoldTime: time.Minute}, routesTo(vip4, vip6),
			full.peer(), only4.peer(), abrupt.peer(), down.peer())

		expect := func(i int, r *router, problem string, routes ...string) PeerStats {
			t.Helper()
			r.awaitRoutes(routes...)
			stats := awaitPeer(t, d, i, Established, problem)
			// Waiting for the others' End-of-RIB, as RFC 4724 has it, would take a minute at least.
			if late := time.Since(stats.Since); late > 30*time.Second || stats.Advertised != len(routes) {
				t.Errorf("%v after it came up, peer %d is %+v", late, i, stats)
			}
			return stats
		}
		if s := expect(0, full, "", via(vip4, full.ours4), via(vip6, full.ours6)); !s.GracefulRestart || s.HoldTime != 30*time.Second {
			t.Errorf("the router has graceful restart and a hold time of 30 s, but: %+v", s)
		}
		if s := expect(1, only4, "does not accept IPv6", via(vip4, only4.ours4)); !slices.Equal(s.Families, []Family{IPv4}) {
			t.Errorf("the router has IPv4 alone, but: %+v", s)
		}
		if s := expect(2, abrupt, "", via(vip4, abrupt.ours4), via(vip6, abrupt.ours6)); s.GracefulRestart {
			t.Errorf("the router lacks graceful restart, but: %+v", s)
		}
		if s := awaitPeer(t, d, 3, Connecting, "connection refused"); s.Advertised != 0 {
			t.Errorf("the router is down, but: %+v", s)
		}
		down.serve(down.ours4, routerASN, channels)
		expect(3, down, "", via(vip4, down.ours4), via(vip6, down.ours6))

		losses := full.watchLosses()
		apply(t, d, routesTo(vip4, vip6, range4), full.peer())
		only4.awaitRoutes()
		full.awaitRoutes(via(vip4, full.ours4), via(vip6, full.ours6), via(range4, full.ours4))
		if lost := losses(); len(lost) > 0 {
			t.Errorf("removing other peers cost this one %v", lost)
		}
	})
}

func TestRoutersRoutesAreNeitherPassedOnNorInstalled(t *testing.T) {
	onHost(t, func(t *testing.T) {
		talker, other := newRouter(t, 0), newRouter(t, 1)
		// It is internal, so that its own route to the VIP can outrank ours.
		const export = "{ import all; export filter { if source != RTS_STATIC then reject; bgp_local_pref = 1000; accept; }; };"
		b := talker.serve(talker.ours4, ourASN, "direct; ipv4 "+export+" ipv6 "+export,
			fmt.Sprintf("protocol static { ipv4; route 0.0.0.0/0 blackhole; route %v blackhole; }", vip4),
			"protocol static { ipv6; route ::/0 blackhole; }")
		other.serve(other.ours4, routerASN, channels)
		kernelRoutes := func() string { return ip(t, "-4 route list scope global") + ip(t, "-6 route list default") }
		before := kernelRoutes()

		peers := []Peer{{Address: talker.v4, ASN: ourASN}, other.peer()}
		d := announce(t, Config{}, routesTo(vip4, vip6), peers...)
		b.awaitAnswer("show protocols all balancer", "Established", "2 exported", "1 exported")
		// This one travels behind whatever the talker's routes may have set off.
		apply(t, d, routesTo(vip4, vip6, range4), peers...)
		other.awaitRoutes(via(vip4, other.ours4), via(vip6, other.ours6), via(range4, other.ours4))
		b.awaitAnswer("show route protocol balancer", vip4.String(), vip6.String(), range4.String())
		if after := kernelRoutes(); after != before {
			t.Errorf("the kernel's routes were %q and are now %q", before, after)
		}
	})
}

func TestNextHopsAreUsable(t *testing.T) {
	onHost(t, func(t *testing.T) {
		over4, over6, local, chosen, bare, far := newRouter(t, 0), newRouter(t, 1), newRouter(t, 2), newRouter(t, 3), newRouter(t, 4), newRouter(t, 5)
		// Every balancer may hold the VIP, so it is no next hop.
		ip(t, "address add %v/64 dev %s nodad", vip6.Addr(), over4.device)
		over4.serve(over4.ours4, routerASN, channels)
		over6.serve(over6.ours6, routerASN, channels)
		chosen.serve(chosen.ours4, routerASN, channels)

		linkLocal := local.linkLocalPeer()
		local.serve("fe80::2%eth0", routerASN, channels)

		ip(t, "-6 address flush dev %s", bare.device)
		bare.serve(bare.ours4, routerASN, channels)

		loopback, source := addr("203.0.113.1"), far.ours4.Next()
		ip(t, "address add %v/28 dev %s", source, far.device)
		ip(t, "route add %v via %v", loopback, far.v4)
		labtest.Must(t, far.AddAddress("lo", netip.PrefixFrom(loopback, 32)))
		far.serve(source, routerASN, channels+"multihop; ttl security on;", "protocol direct { ipv4; ipv6; }")

		hop4, hop6 := chosen.ours4.Next(), chosen.ours6.Next()
		d := announce(t, Config{}, routesTo(vip4, vip6),
			bare.peer(), over4.peer(), Peer{Address: over6.v6, ASN: routerASN}, linkLocal,
			Peer{Address: chosen.v4, ASN: routerASN, NextHops: []netip.Addr{hop4, hop6}},
			Peer{Address: loopback, ASN: routerASN, Source: source, Multihop: 255})

		over4.awaitRoutes(via(vip4, over4.ours4), via(vip6, over4.ours6))
		over6.awaitRoutes(via(vip4, over6.ours4), via(vip6, over6.ours6))
		local.awaitRoutes(via(vip4, local.ours4), via(vip6, addr("fe80::2")))
		chosen.awaitRoutes(via(vip4, hop4), via(vip6, hop6))
		far.awaitRoutes(via(vip4, source), via(vip6, far.ours6))
		if id := d.Stats().RouterID; id != bare.ours4 {
			t.Errorf("the router ID is %v, want %v", id, bare.ours4)
		}

		bare.awaitRoutes(via(vip4, bare.ours4))
		awaitPeer(t, d, 0, Established, "no IPv6 next hop")
		ip(t, "address add %v/64 dev %s nodad", bare.ours6, bare.device)
		bare.awaitRoutes(via(vip4, bare.ours4), via(vip6, bare.ours6))
		awaitPeer(t, d, 0, Established, "")
	})
}

func TestAttributesReachRoutersAndChangeInPlace(t *testing.T) {
	onHost(t, func(t *testing.T) {
		outer, inner := newRouter(t, 0), newRouter(t, 1)
		external, internal := outer.serve(outer.ours4, routerASN, channels), inner.serve(inner.ours4, ourASN, "direct;"+channels)
		peers := []Peer{outer.peer(), {Address: inner.v4, ASN: ourASN}}
		routes := routesTo(vip4, vip6)
		for i := range routes {
			routes[i] = Route{routes[i].Prefix, communities(t, "65000:1:2", "no-export", "65000:100"), 50, 200, 2}
		}
		d := announce(t, Config{}, routes, peers...)
		common := []string{"BGP.med: 50 ", "BGP.community: (65000,100) (65535,65281) ", "BGP.large_community: (65000, 1, 2) "}
		for _, r := range routes {
			show := fmt.Sprint("show route all ", r.Prefix)
			external.awaitAnswer(show, append(common, "BGP.as_path: 65001 65001 65001 BGP", "BGP.local_pref: 100 ")...)
			internal.awaitAnswer(show, append(common, "BGP.as_path: BGP", "BGP.local_pref: 200 ")...)
		}

		apply(t, d, routesTo(vip4, vip6), peers...)
		for _, r := range routes {
			show := fmt.Sprint("show route all ", r.Prefix)
			answers := external.awaitAnswer(show, "BGP.as_path: 65001 BGP") + internal.awaitAnswer(show, "BGP.local_pref: 100 ")
			if strings.Contains(answers, "community") || strings.Contains(answers, "BGP.med") {
				t.Errorf("old attributes are left: %s", answers)
			}
		}
		// Applying the same again sends nothing, and nothing was withdrawn on the way.
		apply(t, d, routesTo(vip4, vip6), peers...)
		apply(t, d, routesTo(vip4, vip6, range4), peers...)
		outer.awaitRoutes(via(vip4, outer.ours4), via(vip6, outer.ours6), via(range4, outer.ours4))
		if answer := external.awaitAnswer("show protocols all balancer", "Import updates: 3 "); strings.Count(answer, "Import withdraws: 0 ") != 2 {
			t.Errorf("routes were withdrawn: %s", answer)
		}
	})
}

func TestThousandsOfRoutesComeAndGo(t *testing.T) {
	onHost(t, func(t *testing.T) {
		r := newRouter(t, 0)
		var theirs strings.Builder
		for i := range 2 * manyRoutes {
			fmt.Fprintf(&theirs, "route 10.%d.%d.0/24 blackhole;\n", i/256, i%256)
		}
		r.serve(r.ours4, routerASN, "ipv4 { import all; export where source = RTS_STATIC; };"+channel6, "protocol static { ipv4;", theirs.String(), "}")
		var routes []Route
		var want []string
		for v4, v6 := addr("198.18.0.0"), vip6.Addr(); len(routes) < 2000; v4, v6 = v4.Next(), v6.Next() {
			p4, p6 := netip.PrefixFrom(v4, 32), netip.PrefixFrom(v6, 128)
			routes, want = append(routes, routesTo(p4, p6)...), append(want, via(p4, r.ours4), via(p6, r.ours6))
		}
		d := announce(t, Config{HoldTime: time.Minute}, routes, r.peer())
		r.awaitRoutes(slices.Clone(want)...)
		apply(t, d, routes[:2], r.peer())
		r.awaitRoutes(want[:2]...)
		if stats := awaitPeer(t, d, 0, Established, "have it export none"); stats.Received <= manyRoutes || stats.Advertised != 2 {
			t.Errorf("got %+v", stats)
		}
	})
}
