package snapshot

import (
	"fmt"
	"net/netip"

	"fairlead/internal/site"
	"fairlead/internal/table"
)

// Columns returns the service's two backends for each bucket, as indexes into Backends or table.None. A column that
// has no backend at all may be nil. The caller must not change them.
func (s *Service) Columns() (current, previous []uint16) {
	if s.Slots != nil {
		return s.Slots.Current, s.Slots.Previous
	}
	current, previous = s.column(s.Current), s.column(s.Previous)
	for bucket, backend := range previous {
		// A list cannot lose a member without moving other buckets, so one that must get nothing is blanked here.
		b := &s.Backends[backend]
		if (current != nil && current[bucket] == backend) || b.Drain.Done || (b.Down && s.Protocol == site.UDP) {
			previous[bucket] = table.None
		}
	}
	return current, previous
}

func (s *Service) column(list []table.Member) []uint16 {
	if len(list) == 0 {
		return nil
	}
	byAlias := make(map[netip.Addr]uint16, len(s.Backends))
	for i, b := range s.Backends {
		byAlias[b.Alias] = uint16(i)
	}
	index := make([]uint16, len(list))
	for i, m := range list {
		index[i] = byAlias[m.Alias]
	}
	column := table.Build(list)
	for bucket, member := range column {
		column[bucket] = index[member]
	}
	return column
}

// Bucket returns the bucket of a client's packets. It does not hold for packets that the session and quic dissectors
// route by their payload.
func (s *Service) Bucket(key site.Key, client netip.AddrPort) int {
	if s.Table == site.Adaptive {
		return table.KeyedSlot(key, client, s.Hash, s.Buckets)
	}
	return table.Slot(client, s.Hash)
}

// Destination is where a flow goes. A backend's name is empty where the slot is.
type Destination struct {
	Service  string `json:"service"`
	Bucket   int    `json:"bucket"`
	Current  string `json:"current"`
	Previous string `json:"previous"`
}

// Finder looks up flows in a snapshot, building each table once. It is not safe for concurrent use.
type Finder struct {
	snapshot *Snapshot
	columns  map[string][2][]uint16
}

// NewFinder returns a Finder for the snapshot.
func NewFinder(s *Snapshot) *Finder { return &Finder{s, map[string][2][]uint16{}} }

// Find returns where a flow goes.
func (f *Finder) Find(flow site.Flow) (Destination, error) {
	for i := range f.snapshot.Services {
		svc := &f.snapshot.Services[i]
		if !svc.Serves(flow) {
			continue
		}
		if svc.Hash == site.HashSession {
			return Destination{}, fmt.Errorf("service %q hashes bytes of the payload, so addresses do not say where a flow goes", svc.Name)
		}
		if svc.Table == site.Adaptive && f.snapshot.Key == (site.Key{}) {
			return Destination{}, fmt.Errorf("service %q has an adaptive table, which only the running site knows; ask its conductor", svc.Name)
		}
		columns, built := f.columns[svc.Name]
		if !built {
			columns[0], columns[1] = svc.Columns()
			f.columns[svc.Name] = columns
		}
		d := Destination{Service: svc.Name, Bucket: svc.Bucket(f.snapshot.Key, flow.Client)}
		d.Current, d.Previous = svc.nameIn(columns[0], d.Bucket), svc.nameIn(columns[1], d.Bucket)
		return d, nil
	}
	return Destination{}, fmt.Errorf("no service has %v/%s", flow.VIP, flow.Protocol)
}

func (s *Service) nameIn(column []uint16, bucket int) string {
	if column == nil || column[bucket] == table.None {
		return ""
	}
	return s.Backends[column[bucket]].Name
}

// AddressIn returns the address of a bucket's backend in one of the service's columns. It is invalid if there is none.
func (s *Service) AddressIn(column []uint16, bucket int) netip.Addr {
	if column == nil || column[bucket] == table.None {
		return netip.Addr{}
	}
	return s.Backends[column[bucket]].Address
}
