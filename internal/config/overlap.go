package config

import (
	"cmp"
	"net/netip"
	"slices"

	"fairlead/internal/site"
)

// claim is one VIP prefix of one service.
type claim struct {
	located[netip.Prefix]
	service *serviceDraft
}

// heldPorts is a range of ports and the claim that has it.
type heldPorts struct {
	site.PortRange
	by *claim
}

// portSet holds disjoint ranges in ascending order.
type portSet []heldPorts

// find returns where r belongs, and whether the range there overlaps it.
func (s portSet) find(r site.PortRange) (int, bool) {
	i, _ := slices.BinarySearchFunc(s, r.First, func(h heldPorts, port uint16) int { return cmp.Compare(h.Last, port) })
	return i, i < len(s) && s[i].First <= r.Last
}

// checkOverlaps refuses any packet that two services, or two entries of one, would match.
func checkOverlaps(d *decoder, services []serviceDraft) {
	claims := map[site.Protocol][]claim{}
	for i := range services {
		s := &services[i]
		dropRepeatedPorts(d, s)
		for _, vip := range s.vips {
			claims[s.Protocol] = append(claims[s.Protocol], claim{vip, s})
		}
	}
	sweep(d, claims[site.TCP])
	sweep(d, claims[site.UDP])
}

func dropRepeatedPorts(d *decoder, s *serviceDraft) {
	var seen portSet
	s.ports = slices.DeleteFunc(s.ports, func(r located[site.PortRange]) bool {
		i, repeated := seen.find(r.value)
		if repeated {
			d.errorf(r.line, "%s: port %s is listed twice; list each port once", s.label(), commonPorts(r.value, seen[i].PortRange))
		} else {
			seen = slices.Insert(seen, i, heldPorts{PortRange: r.value})
		}
		return repeated
	})
}

// sweep visits prefixes in address order, wider first. Prefixes either nest or are apart, so those that
// overlap the one in hand form a stack, and only their ports need comparing with its own.
func sweep(d *decoder, claims []claim) {
	sortClaims(claims)
	var (
		stack []*claim
		held  portSet
	)
	reported := map[[2]*serviceDraft]bool{}
	for i := range claims {
		c := &claims[i]
		depth := len(stack)
		for len(stack) > 0 && !stack[len(stack)-1].value.Overlaps(c.value) {
			stack = stack[:len(stack)-1]
		}
		if len(stack) < depth {
			held = slices.DeleteFunc(held, func(h heldPorts) bool { return !h.by.value.Overlaps(c.value) })
		}
		stack = append(stack, c)
		for _, r := range c.service.ports {
			at, clash := held.find(r.value)
			if !clash {
				held = slices.Insert(held, at, heldPorts{r.value, c})
				continue
			}
			other := held[at]
			if both := [2]*serviceDraft{c.service, other.by.service}; !reported[both] {
				reported[both], reported[[2]*serviceDraft{both[1], both[0]}] = true, true
				reportOverlap(d, other.by, c, commonPorts(r.value, other.PortRange))
			}
		}
	}
}

func sortClaims(claims []claim) {
	slices.SortStableFunc(claims, func(a, b claim) int {
		return cmp.Or(a.value.Addr().Compare(b.value.Addr()), cmp.Compare(a.value.Bits(), b.value.Bits()))
	})
}

func commonPorts(a, b site.PortRange) site.PortRange {
	return site.PortRange{First: max(a.First, b.First), Last: min(a.Last, b.Last)}
}

func reportOverlap(d *decoder, outer, inner *claim, ports site.PortRange) {
	shared := site.FormatPrefix(inner.value)
	if outer.service == inner.service {
		d.errorf(max(outer.line, inner.line), "%s: address %s is listed twice, once as %v; list each address once", inner.service.label(), shared, outer.value)
		return
	}
	earlier, later := outer, inner
	if earlier.service.at.line > later.service.at.line {
		earlier, later = later, earlier
	}
	// An address that came through a merge key has a line outside its service.
	d.errorf(max(later.line, later.service.at.line), "%s overlaps %s (line %d) on %s, %s port %s; give them different addresses or ports",
		later.service.label(), earlier.service.label(), earlier.service.at.line, shared, later.service.Protocol, ports)
}
