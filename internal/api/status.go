package api

import "fairlead/internal/snapshot"

// Describe returns the part of a status that follows from the snapshot, which may be nil.
func Describe(s *snapshot.Snapshot) Status {
	status := Status{Services: []ServiceStatus{}, Agents: []AgentStatus{}, Warnings: []string{}}
	if s == nil {
		return status
	}
	status.Snapshot = SnapshotStatus{ID: s.ID, Created: s.Created, Reason: s.Reason}
	for i := range s.Services {
		status.Services = append(status.Services, describeService(&s.Services[i]))
	}
	return status
}

func describeService(svc *snapshot.Service) ServiceStatus {
	column, _ := svc.Columns()
	buckets := make([]int, len(svc.Backends))
	for _, backend := range column {
		if int(backend) < len(buckets) {
			buckets[backend]++
		}
	}
	status := ServiceStatus{Frontend: svc.Frontend}
	for i, b := range svc.Backends {
		share := float64(buckets[i]) / float64(max(1, len(column)))
		status.Backends = append(status.Backends, BackendStatus{Name: b.Name, Address: b.Address, Weight: b.Weight, Share: share})
	}
	return status
}
