package controlplane

import (
	"context"
	"fmt"
	"maps"
	"net/http"
	"slices"
	"time"

	"fairlead/controlplane/internal/page"
	"fairlead/internal/api"
	"fairlead/internal/buildinfo"
	"fairlead/internal/decide"
	"fairlead/internal/site"
	"fairlead/internal/snapshot"
)

func (c *conductor) status(context.Context, *api.None) (api.Status, error) {
	now := time.Now()
	return c.describe(c.current(now), now), nil
}

func (c *conductor) describe(v *outcome, now time.Time) api.Status {
	status := c.describer.Describe(v.Snapshot)
	status.Settled, status.Revision, status.Drains = v.settledAtDecision, v.Intent.Revision, v.Drains(now)
	status.Version = buildinfo.Version()
	status.History = append(status.History, v.snapshots...)
	for i := range status.Services {
		v.complete(&status.Services[i], &v.Snapshot.Services[i])
	}
	status.JoinHalves()
	for _, a := range v.Agents {
		status.Agents = append(status.Agents, api.AgentStatus{Report: v.Brief(&a), Seen: a.Seen, Silent: a.Silent})
	}
	c.warnings.Range(func(matter, cause any) bool {
		status.Warnings = append(status.Warnings, fmt.Sprint(matter, ": ", cause))
		return true
	})
	status.Warnings = slices.AppendSeq(status.Warnings, maps.Values(v.LeftOut))
	slices.Sort(status.Warnings)
	status.Warnings = append(status.Warnings, v.Warnings...)
	return status
}

// complete adds to a service's status what the snapshot does not hold.
func (v *outcome) complete(status *api.ServiceStatus, svc *snapshot.Service) {
	status.Part, status.Progress, status.TwoSlots = v.Written.PartOf(svc.Name), v.Progress(svc.Name), v.TwoSlots(svc)
	for i := range status.Backends {
		b := &status.Backends[i]
		verdict := v.Verdict(svc.Name, &svc.Backends[i])
		b.Health = verdict.State
		b.Connections, _ = v.Connections(svc.Name, &svc.Backends[i])
		if b.Health != site.Up {
			b.Cause = verdict.Cause
		}
		_, b.Agent = v.Redirectors[b.Name]
		if len(v.rounds) == 0 {
			continue
		}
		if load, ok := v.rounds[len(v.rounds)-1].Loads[b.Name]; ok {
			b.Load = &load
		}
	}
}

func (c *conductor) progress(context.Context, *api.None) (api.Progress, error) {
	now := time.Now()
	v := c.current(now)
	services := map[string]decide.Progress{}
	for i := range v.Snapshot.Services {
		if name := v.Snapshot.Services[i].Name; v.Progress(name) != (decide.Progress{}) {
			services[name] = v.Progress(name)
		}
	}
	return api.Progress{
		Sequence: v.Snapshot.Sequence, Settled: v.settledAtDecision, Behind: v.Behind, Abandoned: v.Abandoned, Services: services, Drains: v.Drains(now),
	}, nil
}

func (c *conductor) filter(context.Context, *api.None) (api.Filter, error) {
	v := c.current(time.Now())
	s, balancers := v.Snapshot, v.Balancers()
	result, listed := api.Filter{Rules: []api.RuleStatus{}, Balancers: len(balancers)}, map[string]bool{}
	for i, rule := range s.Filter {
		status := api.RuleStatus{Rule: rule, InFile: i >= len(s.Overrides.Rules)}
		for _, a := range balancers {
			// Of two rules with one name, balancers apply the first.
			if counters, applies := a.Rules[rule.Name]; applies && !listed[rule.Name] {
				status.Balancers++
				status.Dropped += counters.Dropped
				status.DroppedBytes += counters.DroppedBytes
				status.Passed += counters.Passed
			}
		}
		result.Rules, listed[rule.Name] = append(result.Rules, status), true
	}
	return result, nil
}

func (c *conductor) page(w http.ResponseWriter, r *http.Request) {
	now := time.Now()
	v := c.current(now)
	page.Serve(w, &page.Site{
		Status: c.describe(v, now), Snapshot: v.Snapshot, Revisions: v.revisions.Revisions(), Traffic: c.traffic.Rates(now), Rounds: v.rounds, Now: now,
	}, r.URL.Query())
}
