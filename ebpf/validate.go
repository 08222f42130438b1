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
	return errors.Join(s.validateColumns(), s.validateHolders())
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
	if buckets == 0 {
		return nil
	}
	if err := validateBuckets(s.Table, buckets); err != nil {
		return err
	}
	if len(s.Previous) != 0 && len(s.Previous) != buckets {
		return fmt.Errorf("the current column has %d buckets and the previous one %d", buckets, len(s.Previous))
	}
	return validateIndexes(len(s.Backends), s.Current, s.Previous)
}

// The limits of a service's Holders.
const (
	maxHolderTables  = int(abi.RedirectorHolderLimitMAX_TABLES)
	maxHolderColumns = int(abi.RedirectorHolderLimitMAX_COLUMNS)
	maxHolderBuckets = 1 << 20
)

func (s *Service) validateHolders() error {
	if s.Holders == nil {
		return nil
	}
	if n := len(s.Holders.Tables); n == 0 || n > maxHolderTables {
		return fmt.Errorf("it has %d tables of holders, and needs 1 to %d", n, maxHolderTables)
	}
	for i := range s.Holders.Tables {
		if err := s.Holders.Tables[i].validate(len(s.Backends)); err != nil {
			return fmt.Errorf("table %d of holders: %w", i, err)
		}
	}
	rows, backends := len(s.Holders.StandIns), len(s.Backends)
	if rows > 0 && (backends == 0 || rows%backends != 0 || bits.OnesCount(uint(rows/backends)) != 1) {
		return fmt.Errorf("%d rows of stand-ins are not a power of two for each of %d backends", rows, backends)
	}
	for _, row := range s.Holders.StandIns {
		if slices.ContainsFunc(row[:], func(backend uint16) bool { return int(backend+1) > backends }) {
			return fmt.Errorf("the stand-ins %v are not among %d backends", row, backends)
		}
	}
	return nil
}

func (t *HolderTable) validate(backends int) error {
	buckets := t.buckets()
	switch {
	case t.Table > Adaptive || t.Hash > HashSource:
		return fmt.Errorf("table %d is unknown, or hash %d is not of the flow or the source", t.Table, t.Hash)
	case len(t.Columns) > maxHolderColumns:
		return fmt.Errorf("it has %d columns, and the limit is %d", len(t.Columns), maxHolderColumns)
	case buckets > maxHolderBuckets:
		return fmt.Errorf("it has %d buckets, and the limit is %d", buckets, maxHolderBuckets)
	case slices.ContainsFunc(t.Columns, func(column []uint16) bool { return len(column) != buckets }):
		return errors.New("its columns differ in length")
	case buckets == 0:
		return nil
	}
	return errors.Join(validateBuckets(t.Table, buckets), validateIndexes(backends, t.Columns...))
}

func validateBuckets(table Table, buckets int) error {
	switch {
	case table == Maglev && buckets != MaglevBuckets:
		return fmt.Errorf("a maglev table has %d buckets, not %d", MaglevBuckets, buckets)
	case table == Adaptive && bits.OnesCount(uint(buckets)) != 1:
		return fmt.Errorf("an adaptive table has a power of two of buckets, not %d", buckets)
	}
	return nil
}

func validateIndexes(backends int, columns ...[]uint16) error {
	for _, column := range columns {
		for bucket, backend := range column {
			// NoBackend wraps round to 0, which spares a branch that a sparse column makes hard to predict.
			if int(backend+1) > backends {
				return fmt.Errorf("bucket %d names backend %d of %d", bucket, backend, backends)
			}
		}
	}
	return nil
}

func plainAddress(a netip.Addr) bool { return a.IsValid() && !a.Is4In6() && a.Zone() == "" }
