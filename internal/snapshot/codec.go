package snapshot

import (
	"errors"
	"fmt"
	"net/netip"

	"fairlead/internal/statefile"
	"fairlead/internal/table"
)

var format = statefile.Format[Snapshot]{Kind: "snapshot", Version: 1}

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

// Validate checks what readers of a snapshot take for granted.
func (s *Snapshot) Validate() error {
	names := make(map[string]bool, len(s.Services))
	for i := range s.Services {
		svc := &s.Services[i]
		err := svc.validate()
		if names[svc.Name] {
			err = errors.New("it is listed twice")
		}
		if err != nil {
			return fmt.Errorf("snapshot %d is %w: service %q: %w", s.Sequence, statefile.ErrDamaged, svc.Name, err)
		}
		names[svc.Name] = true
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
	for _, m := range s.Current {
		if !aliases[m.Alias] || m.Weight == 0 {
			return fmt.Errorf("its table names %v, which is no backend with a weight", m.Alias)
		}
	}
	return nil
}
