package nexthop

import (
	"net/netip"
	"testing"
	"time"
)

func hopVia(last byte, weight int) nextHop {
	return nextHop{neighbour: neighbourKey{2, netip.AddrFrom4([4]byte{198, 51, 100, last})}, weight: weight, egress: Egress{MTU: 1500}}
}

func TestChoose(t *testing.T) {
	old, fresh, now := hopVia(1, 1), hopVia(2, 1), time.Now()
	answering, silent, unknown := neighbour{mac: [6]byte{2}, answers: true}, neighbour{mac: [6]byte{2}}, neighbour{}
	moved, gone := route{hops: []nextHop{fresh}}, route{problem: "no route"}
	for name, c := range map[string]struct {
		route      route
		old, fresh neighbour
		last, want choice
	}{
		"the new hop answers":       {moved, answering, answering, choice{hop: old}, choice{hop: fresh}},
		"the new hop is unknown":    {moved, answering, unknown, choice{hop: old}, choice{hop: old}},
		"the new hop is stale":      {moved, answering, silent, choice{hop: old}, choice{hop: old}},
		"neither answers":           {moved, silent, silent, choice{hop: old}, choice{hop: fresh}},
		"the old hop was flushed":   {moved, silent, unknown, choice{hop: old}, choice{hop: old}},
		"there never was a way":     {moved, unknown, unknown, choice{}, choice{unreachable: "next hop 198.51.100.2 does not answer"}},
		"there never was a route":   {gone, unknown, unknown, choice{}, choice{unreachable: "no route"}},
		"the route has just gone":   {gone, answering, unknown, choice{hop: old}, choice{hop: old, expires: now.Add(routeGrace)}},
		"the grace is not extended": {gone, answering, unknown, choice{hop: old, expires: now.Add(1)}, choice{hop: old, expires: now.Add(1)}},
		"the grace is over":         {gone, answering, unknown, choice{hop: old, expires: now}, choice{unreachable: "no route"}},
		"a route ends the grace":    {moved, answering, unknown, choice{hop: old, expires: now}, choice{hop: old}},
	} {
		known := map[neighbourKey]neighbour{old.neighbour: c.old, fresh.neighbour: c.fresh}
		if got := choose(backend, c.route, c.last, known, now); got != c.want {
			t.Errorf("%s: got %+v, want %+v", name, got, c.want)
		}
	}
}

func TestSpreadFollowsWeightsAndMovesOnlyWhatItMust(t *testing.T) {
	hops, shares := []nextHop{hopVia(1, 1), hopVia(2, 3), hopVia(3, 6)}, map[nextHop]int{}
	for i := range 5000 {
		address := netip.AddrFrom4([4]byte{10, 0, byte(i >> 8), byte(i)})
		before, _ := spread(address, hops, func(nextHop) bool { return true })
		after, _ := spread(address, hops, func(h nextHop) bool { return h != hops[1] })
		shares[before]++
		if after == hops[1] || before != hops[1] && after != before {
			t.Fatalf("%v went from %v to %v", address, before.neighbour.address, after.neighbour.address)
		}
	}
	for _, hop := range hops {
		if got, want := shares[hop], 500*hop.weight; got < want-150 || got > want+150 {
			t.Errorf("weight %d got %d backends, want about %d", hop.weight, got, want)
		}
	}
}
