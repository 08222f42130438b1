package bgp

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"time"

	"fairlead/internal/bfd"
)

const (
	// manyRoutes is how many routes a router may send before that counts as a problem.
	manyRoutes = 1000
	// bfdPatience is how long BFD may take to come up once the BGP session has.
	bfdPatience = 5 * time.Second
)

func (s *session) problem() string {
	var problems []string
	switch {
	case !s.ignored.IsZero() && s.peer.TTLSecurity:
		problems = append(problems, "the router's packets fail our TTL security; turn that on at the router too, or remove ttl_security from this peer")
	case !s.ignored.IsZero():
		problems = append(problems, "the router ignores packets with our usual TTL, as one with TTL security does, "+
			"so each connection stalls until it is switched to 255; set ttl_security on this peer")
	case s.failure != "":
		problems = append(problems, s.failure)
	}
	if s.seen.state == Established {
		problems = append(problems, s.routeProblems()...)
	}
	if s.fault != nil {
		problems = append(problems, s.fault.Error())
	}
	if err := s.detector.problem(s.seen.state == Established && time.Since(s.since) > bfdPatience); err != nil {
		problems = append(problems, "BFD is down: "+err.Error())
	}
	return strings.Join(problems, ". ")
}

func (s *session) routeProblems() (problems []string) {
	if s.misplaced() {
		return []string{fmt.Sprintf("the router is in our own AS, %d, and so is not external; it gets no routes until the peer has that AS number", s.offer.asn)}
	}
	wanted := map[Family]bool{}
	for prefix := range s.routes {
		wanted[familyOf(prefix.Addr())] = true
	}
	for _, f := range families {
		switch {
		case !wanted[f]:
		case !slices.Contains(s.offer.families, f):
			problems = append(problems, fmt.Sprintf("the router does not accept %v routes on this session; turn that family on there", f))
		case s.hops[f].IsValid():
		case f == IPv4:
			problems = append(problems, "no IPv4 next hop, so IPv4 routes are not announced; turn on extended next hops (RFC 8950) on the router, "+
				"give the interface towards it an IPv4 address, or set the peer's next hop")
		default:
			problems = append(problems, "no IPv6 next hop, so IPv6 routes are not announced; give the interface towards the router an IPv6 address, "+
				"or set the peer's next hop")
		}
	}
	if s.ownHop {
		problems = append(problems, "the peer runs on this host, and FRR drops a route whose next hop is its own address; set the next hops to the router's")
	}
	if s.seen.received > manyRoutes {
		problems = append(problems, fmt.Sprintf("the router sends over %d routes, which take memory and are never used; have it export none to this host", manyRoutes))
	}
	return problems
}

// stats asks nothing of GoBGP, so it is cheap however many routes the router has sent. It adds the prefixes that the
// router is being sent to advertised.
func (s *session) stats(advertised map[netip.Prefix]bool) PeerStats {
	s.mu.Lock()
	defer s.mu.Unlock()
	stats := PeerStats{
		Address: s.peer.Address, Interface: s.peer.Interface, ASN: s.offer.asn, State: s.seen.state, Since: s.since,
		HoldTime: s.seen.holdTime, Received: s.seen.received, Problem: s.problem(),
	}
	if s.finder != nil {
		stats.Address = s.speaker.peer.Address
	}
	if s.peer.BFD != (BFD{}) {
		status := s.detector.status()
		stats.BFD, stats.BFDFailures = bfd.Down.String(), status.Failures
		if status.State == bfd.Up {
			stats.BFD = bfd.Up.String()
		}
	}
	if s.seen.state != Established {
		return stats
	}
	stats.Families, stats.GracefulRestart = slices.Clone(s.offer.families), s.offer.gracefulRestart && s.config.GracefulRestart > 0
	if !s.journal.updated.Load() {
		return stats
	}
	for prefix := range s.sent {
		if slices.Contains(s.offer.families, familyOf(prefix.Addr())) {
			stats.Advertised++
			advertised[prefix] = true
		}
	}
	return stats
}
