package decide

import (
	"slices"
	"time"

	"fairlead/internal/site"
)

// liveOverrides drops the rules that have expired, and the stages that the file agrees with or has no service for.
func liveOverrides(o site.Overrides, cfg *site.Spec, now time.Time) site.Overrides {
	o.Rules = unexpired(o.Rules, now)
	o.Stages = slices.DeleteFunc(slices.Clone(o.Stages), func(stage site.StageOverride) bool {
		i := slices.IndexFunc(cfg.Services, func(svc site.Service) bool { return svc.Name == stage.Service })
		if i < 0 {
			return true
		}
		filed := frontend(&cfg.Services[i], nil)
		return filed.Stage == stage.Stage && (stage.Stage != site.Canary || slices.Equal(filed.Canary, stage.Canary))
	})
	return o
}

func unexpired(rules []site.Rule, now time.Time) []site.Rule {
	return slices.DeleteFunc(slices.Clone(rules), func(r site.Rule) bool { return r.Expired(now) })
}

// frontend returns a service's frontend at the stage in force, in the form that it has after being stored.
func frontend(cfg *site.Service, stages []site.StageOverride) site.Frontend {
	f := cfg.Frontend
	for _, stage := range stages {
		if stage.Service == f.Name {
			f.Stage, f.Canary = stage.Stage, stage.Canary
		}
	}
	if f.Stage == "" {
		f.Stage = site.Live
	}
	if len(f.Canary) == 0 {
		f.Canary = nil
	}
	if len(f.Clients) == 0 {
		f.Clients = nil
	}
	return f
}
