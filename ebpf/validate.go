package ebpf

import (
	"errors"
	"fmt"
	"math/bits"
	"net/netip"
	"slices"

	"fairlead/ebpf/internal/abi"
	"fairlead/ebpf/internal/image"
)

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
