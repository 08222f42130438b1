package controlplane

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"time"

	"fairlead/internal/api"
	"fairlead/internal/decide"
	"fairlead/internal/site"
)

func (c *conductor) agents() []api.AgentStatus {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.roster.statuses(time.Now())
}

func (c *conductor) status(context.Context, *api.None) (api.Status, error) { return c.describe(), nil }

func (c *conductor) describe() api.Status {
	now := time.Now()
	c.mu.Lock()
	v, agents, problems := c.view, c.roster.statuses(now), maps.Clone(c.problems)
	var loads map[string]float64
	if len(c.rounds) > 0 {
		loads = c.rounds[len(c.rounds)-1].Loads
	}
	_, behind := c.roster.settled(v.state.Snapshot.Sequence, now)
	twins := c.roster.twins(now)
	c.mu.Unlock()

	status := api.Describe(v.state.Snapshot)
	status.Settled, status.Agents, status.Drains = v.inputs.Settled, agents, v.drains(agents, now)
	status.History = append(status.History, v.state.History...)
	for i := range status.Services {
		v.complete(&status.Services[i], loads)
	}
	for _, what := range slices.Sorted(maps.Keys(problems)) {
		status.Warnings = append(status.Warnings, what+": "+problems[what])
	}
	for _, name := range twins {
		status.Warnings = append(status.Warnings, fmt.Sprintf("two agents are named %s, so changes do not wait for both and may break connections; give each its own name", name))
	}
	for _, a := range agents {
		switch {
		case a.Silent:
			status.Warnings = append(status.Warnings, fmt.Sprintf("agent %s has been silent for %v, and changes no longer wait for it", a.Name, now.Sub(a.Seen).Round(time.Second)))
		case a.Applied.Sequence < status.Snapshot.Sequence && !slices.Contains(behind, a.Name):
			status.Warnings = append(status.Warnings, fmt.Sprintf("agent %s is stuck at snapshot %d, and changes no longer wait for it", a.Name, a.Applied.Sequence))
		}
	}
	return status
}

// complete adds to a service's status what the snapshot does not hold.
func (v *view) complete(svc *api.ServiceStatus, loads map[string]float64) {
	svc.Progress = v.progress[svc.Name]
	for i := range svc.Backends {
		b := &svc.Backends[i]
		m := site.Membership{Service: svc.Name, Backend: b.Name}
		b.Health, b.Connections = v.inputs.Health[m].State, v.inputs.Connections(m)
		if b.Health != site.Up {
			b.Cause = v.inputs.Health[m].Cause
		}
		_, b.Agent = v.inputs.Redirectors[b.Name]
		if load, ok := loads[b.Name]; ok {
			b.Load = &load
		}
	}
}

func (c *conductor) progress(context.Context, *api.None) (api.Progress, error) {
	now := time.Now()
	c.mu.Lock()
	v, agents := c.view, c.roster.statuses(now)
	_, behind := c.roster.settled(v.state.Snapshot.Sequence, now)
	c.mu.Unlock()

	services := maps.Clone(v.progress)
	maps.DeleteFunc(services, func(_ string, p decide.Progress) bool { return p == decide.Progress{} })
	p := api.Progress{Sequence: v.state.Snapshot.Sequence, Settled: v.inputs.Settled, Behind: behind, Services: services, Drains: v.drains(agents, now)}
	for _, a := range agents {
		if a.Applied.Sequence < p.Sequence && !slices.Contains(behind, a.Name) {
			p.Abandoned = append(p.Abandoned, a.Name)
		}
	}
	return p, nil
}
