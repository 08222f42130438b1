package nexthop

import (
	"crypto/sha256"
	"encoding/binary"
	"fmt"
	"math"
	"net/netip"
	"time"
)

// routeGrace is how long a path outlives its route. Routing daemons and scripts often delete a route before they add
// its successor.
const routeGrace = time.Second

// choice is the way in use to a backend.
type choice struct {
	// unreachable says why there is none.
	unreachable string
	source      netip.Addr
	hop         nextHop
	// expires is set while the backend has no usable route.
	expires time.Time
}

func (c choice) hasHop() bool { return c.hop != nextHop{} }

// onLinks returns the choice as the interfaces now allow it, which may be not at all.
func (c choice) onLinks(links *Links) choice {
	if !c.hasHop() {
		return choice{}
	}
	egress, err := links.egress(c.hop.neighbour.link)
	if err != nil || !links.hasCarrier(c.hop.neighbour.link) {
		return choice{}
	}
	egress.MTU = min(egress.MTU, c.hop.egress.MTU)
	c.hop.egress = egress
	return c
}

// choose returns the way to a backend that is not local. A next hop that answers is better than one that once did, and
// between equals the route's is better than the one last in use.
func choose(backend netip.Addr, r route, last choice, known map[neighbourKey]neighbour, now time.Time) choice {
	if len(r.hops) == 0 {
		if last.expires.IsZero() {
			last.expires = now.Add(routeGrace)
		}
		if last.hasHop() && now.Before(last.expires) {
			return last
		}
		return choice{unreachable: r.problem}
	}
	last.expires = time.Time{}
	for _, good := range []func(neighbour) bool{neighbour.isAnswering, neighbour.hasMAC} {
		if hop, ok := spread(backend, r.hops, func(h nextHop) bool { return good(known[h.neighbour]) }); ok {
			return choice{source: r.source, hop: hop}
		}
		if last.hasHop() && good(known[last.hop.neighbour]) {
			return last
		}
	}
	return choice{unreachable: fmt.Sprintf("next hop %v does not answer", r.hops[0].neighbour.address)}
}

// spread shares backends out over the eligible next hops, by weight. It is rendezvous hashing, so a next hop that comes or
// goes moves no backend between the others.
func spread(backend netip.Addr, hops []nextHop, eligible func(nextHop) bool) (best nextHop, found bool) {
	if len(hops) == 1 {
		return hops[0], eligible(hops[0])
	}
	lowest := math.Inf(1)
	for _, hop := range hops {
		if !eligible(hop) {
			continue
		}
		// Unnumbered routers may have the same address on every link.
		key := binary.BigEndian.AppendUint32(append(backend.AsSlice(), hop.neighbour.address.AsSlice()...), uint32(hop.neighbour.link))
		sum := sha256.Sum256(key)
		uniform := (float64(binary.BigEndian.Uint32(sum[:])) + 1) / (1 << 32)
		if draw := -math.Log(uniform) / float64(hop.weight); draw < lowest {
			best, lowest, found = hop, draw, true
		}
	}
	return best, found
}
