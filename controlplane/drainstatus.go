package controlplane

import (
	"cmp"
	"fmt"
	"slices"
	"time"

	"fairlead/internal/api"
	"fairlead/internal/site"
	"fairlead/internal/snapshot"
	"fairlead/internal/table"
)

// drainNotes says where a drain is not simply hitless.
func (v *view) drainNotes(d *site.Drain, agents []api.AgentStatus) (notes []string) {
	s := v.state.Snapshot
	for i := range s.Services {
		svc := &s.Services[i]
		if risk, note := v.inputs.Protection(svc); covered(svc, d) != nil && risk+note != "" {
			notes = append(notes, "service "+svc.Name+": "+risk+note)
		}
	}
	i := slices.IndexFunc(agents, func(a api.AgentStatus) bool { return coversBalancer(d, &a) })
	if i < 0 {
		return notes
	}
	if agents[i].Synced && len(agents[i].Peers) == 0 {
		notes = append(notes, d.Host+" has no BGP peer, so the drain withdraws nothing; turn routers away from it yourself")
	}
	if svc := s.Service(d.Service); svc != nil {
		for _, other := range s.Sharing(svc)[1:] {
			if !s.Overrides.Drained(d.Host, site.RoleBalancer, other.Name) {
				notes = append(notes, fmt.Sprintf("routes are per address, so %s announces those that %s shares with %s until that is drained too", d.Host, svc.Name, other.Name))
			}
		}
	}
	return notes
}

func (c *conductor) drainsOf(host string) []api.DrainStatus {
	return slices.DeleteFunc(c.current().drains(c.agents(), time.Now()), func(d api.DrainStatus) bool { return d.Host != host })
}

// drains returns the progress of every drain.
func (v *view) drains(agents []api.AgentStatus, now time.Time) []api.DrainStatus {
	all := []api.DrainStatus{}
	for _, d := range v.state.Snapshot.Overrides.Drains {
		status := v.backendDrain(&d)
		i := slices.IndexFunc(agents, func(a api.AgentStatus) bool { return coversBalancer(&d, &a) && !a.Silent })
		if i >= 0 && status.Done {
			switch a := &agents[i]; {
			case announces(a, &d):
				// Nothing can be evicted here, so all that a deadline can do is to end the wait.
				status.Overdue = !d.Deadline.IsZero() && now.Sub(d.Deadline) > withdrawalTime
				status.Done, status.Waiting = false, "it has yet to withdraw its routes"
			case a.Lingering:
				status.Done, status.Waiting = false, "routers may still be acting on its routes"
			}
		}
		all = append(all, status)
	}
	return all
}

// withdrawalTime is ample for a working balancer to withdraw its routes, however short a drain's deadline.
const withdrawalTime = 5 * time.Second

// announces reports whether routers may have a route to a balancer that a drain should take from them.
func announces(a *api.AgentStatus, d *site.Drain) bool {
	// One that has just restarted announces nothing, yet routers keep its routes during a graceful restart.
	return !a.Synced || slices.ContainsFunc(a.Services, func(svc api.ServiceReport) bool {
		return svc.Announced && d.Covers(a.Name, site.RoleBalancer, svc.Name)
	})
}

// backendDrain returns the progress of a drain in the services of which its host is a backend.
func (v *view) backendDrain(d *site.Drain) api.DrainStatus {
	s, status := v.state.Snapshot, api.DrainStatus{Drain: *d, Done: true}
	for i := range s.Services {
		svc := &s.Services[i]
		for _, b := range covered(svc, d) {
			status.Expired, status.Evicted = status.Expired || b.Drain.Expired, status.Evicted+b.Drain.Evicted
			if !b.Drain.Done {
				status.Connections += v.inputs.Connections(site.Membership{Service: svc.Name, Backend: b.Name})
				if isCurrent(svc, b) {
					status.Pinned += v.progress[svc.Name].Pinned
				}
				status.Waiting = cmp.Or(status.Waiting, v.obstacle(svc, b))
			}
			status.Done = status.Done && b.Drain.Done && v.inputs.Settled >= b.Drain.Sequence
		}
	}
	if !status.Done && status.Connections == 0 {
		status.Waiting = cmp.Or(status.Waiting, "waiting for the agents")
	}
	return status
}

// obstacle says what keeps a draining backend in a service besides its connections, if anything.
func (v *view) obstacle(svc *snapshot.Service, b *snapshot.Backend) string {
	until := "until " + b.Drain.Deadline.Format(time.RFC3339)
	_, agent := v.inputs.Redirectors[b.Name]
	secondHop := slices.ContainsFunc(svc.Backends, func(other snapshot.Backend) bool {
		_, agent := v.inputs.Redirectors[other.Name]
		return agent
	})
	switch {
	case !slices.ContainsFunc(svc.Backends, func(other snapshot.Backend) bool { return other.Weight > 0 }):
		return fmt.Sprintf("%s has no other backend, so it serves %s", svc.Name, until)
	case v.progress[svc.Name].Held && isCurrent(svc, b):
		return fmt.Sprintf("it still takes new connections of %s, whose last change has yet to empty", svc.Name)
	case svc.UDP == site.Datagram || b.Down:
	case svc.Hash == site.HashQUIC || (secondHop && svc.Hash == site.HashSession) || (secondHop && !agent && svc.Table == site.Adaptive && svc.Protocol == site.TCP):
		return fmt.Sprintf("nothing shows its flows of %s, so it stays %s", svc.Name, until)
	}
	return ""
}

// isCurrent reports whether a backend gets any of the service's new connections.
func isCurrent(svc *snapshot.Service, b *snapshot.Backend) bool {
	if svc.Slots != nil {
		return slices.ContainsFunc(svc.Slots.Current, func(i uint16) bool { return i != table.None && svc.Backends[i].Alias == b.Alias })
	}
	return slices.ContainsFunc(svc.Current, func(m table.Member) bool { return m.Alias == b.Alias })
}
