package ebpf

import (
	"errors"
	"fmt"
	"maps"
	"math/bits"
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

// usableServices returns the services that a program can run, and a *ServiceError for each of the others.
func usableServices(want *State) (usable []*Service, refused []error) {
	var valid []*Service
	named := make(map[string]bool, len(want.Services))
	for i := range want.Services {
		s := &want.Services[i]
		err := s.validate(want.Ports)
		if named[s.Name] {
			err = errors.New("an earlier service has the same name")
		}
		named[s.Name] = true
		if err != nil {
			refused = append(refused, &ServiceError{s.Name, err})
		} else {
			valid = append(valid, s)
		}
	}
	clashes := image.Clashes(matches(valid))
	for i, s := range valid {
		if err := clashes[i]; err != nil {
			refused = append(refused, &ServiceError{s.Name, err})
		} else {
			usable = append(usable, s)
		}
	}
	return usable, refused
}

func (s *Service) validate(ports TunnelPorts) error {
	if err := s.validateMatch(); err != nil || s.Pass {
		return err
	}
	for _, b := range s.Backends {
		if !plainAddress(b.Address) {
			return fmt.Errorf("backend %q is not a plain IPv4 or IPv6 address", b.Address)
		}
	}
	for _, p := range s.Addresses {
		if (s.Encap == GUE && ports.GUE == 0) || (s.Encap == FOU && (p.Addr().Is4() && ports.FOU4 == 0 || p.Addr().Is6() && ports.FOU6 == 0)) {
			return fmt.Errorf("the tunnel port for %v is not set", p)
		}
	}
	readsPayload := s.Hash == HashSession || s.Hash == HashQUIC
	switch {
	case s.Table > Adaptive || s.Encap > GUE || s.Hash > HashQUIC:
		return fmt.Errorf("table %d, encapsulation %d or hash %d is unknown", s.Table, s.Encap, s.Hash)
	case readsPayload && (s.Table != Adaptive || s.Protocol != UDP):
		return errors.New("hashing a session or a QUIC connection ID needs UDP and an adaptive table")
	case s.Hash == HashSession && (s.Session.Length == 0 || s.Session.Length > uint8(abi.BalancerLimitMAX_SESSION_LENGTH)):
		return fmt.Errorf("a session of %d bytes is not within 1 to %d", s.Session.Length, abi.BalancerLimitMAX_SESSION_LENGTH)
	}
	return s.validateColumns()
}

func (s *Service) validateMatch() error {
	if s.Protocol != TCP && s.Protocol != UDP {
		return fmt.Errorf("protocol %d is neither TCP nor UDP", s.Protocol)
	}
	if len(s.Ports) == 0 {
		return errors.New("it has no ports")
	}
	for _, r := range s.Ports {
		if r.First > r.Last {
			return fmt.Errorf("port range %d-%d runs backwards", r.First, r.Last)
		}
	}
	for _, p := range slices.Concat(s.Addresses, s.Clients) {
		if !p.IsValid() || !plainAddress(p.Addr()) {
			return fmt.Errorf("%q is not a plain IPv4 or IPv6 prefix", p)
		}
	}
	return nil
}

func (s *Service) validateColumns() error {
	buckets := len(s.Current)
	switch {
	case buckets == 0:
		return nil
	case s.Table == Maglev && buckets != MaglevBuckets:
		return fmt.Errorf("a maglev table has %d buckets, not %d", MaglevBuckets, buckets)
	case s.Table == Adaptive && bits.OnesCount(uint(buckets)) != 1:
		return fmt.Errorf("an adaptive table has a power of two of buckets, not %d", buckets)
	case len(s.Previous) != 0 && len(s.Previous) != buckets:
		return fmt.Errorf("the current column has %d buckets and the previous one %d", buckets, len(s.Previous))
	}
	for _, column := range [][]uint16{s.Current, s.Previous} {
		for bucket, backend := range column {
			if int(backend) >= len(s.Backends) && backend != NoBackend {
				return fmt.Errorf("bucket %d names backend %d of %d", bucket, backend, len(s.Backends))
			}
		}
	}
	return nil
}

func plainAddress(a netip.Addr) bool { return a.IsValid() && !a.Is4In6() && a.Zone() == "" }
