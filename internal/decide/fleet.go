package decide

import (
	"fmt"
	"net/netip"
	"slices"
	"time"

	"fairlead/internal/report"
	"fairlead/internal/site"
)

// Fleet is what the agents' reports add up to.
type Fleet struct {
	// Agents are in order of name.
	Agents []Agent
	index  map[string]int
	// Settled is the newest snapshot that every agent worth waiting for has applied.
	Settled uint64
	// Behind names the agents that changes wait for, and Abandoned those that are behind too and have had their time.
	Behind, Abandoned []string
	// Redirectors are the backends that run the agent, by name. Any other is a stock backend.
	Redirectors map[string]Redirector
	// Entries counts the connection entries that IPVS holds for each backend, over all balancers.
	Entries map[site.Membership]uint64
	// waitedFor are the flows of those that drains wait for.
	waitedFor []site.Flow
	// OnXDP has the services that some balancer runs on XDP although they name IPVS.
	OnXDP map[string]bool
	// OlderBalancers names those that cannot follow lists of holders.
	OlderBalancers []string
	// Incomplete says that the roster was lost a moment ago, so that some agents may be missing from it.
	Incomplete bool
	// Isolated says that the conductor suspects itself.
	Isolated bool
	// missed has the backends that some balancer gets no answer from, and probedAt the newest snapshot that one probes by.
	missed   map[netip.Addr]reach
	probedAt uint64
	// silentTo counts the balancers to which a backend is silent, out of so many that are not silent themselves.
	silentTo  map[netip.Addr]int
	balancers int
	// failsOver says that some agent probes or judges itself, and ownVerdicts has what backends say of themselves.
	failsOver   bool
	ownVerdicts map[site.Membership]site.Verdict
	// sound names up to two balancers that routers can rely on.
	sound []string
	// wavering marks the hosts of services in which connections may be about to go, or have gone, where no table leads.
	wavering map[string]bool
	// straying says that a connection may just have opened where no table leads.
	straying bool
	// Warnings are about agents that need an operator.
	Warnings []string
}

// Redirector is what is known of a backend's agent.
type Redirector struct {
	// Silent says that it has not reported for longer than planned changes wait.
	Silent bool
	// Quiet says that it has missed a few reports.
	Quiet bool
	// Stale says that it is behind, at snapshot Applied, and that changes no longer wait for it.
	Stale   bool
	Applied uint64
	// Older says that it cannot follow lists of holders.
	Older bool
	// TakesFragments says that it has that feature.
	TakesFragments bool
	// Usage is its last list of connections, however old, or nil.
	Usage *site.Usage
}

// Observe replaces the Fleet with what a roll call shows.
func (s *State) Observe(roll Roll) {
	s.Fleet = Fleet{
		Agents: roll.agents, index: roll.index, Redirectors: make(map[string]Redirector, len(roll.agents)),
		Entries: map[site.Membership]uint64{}, OnXDP: map[string]bool{},
	}
	if s.Snapshot == nil {
		return
	}
	s.Settled, s.Incomplete = s.Snapshot.Sequence, roll.now.Sub(s.adopted) <= s.AgentTimeout && !s.Inside
	for i := range s.Agents {
		s.observeAgent(&s.Agents[i], roll.now)
	}
	s.observeEntries()
	s.observeUnlisted()
	s.observePolicies()
	s.presumeAgents()
	s.observeProbes()
	s.observeDoubts(roll.now)
	for i := range s.Agents {
		s.observeProgress(&s.Agents[i], roll.now)
	}
	s.straying, s.sound = s.mayStray(roll.now), s.soundBalancers()
	if s.Isolated {
		s.Warnings = append(s.Warnings, "the conductor hears few of its agents, and so suspects itself: changes wait, and it takes out no backend that the balancers may still reach")
	}
	for _, stranger := range roll.strangers {
		s.Warnings = append(s.Warnings, stranger.Error())
	}
	slices.Sort(s.Warnings)
	slices.Sort(s.Behind)
}

func (s *State) observeAgent(a *Agent, now time.Time) {
	a.Silent = now.Sub(a.Seen) > s.AgentTimeout
	a.quiet = a.Silent || now.Sub(a.Seen) > quietTime+s.respite()
	older := !a.Has(report.FollowsHolders)
	s.failsOver = s.failsOver || a.Has(report.FailsOver)
	if !a.Silent {
		s.observeServices(a)
		if older && a.Is(site.RoleBalancer) {
			s.OlderBalancers = append(s.OlderBalancers, a.Name)
		}
	}
	// Hosts that each have a conductor inside agree only if none holds a change back for its own connections.
	if a.Is(site.RoleBackend) && (!s.Inside || len(s.Agents) > 1) {
		s.Redirectors[a.Name] = Redirector{
			Silent: a.Silent, Quiet: a.quiet, Applied: a.applied, Older: older, TakesFragments: a.Has(report.TakesFragments), Usage: a.Usage,
		}
	}
}

