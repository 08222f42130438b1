package server

import (
	"slices"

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
	columns, n := svc.AllSlots().Columns(), len(svc.Backends)
	current, previous, holder := shares(n, columns[0]), shares(n, columns[1]), shares(n, columns[1:]...)
	status := api.ServiceStatus{
		Frontend: svc.Frontend, Dark: svc.Dark, Overwhelmed: svc.Overwhelmed, Backends: []api.BackendStatus{},
		OldTable: svc.Other != nil && !svc.Other.Coming, Learning: svc.ListsSince > 0 && svc.Learning(),
	}
	if slices.ContainsFunc(previous, func(share float64) bool { return share > 0 }) {
		status.LongestList = len(columns) - 1
	}
	if svc.Table == site.Maglev {
		status.Phase = svc.Change.Phase
	}
	for i, b := range svc.Backends {
		status.Backends = append(status.Backends, api.BackendStatus{
			Name: b.Name, Address: b.Address, Weight: b.Weight, State: stateOf(&b),
			Share: current[i], Holder: holder[i], Previous: previous[i], Drain: b.Drain,
		})
		status.Strays += len(svc.Strays[b.Address])
	}
	return status
}

// shares returns the fraction of buckets in which each backend stands in one of the columns.
func shares(backends int, columns ...[]uint16) []float64 {
	shares := make([]float64, backends)
	for _, column := range columns {
		for _, backend := range column {
			if backend != table.None {
				shares[backend]++
			}
		}
	}
	for i := range shares {
		shares[i] /= float64(len(columns[0]))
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
