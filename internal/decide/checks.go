package decide

import (
	"net/netip"
	"slices"

	"fairlead/internal/site"
)

// Checked returns the Spec with the backends that have left it but may still hold connections, which are checked too.
func (s *State) Checked() *site.Spec {
	if s.Snapshot == nil {
		return s.Spec
	}
	all := *s.Spec
	all.Services = slices.Clone(all.Services)
	before := predecessors(s.Snapshot, s.Spec)
	for i := range all.Services {
		svc := &all.Services[i]
		running := before[svc.Name]
		if running == nil {
			continue
		}
		listed := make(map[netip.Addr]bool, len(svc.Backends))
		for _, b := range svc.Backends {
			listed[b.Address] = true
		}
		for _, b := range running.Backends {
			if !listed[b.Address] && !b.Drain.Done {
				svc.Backends = append(slices.Clip(svc.Backends), site.Backend{Name: b.Name, Address: b.Address})
			}
		}
	}
	return &all
}
