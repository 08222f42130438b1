package decide

import (
	"cmp"
	"net/netip"
	"slices"
	"time"

	"fairlead/internal/report"
	"fairlead/internal/site"
	"fairlead/internal/snapshot"
)

const (
	// quietTime is how long an agent that reports every second may go unheard before that means something.
	quietTime = 3 * time.Second
	// crowd is the number of agents beyond which a site is Crowded.
	crowd = 1000
	// staleTime is how long a balancer that changes go on without is taken to forward by its old tables, and not to be dead.
	staleTime = 10 * time.Minute
)

// observeDoubts finds the backends that the conductor neither hears nor sees pass a check. If they outnumber the agents
// that it hears, and the balancers do not agree, the fault is more likely its own.
func (s *State) observeDoubts(now time.Time) {
	unconfirmed := map[netip.Addr]bool{}
	s.wavering, s.ownVerdicts = map[string]bool{}, map[site.Membership]site.Verdict{}
	stoodIn, heard, balancersAt := map[string]bool{}, 0, s.Snapshot.Sequence
	for i := range s.Agents {
		a := &s.Agents[i]
		if !a.quiet {
			heard++
		}
		if a.Is(site.RoleBalancer) && now.Sub(a.advanced) <= s.AgentTimeout {
			balancersAt = min(balancersAt, a.applied)
		}
		for service, at := range a.stoodIn {
			stoodIn[service] = stoodIn[service] || now.Sub(at) <= min(learnTime, s.AgentTimeout)
		}
	}
	for i := range s.Snapshot.Services {
		svc := &s.Snapshot.Services[i]
		s.observeVerdicts(svc)
		// A balancer that lags would use the stand-ins of its old table.
		suspect := stoodIn[svc.Name] || balancersAt < svc.Moved
		for j := range svc.Backends {
			b := &svc.Backends[j]
			verdict, reach := s.Verdict(svc.Name, b), s.reach(b)
			failing := verdict.Suspect || verdict.State == site.Failing || verdict.State == site.Dead
			suspect = suspect || (failing && (!b.Gone() || svc.InCurrent(b.Alias)))
			lost := !b.Drain.Done && s.Redirectors[b.Name].Quiet && (verdict.State != site.Up || verdict.Suspect)
			// Older balancers cannot be asked.
			if lost && (reach == reached || (reach == untested && s.OlderBalancers == nil)) {
				unconfirmed[b.Address] = true
			}
		}
		for _, b := range svc.Backends {
			if suspect {
				s.wavering[b.Name] = true
			}
		}
	}
	s.Isolated = len(unconfirmed) > max(1, heard)
}

// mayStray reports whether a balancer with old tables may lately have sent a new connection to a backend that kept it.
// A backend does so while it is unsure of its own tables: after each new snapshot, and when it is out of touch.
func (s *State) mayStray(now time.Time) bool {
	stale, unsure := false, now.Sub(s.Snapshot.Created) < learnTime
	for i := range s.Agents {
		a := &s.Agents[i]
		if now.Sub(a.rejoined) < learnTime {
			return true
		}
		stale = stale || (a.Is(site.RoleBalancer) && slices.Contains(s.Abandoned, a.Name) && now.Sub(a.advanced) < staleTime)
		unsure = unsure || (a.Is(site.RoleBackend) && a.quiet && !a.Silent)
	}
	// With the state goes the roster, and with that any knowledge of such a balancer.
	return (stale && unsure) || (!s.Inside && now.Sub(s.adopted) < s.AgentTimeout+learnTime)
}

// Receipt answers a report.
func (s *State) Receipt(r *report.Report) report.Receipt {
	steady := !s.wavering[r.Name] && !s.Isolated && !s.straying
	receipt := report.Receipt{Settled: s.Settled, Applied: s.applied(r)}
	receipt.Fresh = steady && (r.Applied == s.Snapshot.ID || (r.OwnView && receipt.Applied == s.Snapshot.Sequence))
	awaited := slices.ContainsFunc(s.Views.Services(r.Name), func(i int) bool { return awaitsList(&s.Snapshot.Services[i], r.Name) })
	receipt.AtRest = receipt.Fresh && r.Is(site.RoleBackend) && !awaited
	if r.OwnView && !awaited {
		receipt.Respite = s.respite()
	}
	receipt.Covered = slices.ContainsFunc(s.sound, func(name string) bool { return name != r.Name })
	if r.Is(site.RoleBalancer) {
		receipt.WaitedFor = s.waitedFor
	}
	return receipt
}

// Crowded reports whether the site has so many agents that idle backends are to call less often.
func (f *Fleet) Crowded() bool { return len(f.Agents) > crowd }

// respite is the time that a backend with no news may add between two reports, which are most of an idle conductor's
// work. The whole pause stays within report.TrustTime.
func (f *Fleet) respite() time.Duration {
	if f.Crowded() {
		return time.Second
	}
	return 0
}

// awaitsList reports whether the service's table may change by what a host lists.
func awaitsList(svc *snapshot.Service, host string) bool {
	if !snapshot.Listable(&svc.Frontend) {
		return false
	}
	if svc.Other != nil || svc.Previous != nil || (svc.ListsSince > 0 && svc.Learning()) {
		return true
	}
	slots := cmp.Or(svc.Lists, svc.Slots)
	for i := range svc.Backends {
		b := &svc.Backends[i]
		if (draining(b) || svc.Strays[b.Address] != nil || (slots != nil && slots.Held(i, len(svc.Backends)) > 0)) && b.Name == host {
			return true
		}
	}
	return false
}
