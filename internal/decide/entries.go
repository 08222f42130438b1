package decide

import (
	"time"

	"fairlead/internal/report"
	"fairlead/internal/site"
)

// observeEntries counts IPVS's entries. An entry outlives a connection that closed through another balancer, so those
// that a drain waits for are put to all balancers, and one that any has seen close since its last packet does not count.
func (s *State) observeEntries() {
	closed := map[site.Flow]time.Time{}
	for i := range s.Agents {
		a := &s.Agents[i]
		for _, e := range a.Closed {
			if at := a.ourTime(e.Heard); at.After(closed[e.Flow]) {
				closed[e.Flow] = at
			}
		}
	}
	for i := range s.Agents {
		if a := &s.Agents[i]; !a.Silent {
			for j := range a.Services {
				s.countEntries(a, &a.Services[j], closed)
			}
		}
	}
}

func (s *State) countEntries(a *Agent, running *report.Service, closed map[site.Flow]time.Time) {
	if len(running.Entries) == 0 {
		return
	}
	svc := s.Snapshot.Service(running.Name)
	if svc == nil {
		return
	}
	stale := map[site.Membership]uint64{}
	for _, e := range running.WaitedFor {
		s.waitedFor = append(s.waitedFor, e.Flow)
		// IPVS gives times to the second.
		if a.ourTime(e.Heard).Before(closed[e.Flow].Add(time.Second)) {
			stale[site.Membership{Service: svc.Name, Backend: e.Backend}]++
		}
	}
	for _, b := range svc.Backends {
		n, member := running.Entries[b.Name], site.Membership{Service: svc.Name, Backend: b.Address}
		if a.Has(report.DetailsEntries) {
			n = running.EntriesByAddress[b.Address]
		}
		s.Entries[member] += n - min(n, stale[member])
	}
}