func (s *State) observeProgress(a *Agent, now time.Time) {
	warn := func(format string, args ...any) { s.Warnings = append(s.Warnings, fmt.Sprintf(format, args...)) }
	if now.Sub(a.twinned) <= s.AgentTimeout {
		warn("two agents are named %s, so changes do not wait for both and may break connections; give each its own name", a.Name)
	}
	if a.Silent && !s.Isolated {
		warn("agent %s has been silent for %v, and changes no longer wait for it", a.Name, now.Sub(a.Seen).Round(time.Second))
	}
	if source, excluded := a.outside(s.Snapshot.Tunnel.Sources); excluded {
		warn("tunnel.sources leaves out balancer %s (%v), so backends drop its packets", a.Name, source)
	}
	switch {
	case a.applied >= s.Snapshot.Sequence:
	case now.Sub(a.advanced) <= s.AgentTimeout || s.Isolated:
		s.Settled = min(s.Settled, a.applied)
		s.Behind = append(s.Behind, a.Name)
	default:
		s.Abandoned = append(s.Abandoned, a.Name)
		if r, found := s.Redirectors[a.Name]; found {
			r.Stale = true
			s.Redirectors[a.Name] = r
		}
		if !a.Silent {
			warn("agent %s is stuck at snapshot %d, and changes no longer wait for it", a.Name, a.Applied.Sequence)
		}
	}
}

func (s *State) observeServices(a *Agent) {
	for _, running := range a.Services {
		if running.Engine == site.XDP && running.Note != "" {
			s.OnXDP[running.Name] = true
		}
	}
}

// observeUnlisted warns of the backends that take no packets because the site has their address under another name.
func (s *State) observeUnlisted() {
	unlisted := map[netip.Addr]string{}
	for i := range s.Agents {
		if a := &s.Agents[i]; a.Addresses != nil && !a.Silent && s.Views.Services(a.Name) == nil {
			for _, address := range a.Addresses {
				unlisted[address] = a.Name
			}
		}
	}
	for i := 0; i < len(s.Snapshot.Services) && len(unlisted) > 0; i++ {
		svc := &s.Snapshot.Services[i]
		for _, b := range svc.Backends {
			if name, found := unlisted[b.Address]; found {
				s.Warnings = append(s.Warnings, fmt.Sprintf("agent %s takes no packets, since service %s calls its host %q; give the agent and the backend the same name", name, svc.Name, b.Name))
				delete(unlisted, b.Address)
			}
		}
	}
}

// presumeAgents makes up for a roster that was lost with the state. For a while it waits for an agent on every backend,
// and after that still counts on those that the snapshot knows to have one.
func (s *State) presumeAgents() {
	for i := range s.Snapshot.Services {
		for _, b := range s.Snapshot.Services[i].Backends {
			switch _, known := s.Redirectors[b.Name]; {
			case known || s.Inside || b.Name == s.Forgotten || s.Agent(b.Name) != nil:
			case s.Incomplete:
				s.Redirectors[b.Name], s.Settled = Redirector{Quiet: true}, 0
				s.Behind = append(s.Behind, b.Name)
			case b.Agent != "":
				s.Redirectors[b.Name] = Redirector{Silent: true, Quiet: true, Stale: true}
			}
		}
	}
}

// Brief returns an agent's report as operators see it. A backend whose view is current counts as having the snapshot.
func (s *State) Brief(a *Agent) report.Report {
	brief := a.Brief()
	if a.OwnView && a.applied >= s.Snapshot.Sequence {
		brief.Applied = s.Snapshot.ID
	}
	return brief
}

// Agent returns the agent of that name, or nil.
func (f *Fleet) Agent(name string) *Agent {
	i, found := f.index[name]
	if !found {
		return nil
	}
	return &f.Agents[i]
}

// Balancers returns the agents of that role.
func (f *Fleet) Balancers() []Agent {
	var balancers []Agent
	for i := range f.Agents {
		if f.Agents[i].Is(site.RoleBalancer) {
			balancers = append(balancers, f.Agents[i])
		}
	}
	return balancers
}

// KnowsSame reports whether Known returns the same for two fleets.
func (f *Fleet) KnowsSame(o *Fleet) bool {
	if len(f.Agents) != len(o.Agents) {
		return false
	}
	for i := range f.Agents {
		a, b := &f.Agents[i], &o.Agents[i]
		if a.Name != b.Name || !slices.Equal(a.Roles, b.Roles) || !slices.Equal(a.Features, b.Features) || a.Silent != b.Silent || (a.Silent && !a.Seen.Equal(b.Seen)) {
			return false
		}
	}
	return true
}

// Known returns what the next conductor needs to know of the agents.
func (f *Fleet) Known() (known []KnownAgent) {
	for _, a := range f.Agents {
		k := KnownAgent{Name: a.Name, Roles: a.Roles, Features: a.Features}
		if a.Silent {
			k.Lost = a.Seen
		}
		known = append(known, k)
	}
	return known
}
