package decide

import (
	"slices"

	"fairlead/internal/site"
	"fairlead/internal/snapshot"
)

// StageResult is the state of a service, and of those that share an address with it, after a StageRequest.
type StageResult struct {
	Services []string   `json:"services"`
	Stage    site.Stage `json:"stage"`
	Canary   []string   `json:"canary,omitempty"`
	Changed  bool       `json:"changed"`
}

// Stage sets the stage of a service, and of those that share an address with it.
func (s *State) Stage(r *site.StageOverride) (StageResult, error) {
	svc := s.Snapshot.Service(r.Service)
	if svc == nil {
		return StageResult{}, NoService(r.Service)
	}
	canary, err := s.canaries(r, svc)
	if err != nil {
		return StageResult{}, err
	}
	result := StageResult{Stage: r.Stage, Canary: canary}
	stages := slices.Clone(s.Overrides.Stages)
	for _, sharer := range s.Snapshot.Sharing(svc) {
		result.Services = append(result.Services, sharer.Name)
		result.Changed = result.Changed || sharer.Stage != r.Stage || (r.Stage == site.Canary && !slices.Equal(sharer.Canary, canary))
		override := site.StageOverride{Service: sharer.Name, Stage: r.Stage, Canary: canary}
		if i := slices.IndexFunc(stages, func(old site.StageOverride) bool { return old.Service == sharer.Name }); i >= 0 {
			stages[i] = override
		} else {
			stages = append(stages, override)
		}
	}
	s.Overrides.Stages = stages
	return result, nil
}

// canaries returns the balancers that announce the service at the requested stage, if that is canary.
func (s *State) canaries(r *site.StageOverride, svc *snapshot.Service) ([]string, error) {
	switch {
	case !slices.Contains(site.Stages, r.Stage):
		return nil, refuse(Invalid, "stage %.80q is not standby, canary or live", r.Stage)
	case r.Stage != site.Canary && len(r.Canary) > 0:
		return nil, refuse(Invalid, "only the stage canary names balancers")
	case r.Stage != site.Canary:
		return nil, nil
	}
	for _, name := range r.Canary {
		if a := s.Agent(name); a == nil || !a.Is(site.RoleBalancer) {
			return nil, refuse(Unknown, "no balancer is named %.80q; 'fairlead status' lists them", name)
		}
	}
	for _, names := range [][]string{r.Canary, svc.Canary, byName(s.Spec)[svc.Name].Canary} {
		if len(names) > 0 {
			return names, nil
		}
	}
	return nil, refuse(Invalid, "service %q names no canary; add --canary with the balancers that should announce it", svc.Name)
}
