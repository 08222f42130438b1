package ebpf

import (
	"maps"
	"net/netip"
	"slices"

	"fairlead/ebpf/internal/abi"
	"fairlead/ebpf/internal/image"
)

// serviceRecord adds a service's table to the image, and returns its record. The caller sets Counter and Detail.
func serviceRecord(m *image.Builder, s *Service, index map[netip.Addr]uint16) abi.BalancerService {
	if s.Pass {
		return abi.BalancerService{Flags: uint16(abi.BalancerServiceFlagSERVICE_PASS)}
	}
	previous := s.Previous
	if s.Datagram {
		previous = nil
	}
	var record abi.BalancerService
	set := func(flag abi.BalancerServiceFlag, on bool) {
		if on {
			record.Flags |= uint16(flag)
		}
	}
	set(abi.BalancerServiceFlagSERVICE_ADAPTIVE, s.Table == Adaptive)
	set(abi.BalancerServiceFlagSERVICE_GUE, s.Encap == GUE)
	set(abi.BalancerServiceFlagSERVICE_DATAGRAM, s.Datagram)
	set(abi.BalancerServiceFlagSERVICE_HASH_SOURCE, s.Hash == HashSource)
	set(abi.BalancerServiceFlagSERVICE_HASH_SESSION, s.Hash == HashSession)
	set(abi.BalancerServiceFlagSERVICE_HASH_QUIC, s.Hash == HashQUIC)
	set(abi.BalancerServiceFlagSERVICE_CLIENTS, len(s.Clients) > 0)
	set(abi.BalancerServiceFlagSERVICE_NO_TABLE, len(s.Current) == 0)
	if len(s.Current) > 0 {
		set(abi.BalancerServiceFlagSERVICE_TWO_SLOTS, len(previous) > 0)
		numbers := make([]uint16, len(s.Backends))
		for i, b := range s.Backends {
			numbers[i] = index[b.Address]
		}
		offset, codeBits := m.AddTable(s.Current, previous, numbers)
		record.Table, record.BucketMask = offset, uint32(len(s.Current)-1)
		record.Flags |= uint16(codeBits) << abi.BalancerImageLimitCODE_BITS_SHIFT
	}
	return record
}

// matches returns what tells the services' packets apart.
func matches(services []*Service) []image.Match {
	all := make([]image.Match, len(services))
	for i, s := range services {
		all[i] = image.Match{Name: s.Name, Addresses: s.Addresses, Protocol: uint8(s.Protocol)}
		for _, r := range s.Ports {
			all[i].Ports = append(all[i].Ports, [2]uint16{r.First, r.Last})
		}
	}
	return all
}

// dropKeys returns the keys of the counters that a program expects in its first slots.
func dropKeys(reasons []string) (keys []image.Key) {
	for _, reason := range reasons {
		keys = append(keys, image.Key{Drop: reason})
	}
	return keys
}

// numberBackends returns the distinct addresses of the services' backends, and self if it is valid, in ascending order.
// Tables name a backend by its index in that list, which index gives.
func numberBackends(services []*Service, self netip.Addr) (backends []netip.Addr, index map[netip.Addr]uint16) {
	index = map[netip.Addr]uint16{}
	if self.IsValid() {
		index[self] = 0
	}
	for _, s := range services {
		if s.Pass {
			continue
		}
		for _, b := range s.Backends {
			index[b.Address] = 0
		}
	}
	backends = slices.SortedFunc(maps.Keys(index), netip.Addr.Compare)
	for i, address := range backends {
		index[address] = uint16(i)
	}
	return backends, index
}
