package controlplane

import (
	"context"
	"net/http"
	"slices"

	"fairlead/internal/api"
	"fairlead/internal/site"
	"fairlead/internal/snapshot"
)

func (c *conductor) stage(ctx context.Context, r *api.StageRequest) (result api.StageResult, err error) {
	err = c.update(ctx, func(d *draft) error {
		svc := d.Snapshot.Service(r.Service)
		if svc == nil {
			return noService(r.Service)
		}
		canary, err := canaries(r, svc, c.current().inputs.Config, c.agents())
		if err != nil {
			return err
		}
		result = api.StageResult{Stage: r.Stage, Canary: canary}
		stages := slices.Clone(d.overrides.Stages)
		for _, sharer := range d.Snapshot.Sharing(svc) {
			result.Services = append(result.Services, sharer.Name)
			result.Changed = result.Changed || sharer.Stage != r.Stage || (r.Stage == site.Canary && !slices.Equal(sharer.Canary, canary))
			override := site.StageOverride{Service: sharer.Name, Stage: r.Stage, Canary: canary}
			if i := slices.IndexFunc(stages, func(old site.StageOverride) bool { return old.Service == sharer.Name }); i >= 0 {
				stages[i] = override
			} else {
				stages = append(stages, override)
			}
		}
		d.overrides.Stages = stages
		return nil
	})
	return result, err
}

// canaries returns the balancers that announce the service at the requested stage, if that is canary.
func canaries(r *api.StageRequest, svc *snapshot.Service, cfg *site.Spec, agents []api.AgentStatus) ([]string, error) {
	switch {
	case r.Stage != site.Standby && r.Stage != site.Canary && r.Stage != site.Live:
		return nil, api.Errorf(http.StatusBadRequest, "stage %.80q is not standby, canary or live", r.Stage)
	case r.Stage != site.Canary && len(r.Canary) > 0:
		return nil, api.Errorf(http.StatusBadRequest, "only the stage canary names balancers")
	case r.Stage != site.Canary:
		return nil, nil
	}
	for _, name := range r.Canary {
		if !slices.ContainsFunc(agents, func(a api.AgentStatus) bool { return a.Name == name && isBalancer(a) }) {
			return nil, api.Errorf(http.StatusNotFound, "no balancer is named %.80q; 'fairlead status' lists them", name)
		}
	}
	choices := [][]string{r.Canary, svc.Canary}
	if i := slices.IndexFunc(cfg.Services, func(filed site.Service) bool { return filed.Name == svc.Name }); i >= 0 {
		choices = append(choices, cfg.Services[i].Canary)
	}
	if i := slices.IndexFunc(choices, func(names []string) bool { return len(names) > 0 }); i >= 0 {
		return choices[i], nil
	}
	return nil, api.Errorf(http.StatusBadRequest, "service %q names no canary; add --canary with the balancers that should announce it", svc.Name)
}
