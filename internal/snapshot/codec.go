package snapshot

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"fairlead/internal/envelope"
	"fairlead/internal/table"
)

var format = envelope.Format[Snapshot]{Kind: "snapshot", Version: 1}

// Encode returns the snapshot with its format version and checksum, as it is sent and stored.
func (s *Snapshot) Encode() ([]byte, error) { return format.Encode(s) }

// Decode reads what Encode wrote.
func Decode(data []byte) (*Snapshot, error) {
	s, err := format.Decode(data)
	if err != nil {
		return nil, err
	}
	if err := s.Validate(); err != nil {
		return nil, err
	}
	return s, nil
}

// maxBuckets bounds the memory that a snapshot's tables take. No site of any release has more.
const maxBuckets = 1 << 26

// Validate checks what readers of a snapshot take for granted, and unpacks its tables. A snapshot that has been read
// from JSON cannot be used before that.
func (s *Snapshot) Validate() error {
	buckets := 0
	for i := range s.Services {
		buckets += min(max(s.Services[i].Buckets, 0), maxBuckets+1)
	}
	if buckets > maxBuckets {
		return fmt.Errorf("snapshot %d is %w: its tables have more than the limit of %d buckets in all", s.Sequence, envelope.ErrDamaged, maxBuckets)
	}
	if s.Intent != nil && s.Intent.File == nil {
		return fmt.Errorf("snapshot %d is %w: its intent lacks the services file", s.Sequence, envelope.ErrDamaged)
	}
	for i := range s.Services {
		svc := &s.Services[i]
		err := svc.validate()
		if i > 0 && s.Services[i-1].Name >= svc.Name {
			err = errors.New("it is listed twice, or out of order")
		}
		if err != nil {
			return fmt.Errorf("snapshot %d is %w: service %q: %w", s.Sequence, envelope.ErrDamaged, svc.Name, err)
		}
	}
	return nil
}

func (s *Service) validate() error {
	for _, p := range s.Addresses {
		if !p.IsValid() {
			return errors.New("an address is missing")
		}
	}
	if len(s.Backends) > table.MaxBackends {
		return errors.New("it has too many backends")
	}
	aliases := make(map[netip.Addr]bool, len(s.Backends))
	for _, b := range s.Backends {
		if !b.Address.IsValid() || !b.Alias.Is4() {
			return fmt.Errorf("backend %q lacks an address or an alias", b.Name)
		}
		aliases[b.Alias] = true
	}
	if err := s.Slots.validate(s); err != nil {
		return err
	}
	for _, m := range slices.Concat(s.Current, s.Previous) {
		if !aliases[m.Alias] || m.Weight == 0 {
			return fmt.Errorf("its table names %v, which is no backend with a weight", m.Alias)
		}
	}
	return nil
}
