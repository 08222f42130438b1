package decide

import (
	"fmt"
	"net/netip"
	"slices"

	"fairlead/internal/report"
	"fairlead/internal/site"
	"fairlead/internal/snapshot"
)

// reach is what the balancers' probes say of a backend. It rises with their certainty that the backend is gone.
type reach uint8

const (
	untested reach = iota
	reached
	// unreached says that no balancer gets an answer, perhaps because none gets one from any backend.
	unreached
	// unreachable says the same where some balancer does get answers from others.
	unreachable
)

func (f *Fleet) reach(b *snapshot.Backend) reach {
	if b.ProbedSince == 0 || b.ProbedSince > f.probedAt {
		return untested
	}
	if found, missed := f.missed[b.Address]; missed {
		return found
	}
	return reached
}

// observeProbes finds the backends that no balancer gets an answer from, and warns of those that only some do not.
func (s *State) observeProbes() {
	var probers []*Agent
	misses := map[netip.Addr]int{}
	s.missed, s.silentTo = map[netip.Addr]reach{}, map[netip.Addr]int{}
	for i := range s.Agents {
		a := &s.Agents[i]
		if a.Is(site.RoleBalancer) && !a.Silent {
			s.balancers++
		}
		// The numbers of a snapshot that the conductor lacks mean nothing here.
		if a.quiet || a.Probes.Sequence == 0 || a.applied == 0 {
			continue
		}
		probers, s.probedAt = append(probers, a), max(s.probedAt, a.Probes.Sequence)
		for _, address := range a.Probes.Unanswered {
			misses[address]++
		}
		for _, address := range a.Probes.Silent {
			misses[address]++
			s.silentTo[address]++
			s.missed[address] = max(s.missed[address], unreached)
			if a.Probes.Answering {
				s.missed[address] = unreachable
			}
		}
	}
	if len(misses) == 0 {
		return
	}
	for _, b := range probedBackends(s.Snapshot, misses) {
		asked := len(slices.DeleteFunc(slices.Clone(probers), func(a *Agent) bool { return a.Probes.Sequence < b.ProbedSince }))
		if misses[b.Address] >= asked {
			s.missed[b.Address] = max(s.missed[b.Address], untested)
			continue
		}
		delete(s.missed, b.Address)
		for _, a := range probers {
			if !b.Gone() && a.Probes.Answering && slices.Contains(a.Probes.Silent, b.Address) {
				s.Warnings = append(s.Warnings, fmt.Sprintf("balancer %s gets no answer from backend %s (%v), though another balancer does", a.Name, b.Name, b.Address))
			}
		}
	}
}

// probedBackends returns the backends with these addresses, each from the service in which it has been probed for longest.
func probedBackends(s *snapshot.Snapshot, addresses map[netip.Addr]int) map[netip.Addr]*snapshot.Backend {
	found := map[netip.Addr]*snapshot.Backend{}
	for i := range s.Services {
		for j := range s.Services[i].Backends {
			b := &s.Services[i].Backends[j]
			if other := found[b.Address]; addresses[b.Address] > 0 && b.ProbedSince > 0 && (other == nil || b.ProbedSince < other.ProbedSince) {
				found[b.Address] = b
			}
		}
	}
	return found
}

// soundBalancers names up to two that are heard, are not left behind, know that they have no trouble, and announce every live service.
func (s *State) soundBalancers() (names []string) {
	for _, a := range s.Agents {
		if len(names) == 2 {
			break
		}
		if a.quiet || !a.Is(site.RoleBalancer) || !a.Has(report.FailsOver) || len(a.Services) == 0 || slices.Contains(s.Abandoned, a.Name) {
			continue
		}
		if !slices.ContainsFunc(a.Services, func(running report.Service) bool {
			svc := s.Snapshot.Service(running.Name)
			wanted := svc != nil && svc.Stage == site.Live && (!svc.Dark || svc.WhenDown != site.Withdraw)
			return running.Trouble != "" || (wanted && !running.Announced)
		}) {
			names = append(names, a.Name)
		}
	}
	return names
}

// chooseProbes tells the agents what to check and whom to probe: backends with an agent, and all if the tunnel is checked.
func (s *step) chooseProbes() {
	if s.in.failsOver || (s.old != nil && s.old.Check != nil) {
		s.svc.Check = s.cfg.Health
	}
	s.svc.StockStandIns = s.svc.Check != nil && s.svc.Check.Tunnel && !slices.ContainsFunc(s.evidence, func(e evidence) bool { return e.agent })
	for i := range s.svc.Backends {
		b, was := &s.svc.Backends[i], s.was[i]
		switch {
		case !s.evidence[i].agent && (s.svc.Check == nil || !s.svc.Check.Tunnel):
		case was != nil && was.ProbedSince > 0:
			b.ProbedSince = was.ProbedSince
		case s.in.failsOver:
			b.ProbedSince = s.sequence
		}
	}
}
