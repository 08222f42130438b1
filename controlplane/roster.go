package controlplane

import (
	"maps"
	"slices"
	"time"

	"fairlead/controlplane/internal/store"
	"fairlead/internal/api"
	"fairlead/internal/decide"
	"fairlead/internal/site"
	"fairlead/internal/snapshot"
)

// forgetTime is how long a silent agent stays in the roster once no service lists it.
const forgetTime = 24 * time.Hour

// roster is what the conductor knows of the agents. It does no I/O and reads no clock.
type roster struct {
	timeout time.Duration
	// inside says that the conductor runs inside an agent.
	inside  bool
	members map[string]*member
}

type member struct {
	report api.Report
	// applied is the agent's snapshot, or 0 if that is not one of this site's.
	applied uint64
	// seen is the time of its last report, and advanced that of the last one which showed it up to date or catching up.
	seen, advanced time.Time
	// earlierRun is the one before the report's, and twinned is when such a run last reported again.
	earlierRun string
	twinned    time.Time
	// presumed marks a backend that may or may not have an agent.
	presumed bool
}

func (m *member) is(role site.Role) bool { return slices.Contains(m.report.Roles, role) }

func (r *roster) silent(m *member, now time.Time) bool { return now.Sub(m.seen) > r.timeout }

// stuck reports whether planned changes have given up waiting for an agent that is behind.
func (r *roster) stuck(m *member, now time.Time) bool { return now.Sub(m.advanced) > r.timeout }

// restore waits for the agents that an earlier conductor knew as if they had just been heard.
func (r *roster) restore(agents []store.Agent, now time.Time) {
	for _, a := range agents {
		seen := now
		if !a.Lost.IsZero() {
			seen = a.Lost
		}
		r.members[a.Name] = &member{report: api.Report{Name: a.Name, Roles: a.Roles}, seen: seen, advanced: seen}
	}
}

// presume waits for an agent on every backend of a snapshot, whose roster has been lost.
func (r *roster) presume(s *snapshot.Snapshot, now time.Time) {
	for i := range s.Services {
		for _, b := range s.Services[i].Backends {
			if r.members[b.Name] == nil && !r.inside {
				r.members[b.Name] = &member{report: api.Report{Name: b.Name, Roles: []site.Role{site.RoleBackend}}, seen: now, advanced: now, presumed: true}
			}
		}
	}
}

// record takes a report, and says whether it is likely to let a change go on.
func (r *roster) record(report *api.Report, applied, published uint64, now time.Time) (news bool) {
	old := r.members[report.Name]
	m := &member{report: *report, applied: applied, seen: now, advanced: now}
	r.members[report.Name] = m
	if m.report.Usage != nil && m.report.Usage.Settled > published {
		// It counts in the numbers of a conductor that has lost its state.
		m.report.Usage = nil
	}
	if old == nil {
		return true
	}
	if m.earlierRun, m.twinned = old.earlierRun, old.twinned; report.Run != old.report.Run {
		if m.earlierRun = old.report.Run; report.Run == old.earlierRun && report.Run != "" {
			m.twinned = now
		}
	}
	if m.report.Usage == nil {
		m.report.Usage = old.report.Usage
	}
	if applied < published && applied == old.applied && !r.silent(old, now) {
		m.advanced = old.advanced
	}
	usageSettled := func(m *member) uint64 {
		if m.report.Usage == nil {
			return 0
		}
		return m.report.Usage.Settled
	}
	return applied != old.applied || usageSettled(m) != usageSettled(old)
}

func (r *roster) forget(s *snapshot.Snapshot, now time.Time) {
	maps.DeleteFunc(r.members, func(name string, m *member) bool {
		return (m.presumed && r.silent(m, now)) || (now.Sub(m.seen) > max(forgetTime, r.timeout) && !listsBackend(s, name))
	})
}

func listsBackend(s *snapshot.Snapshot, name string) bool {
	return slices.ContainsFunc(s.Services, func(svc snapshot.Service) bool {
		return slices.ContainsFunc(svc.Backends, func(b snapshot.Backend) bool { return b.Name == name })
	})
}

// settled returns the newest snapshot that every agent worth waiting for has, and those that lack the published one.
func (r *roster) settled(published uint64, now time.Time) (settled uint64, behind []string) {
	settled = published
	for name, m := range r.members {
		if m.applied < published && !r.stuck(m, now) {
			settled, behind = min(settled, m.applied), append(behind, name)
		}
	}
	slices.Sort(behind)
	return settled, behind
}

func (r *roster) redirectors(now time.Time) map[string]decide.Redirector {
	// Hosts that each have a conductor inside agree only if none holds a change back for its own connections.
	if r.inside && len(r.members) <= 1 {
		return nil
	}
	all := map[string]decide.Redirector{}
	for name, m := range r.members {
		if m.is(site.RoleBackend) {
			all[name] = decide.Redirector{Silent: r.silent(m, now), Usage: m.report.Usage}
		}
	}
	return all
}

func (r *roster) entries(now time.Time) map[site.Membership]uint64 {
	entries := map[site.Membership]uint64{}
	for _, m := range r.members {
		if r.silent(m, now) {
			continue
		}
		for _, svc := range m.report.Services {
			for backend, n := range svc.Entries {
				entries[site.Membership{Service: svc.Name, Backend: backend}] += n
			}
		}
	}
	return entries
}

// fallbacks returns the services that some balancer runs on XDP in place of IPVS.
func (r *roster) fallbacks(now time.Time) map[string]bool {
	services := map[string]bool{}
	for _, m := range r.members {
		for _, svc := range m.report.Services {
			if svc.Engine == site.XDP && svc.Note != "" && !r.silent(m, now) {
				services[svc.Name] = true
			}
		}
	}
	return services
}

// twins returns the names under which two agents have lately reported by turns.
func (r *roster) twins(now time.Time) []string {
	return slices.DeleteFunc(slices.Sorted(maps.Keys(r.members)), func(name string) bool { return now.Sub(r.members[name].twinned) > r.timeout })
}

// loads returns the CPU use of the backends that have reported it since the given time.
func (r *roster) loads(since time.Time) map[string]float64 {
	loads := map[string]float64{}
	for name, m := range r.members {
		if m.report.Load != nil && m.seen.After(since) {
			loads[name] = *m.report.Load
		}
	}
	return loads
}

// statuses returns the agents in order of name.
func (r *roster) statuses(now time.Time) []api.AgentStatus {
	agents := []api.AgentStatus{}
	for _, name := range slices.Sorted(maps.Keys(r.members)) {
		if m := r.members[name]; !m.presumed {
			status := api.AgentStatus{Report: m.report, Seen: m.seen, Silent: r.silent(m, now)}
			status.Usage = nil
			agents = append(agents, status)
		}
	}
	return agents
}

func (r *roster) stored(now time.Time) (agents []store.Agent) {
	for _, status := range r.statuses(now) {
		a := store.Agent{Name: status.Name, Roles: status.Roles}
		if status.Silent {
			a.Lost = status.Seen
		}
		agents = append(agents, a)
	}
	return agents
}

func sameAgent(a, b store.Agent) bool {
	return a.Name == b.Name && slices.Equal(a.Roles, b.Roles) && a.Lost.Equal(b.Lost)
}
