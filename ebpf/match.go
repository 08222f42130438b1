package ebpf

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"

	"go4.org/netipx"
)

// maxPortRanges is the most port ranges that one VIP can have, over all its services.
const maxPortRanges = 1<<balancerImageLimitPORT_DEPTH - 1

// claim is a prefix, and the lists that cover it.
type claim struct {
	prefix netip.Prefix
	owners []int
}

// disjointClaims cuts lists of prefixes, which may nest or repeat, into disjoint prefixes in ascending order.
func disjointClaims(lists [][]netip.Prefix) []claim {
	var all []claim
	for owner, list := range lists {
		for _, p := range list {
			all = append(all, claim{p.Masked(), []int{owner}})
		}
	}
	slices.SortStableFunc(all, func(a, b claim) int {
		return cmp.Or(a.prefix.Addr().Compare(b.prefix.Addr()), a.prefix.Bits()-b.prefix.Bits())
	})

	var out []claim
	emit := func(from, to netip.Addr, owners []int) {
		for _, p := range netipx.IPRangeFrom(from, to).Prefixes() {
			out = append(out, claim{p, owners})
		}
	}
	// cut consumes the first claim and those inside it.
	var cut func(outer []int)
	cut = func(outer []int) {
		prefix, owners := all[0].prefix, slices.Clone(outer)
		for ; len(all) > 0 && all[0].prefix == prefix; all = all[1:] {
			owners = append(owners, all[0].owners...)
		}
		slices.Sort(owners)
		owners = slices.Compact(owners)
		next := prefix.Addr()
		for len(all) > 0 && prefix.Contains(all[0].prefix.Addr()) {
			inner := all[0].prefix
			emit(next, inner.Addr().Prev(), owners)
			cut(owners)
			next = netipx.PrefixLastIP(inner).Next()
		}
		emit(next, netipx.PrefixLastIP(prefix), owners)
	}
	for len(all) > 0 {
		cut(nil)
	}
	return out
}

// span is a range of protocol<<16 | port that belongs to a service.
type span struct {
	first, last uint32
	owner       int
}

// spansOf returns the owners' port ranges in ascending order, with each one's own joined where they touch.
func spansOf(services []*Service, owners []int) []span {
	var all, joined []span
	for _, owner := range owners {
		protocol := uint32(services[owner].Protocol) << 16
		for _, r := range services[owner].Ports {
			all = append(all, span{protocol | uint32(r.First), protocol | uint32(r.Last), owner})
		}
	}
	slices.SortStableFunc(all, func(a, b span) int { return cmp.Compare(a.first, b.first) })
	for _, s := range all {
		if n := len(joined) - 1; n >= 0 && joined[n].owner == s.owner && s.first <= joined[n].last+1 {
			joined[n].last = max(joined[n].last, s.last)
		} else {
			joined = append(joined, s)
		}
	}
	return joined
}

func vipClaims(services []*Service) []claim {
	lists := make([][]netip.Prefix, len(services))
	for i, s := range services {
		lists[i] = s.Addresses
	}
	return disjointClaims(lists)
}

// findClashes returns an error for each service that cannot share a VIP with those before it, by index.
func findClashes(services []*Service) map[int]error {
	clashes := map[int]error{}
	for _, c := range vipClaims(services) {
		for {
			owners := slices.DeleteFunc(slices.Clone(c.owners), func(owner int) bool { return clashes[owner] != nil })
			loser, err := firstClash(services, c.prefix, owners)
			if err == nil {
				break
			}
			clashes[loser] = err
		}
	}
	return clashes
}

func firstClash(services []*Service, vip netip.Prefix, owners []int) (loser int, err error) {
	spans := spansOf(services, owners)
	for i := 1; i < len(spans); i++ {
		if a, b := spans[i-1], spans[i]; b.first <= a.last {
			return max(a.owner, b.owner),
				fmt.Errorf("port %d of %v belongs to service %q", uint16(b.first), vip, services[min(a.owner, b.owner)].Name)
		}
	}
	if len(spans) > maxPortRanges {
		// The service with the most ranges gives way, since the others may fit without it.
		loser = slices.MaxFunc(owners, func(a, b int) int { return cmp.Or(len(services[a].Ports)-len(services[b].Ports), a-b) })
		return loser, fmt.Errorf("%v has %d port ranges, and the limit is %d", vip, len(spans), maxPortRanges)
	}
	return 0, nil
}

// serviceRecord adds a service's table, as addTable does, and returns its record. The caller sets Counter and Detail.
func (m *image) serviceRecord(s *Service, index []uint16) balancerService {
	if s.Pass {
		return balancerService{Flags: uint16(balancerServiceFlagSERVICE_PASS)}
	}
	previous := s.Previous
	if s.Datagram {
		previous = nil
	}
	var record balancerService
	set := func(flag balancerServiceFlag, on bool) {
		if on {
			record.Flags |= uint16(flag)
		}
	}
	set(balancerServiceFlagSERVICE_ADAPTIVE, s.Table == Adaptive)
	set(balancerServiceFlagSERVICE_GUE, s.Encap == GUE)
	set(balancerServiceFlagSERVICE_DATAGRAM, s.Datagram)
	set(balancerServiceFlagSERVICE_HASH_SOURCE, s.Hash == HashSource)
	set(balancerServiceFlagSERVICE_HASH_SESSION, s.Hash == HashSession)
	set(balancerServiceFlagSERVICE_HASH_QUIC, s.Hash == HashQUIC)
	set(balancerServiceFlagSERVICE_CLIENTS, len(s.Clients) > 0)
	set(balancerServiceFlagSERVICE_NO_TABLE, len(s.Current) == 0)
	if len(s.Current) > 0 {
		set(balancerServiceFlagSERVICE_TWO_SLOTS, len(previous) > 0)
		offset, codeBits := m.addTable(s.Current, previous, index)
		record.Table, record.BucketMask = offset, uint32(len(s.Current)-1)
		record.Flags |= uint16(codeBits) << balancerImageLimitCODE_BITS_SHIFT
	}
	return record
}

// addVIPs adds the tries from VIPs to their trees of port ranges, in which records[i] stands for services[i]. The
// services must have come from usableServices.
func (m *image) addVIPs(services []*Service, records []balancerService) (root4, root6 uint32) {
	var tree func(spans []span) balancerService
	branch := func(spans []span) uint32 {
		if len(spans) == 0 {
			return 0
		}
		return m.add(encode(tree(spans)))
	}
	tree = func(spans []span) balancerService {
		middle := len(spans) / 2
		node := records[spans[middle].owner]
		node.First, node.Last = spans[middle].first, spans[middle].last
		node.Below, node.Above = branch(spans[:middle]), branch(spans[middle+1:])
		return node
	}

	var leaves []leaf
	roots := map[string][]byte{}
	for _, c := range vipClaims(services) {
		key := fmt.Sprint(c.owners)
		if roots[key] == nil {
			root := tree(spansOf(services, c.owners))
			for _, owner := range c.owners {
				if s := services[owner]; s.Pass && s.Protocol == TCP {
					root.Flags |= uint16(balancerServiceFlagVIP_PASSES_TCP)
				} else if s.Pass {
					root.Flags |= uint16(balancerServiceFlagVIP_PASSES_UDP)
				}
			}
			roots[key] = encode(root)
		}
		leaves = append(leaves, leaf{c.prefix, roots[key]})
	}
	return m.addTries(leaves)
}
