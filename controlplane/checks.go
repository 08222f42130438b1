package controlplane

import (
	"maps"
	"slices"

	"fairlead/internal/site"
	"fairlead/internal/snapshot"
)

// checked is a configuration together with the snapshot whose leaving backends were added to it.
type checked struct {
	config   *site.Spec
	snapshot *snapshot.Snapshot
	leaving  []site.Membership
}

// check has the monitor check the configured backends, and those that have left the file but still hold connections.
func (c *conductor) check(cfg *site.Spec, s *snapshot.Snapshot) {
	if cfg == c.checked.config && s == c.checked.snapshot {
		return
	}
	all, leaving := withLeaving(cfg, s)
	if cfg != c.checked.config || !slices.Equal(leaving, c.checked.leaving) {
		c.monitor.Set(all)
	}
	c.checked = checked{cfg, s, leaving}
}

func withLeaving(cfg *site.Spec, s *snapshot.Snapshot) (*site.Spec, []site.Membership) {
	if s == nil {
		return cfg, nil
	}
	all := *cfg
	all.Services = slices.Clone(cfg.Services)
	var leaving []site.Membership
	for i := range all.Services {
		svc := &all.Services[i]
		running := s.Service(svc.Name)
		if running == nil {
			continue
		}
		names := make(map[string]bool, len(svc.Backends))
		for _, b := range svc.Backends {
			names[b.Name] = true
		}
		for _, b := range running.Backends {
			if !names[b.Name] && !b.Drain.Done {
				svc.Backends = append(slices.Clip(svc.Backends), site.Backend{Name: b.Name, Address: b.Address})
				leaving = append(leaving, site.Membership{Service: svc.Name, Backend: b.Name})
			}
		}
	}
	return &all, leaving
}

// worstOf merges two sets of verdicts: a backend is up only if neither says otherwise.
func worstOf(a, b map[site.Membership]site.Verdict) map[site.Membership]site.Verdict {
	rank := []site.HealthState{"", site.Up, site.Failing, site.Dead}
	worst := make(map[site.Membership]site.Verdict, len(a))
	maps.Copy(worst, a)
	for m, verdict := range b {
		if slices.Index(rank, verdict.State) > slices.Index(rank, worst[m].State) {
			worst[m] = verdict
		}
	}
	return worst
}
