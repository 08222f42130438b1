package server

import (
	"fairlead/internal/api"
	"fairlead/internal/site"
	"fairlead/internal/snapshot"
	"fairlead/internal/table"
)

// Describe returns the part of a status that follows from the snapshot, which may be nil.
func Describe(s *snapshot.Snapshot) api.Status {
	status := api.Status{
		History: []snapshot.Summary{}, Services: []api.ServiceStatus{}, Agents: []api.AgentStatus{},
		Drains: []api.DrainStatus{}, Stages: []site.StageOverride{}, Warnings: []string{},
	}
	if s == nil {
		return status
	}
	status.Site, status.Snapshot = s.SiteName(), s.Summary()
	status.Stages = append(status.Stages, s.Overrides.Stages...)
	for _, d := range s.Overrides.Drains {
		status.Drains = append(status.Drains, api.DrainStatus{Drain: d, Waiting: "only the conductor knows its progress"})
	}
	for i := range s.Services {
		status.Services = append(status.Services, describeService(&s.Services[i]))
	}
	return status
}

func describeService(svc *snapshot.Service) api.ServiceStatus {
	current, previous := svc.Columns()
	shares, previousShares := shares(current, len(svc.Backends)), shares(previous, len(svc.Backends))
	status := api.ServiceStatus{Frontend: svc.Frontend, Dark: svc.Dark, Overwhelmed: svc.Overwhelmed, Backends: []api.BackendStatus{}}
	if svc.Table == site.Maglev {
		status.Phase = svc.Change.Phase
	}
	for i, b := range svc.Backends {
		status.Backends = append(status.Backends, api.BackendStatus{
			Name: b.Name, Address: b.Address, Weight: b.Weight, State: stateOf(&b),
			Share: shares[i], Previous: previousShares[i], Drain: b.Drain,
		})
	}
	return status
}

func shares(column []uint16, backends int) []float64 {
	shares := make([]float64, backends)
	for _, backend := range column {
		if backend != table.None {
			shares[backend]++
		}
	}
	for i := range shares {
		shares[i] /= float64(max(1, len(column)))
	}
	return shares
}

func stateOf(b *snapshot.Backend) api.BackendState {
	switch {
	case b.Drain.Done:
		return api.Drained
	case b.Weight == 0:
		return api.Draining
	case b.Down:
		return api.Down
	}
	return api.Active
}
