package agent

import (
	"fmt"
	"slices"
	"time"

	"fairlead/agent/internal/dataplane"
	"fairlead/agent/internal/follow"
	"fairlead/internal/api"
	"fairlead/internal/buildinfo"
)

// report describes the host after a pass.
func (a *agent) report(view follow.View, mayAnnounce bool) *account {
	r := &account{snapshot: a.applied, grace: a.cfg.Grace, mayAnnounce: mayAnnounce, passes: a.passes, Report: api.Report{
		Name: a.cfg.Name, Roles: a.cfg.Roles, Version: buildinfo.Version(), Synced: view.Synced,
		Services: []api.ServiceReport{}, Drift: map[string]uint64{}, Drops: map[string]uint64{}, Diverged: errorText(a.diverged),
	}}
	if a.reloadErr != nil {
		r.Problems = append(r.Problems, fmt.Sprintf("the agent file was refused and the last accepted one stays in force: %v", a.reloadErr))
	}
	if view.Err != nil {
		r.Problems = append(r.Problems, view.Err.Error())
	}
	if a.announcer != nil {
		r.Peers, r.Lingering = a.announcer.peers(), a.lingering()
		if problem := a.labels.problem(a.cfg.BGP); problem != "" {
			r.Problems = append(r.Problems, "bgp: "+problem)
		}
		if a.announcer.err != nil {
			r.Problems = append(r.Problems, "bgp: "+a.announcer.err.Error())
		}
	}
	if a.balancer != nil {
		r.Engines = a.balancer.Engines()
	}
	if view.Snapshot == nil {
		return r
	}
	if a.applied != nil {
		r.Applied = a.applied.ID
	}
	if a.backend != nil {
		r.backend = a.backend.Counters()
		addCounters(r, r.backend)
	}
	if a.balancer == nil {
		return r
	}
	counters := a.balancer.Counters()
	r.balancer = counters
	addCounters(r, counters)
	r.Rules = make(map[string]api.RuleCounters, len(counters.Rules))
	for name, rule := range counters.Rules {
		r.Rules[name] = api.RuleCounters{Dropped: rule.Dropped.Packets, DroppedBytes: rule.Dropped.Bytes, Passed: rule.Passed}
	}
	for _, svc := range view.Snapshot.Services {
		outcome, traffic := a.outcomes[svc.Name], counters.Traffic[svc.Name]
		r.Services = append(r.Services, api.ServiceReport{
			Name: svc.Name, Engine: outcome.Engine, Error: errorText(outcome.Err), Note: outcome.Note,
			Announced: a.announcer != nil && a.announcer.announced[svc.Name],
			Packets:   traffic.Packets, Bytes: traffic.Bytes, Entries: counters.Entries[svc.Name],
		})
	}
	return r
}

func addCounters(r *account, c dataplane.Counters) {
	r.Problems = append(r.Problems, c.Problems...)
	for driver, n := range c.Drift {
		r.Drift[driver] += n
	}
	for reason, n := range c.Drops {
		r.Drops[reason] += n
	}
}

func (a *agent) lingering() bool { return time.Since(a.announcer.withdrew) < a.cfg.Linger }

// reportRoutes tells the conductor of a change in BGP without waiting for the next pass.
func (a *agent) reportRoutes() {
	if a.announcer == nil {
		return
	}
	r := *a.reporter.latest.Load()
	if peers, lingering := a.announcer.peers(), a.lingering(); !slices.Equal(peers, r.Peers) || lingering != r.Lingering {
		r.Peers, r.Lingering = peers, lingering
		a.reporter.set(&r)
	}
}
