package decide

import (
	"maps"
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
	// mostProbes bounds what each balancer is asked to probe.
	mostProbes = 256
	// staleTime is how long a balancer that changes go on without is taken to forward by its old tables, and not to be dead.
	staleTime = 10 * time.Minute
)

// reach is what the balancers have found out about a backend that the conductor has lost. It rises with their certainty
// that the backend is gone.
type reach uint8

const (
	// untested is also that of every backend that is not in doubt.
	untested reach = iota
	reached
	// unreached says that no balancer gets an answer, perhaps because none gets one from any backend.
	unreached
	// unreachable says the same where some balancer does get answers from others.
	unreachable
)

// observeDoubts finds the backends that the conductor neither hears nor sees pass a check, and what the balancers say of
// them. If they outnumber the agents that it hears, and the balancers do not agree, the fault is more likely its own.
func (s *State) observeDoubts() {
	doubted, control := map[netip.Addr]bool{}, netip.Addr{}
	s.wavering = map[string]bool{}
	for i := range s.Snapshot.Services {
		svc := &s.Snapshot.Services[i]
		suspect := false
		for _, b := range svc.Backends {
			verdict, redirector := s.Health[site.Membership{Service: svc.Name, Backend: b.Address}], s.Redirectors[b.Name]
			failing := verdict.Suspect || verdict.State == site.Failing || verdict.State == site.Dead
			suspect = suspect || (failing && !b.Gone())
			switch {
			case b.Drain.Done:
			case redirector.Quiet && (verdict.State != site.Up || verdict.Suspect):
				doubted[b.Address] = true
			case b.Agent == snapshot.AgentHeard && !redirector.Quiet && !control.IsValid():
				control = b.Address
			}
		}
		for _, b := range svc.Backends {
			s.wavering[b.Name] = s.wavering[b.Name] || suspect
		}
	}
	if len(doubted) == 0 {
		return
	}
	s.probes = slices.SortedFunc(maps.Keys(doubted), netip.Addr.Compare)
	s.probes, s.Reach = s.probes[:min(len(s.probes), mostProbes)], map[netip.Addr]reach{}
	heard := slices.DeleteFunc(slices.Clone(s.Agents), func(a Agent) bool { return a.quiet })
	balancers := slices.DeleteFunc(slices.Clone(heard), func(a Agent) bool { return !a.Is(site.RoleBalancer) })
	unconfirmed := 0
	for _, address := range s.probes {
		s.Reach[address] = reachOf(address, control, balancers)
		if s.Reach[address] < unreached {
			unconfirmed++
		}
	}
	// Those that were probed stand for all.
	s.Isolated = unconfirmed*len(doubted) > max(1, len(heard))*len(s.probes)
	if control.IsValid() {
		s.probes = append(s.probes, control)
	}
}

func reachOf(backend, control netip.Addr, balancers []Agent) reach {
	found := untested
	for _, a := range balancers {
		switch answered, tried := a.Reached[backend]; {
		case answered:
			return reached
		case !tried && a.Has(report.FollowsHolders):
			return untested
		case tried && a.Reached[control]:
			found = unreachable
		default:
			found = max(found, unreached)
		}
	}
	return found
}

// mayStray reports whether a balancer with old tables may lately have sent a new connection to a backend that kept it.
// A backend does so while it is unsure of its own tables: after each new snapshot, and when it is out of touch.
func (s *State) mayStray(now time.Time) bool {
	stale, unsure := false, now.Sub(s.Snapshot.Created) < learnTime
	for _, a := range s.Agents {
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
	receipt := report.Receipt{Settled: s.Settled, Fresh: steady && r.Applied == s.Snapshot.ID}
	if r.Is(site.RoleBalancer) {
		receipt.Probe, receipt.WaitedFor = s.probes, s.waitedFor
	}
	return receipt
}
