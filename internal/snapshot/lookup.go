package snapshot

import (
	"fmt"
	"net/netip"

	"fairlead/internal/site"
	"fairlead/internal/table"
)

// Column returns the service's current backend for each bucket, as an index into Backends.
// It is nil when no backend takes new connections.
func (s *Service) Column() []uint16 {
	byAlias := make(map[netip.Addr]uint16, len(s.Backends))
	for i, b := range s.Backends {
		byAlias[b.Alias] = uint16(i)
	}
	index := make([]uint16, len(s.Current))
	for i, m := range s.Current {
		index[i] = byAlias[m.Alias]
	}
	column := table.Build(s.Current)
	for bucket, member := range column {
		column[bucket] = index[member]
	}
	return column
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
	columns  map[string][]uint16
}

// NewFinder returns a Finder for the snapshot.
func NewFinder(s *Snapshot) *Finder { return &Finder{s, map[string][]uint16{}} }

// Find returns where a flow goes.
func (f *Finder) Find(flow site.Flow) (Destination, error) {
	for i := range f.snapshot.Services {
		svc := &f.snapshot.Services[i]
		if !svc.Serves(flow) {
			continue
		}
		column, built := f.columns[svc.Name]
		if !built {
			column = svc.Column()
			f.columns[svc.Name] = column
		}
		d := Destination{Service: svc.Name, Bucket: table.Slot(flow.Client, svc.Hash)}
		if column != nil {
			d.Current = svc.Backends[column[d.Bucket]].Name
		}
		return d, nil
	}
	return Destination{}, fmt.Errorf("no service has %v/%s", flow.VIP, flow.Protocol)
}
