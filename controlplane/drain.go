package controlplane

import (
	"context"
	"fmt"
	"net/http"
	"net/netip"
	"slices"
	"strings"
	"time"

	"fairlead/internal/api"
	"fairlead/internal/decide"
	"fairlead/internal/site"
	"fairlead/internal/snapshot"
)

const longestReason = 200

func (c *conductor) drain(ctx context.Context, r *api.DrainRequest) (result api.DrainResult, err error) {
	err = c.update(ctx, func(d *draft) error {
		now, agents := time.Now().Round(0).UTC(), c.agents()
		drain := site.Drain{Host: hostNamed(d.Snapshot, r.Host), Role: r.Role, Service: r.Service, Reason: r.Reason, Since: now}
		if err := checkDrain(d.Snapshot, agents, &drain, r.Within); err != nil {
			return err
		}
		if last := slices.Concat(decide.LastCapacity(d.Snapshot, &drain), lastAnnouncer(d.Snapshot, agents, &drain)); len(last) > 0 && !r.Force {
			return api.Errorf(api.StatusRefused, "%s is the last capacity of %s; if that is meant, add --force", drain.Host, strings.Join(slices.Compact(last), ", "))
		}
		if c.inside && len(agents) > 0 && !slices.ContainsFunc(agents, isBalancer) && !r.Force {
			return api.Errorf(api.StatusRefused, "this conductor is inside an agent that is no balancer, so a drain here would turn no packet away; drain %s on each balancer", drain.Host)
		}
		if r.Within > 0 {
			drain.Deadline = now.Add(r.Within)
		}
		result = api.DrainResult{Host: drain.Host, Changed: true, Notes: c.current().drainNotes(&drain, agents)}
		if c.inside {
			result.Notes = append(result.Notes, "this conductor is inside an agent, and steers no other; repeat the drain on every other balancer")
		}
		drains := slices.Clone(d.overrides.Drains)
		switch i := slices.IndexFunc(drains, func(old site.Drain) bool { return sameDrain(&old, &drain) }); {
		case i < 0:
			drains = append(drains, drain)
		case r.Within > 0:
			drains[i].Deadline = drain.Deadline
		default:
			result.Changed = false
		}
		d.overrides.Drains = drains
		return nil
	})
	result.Drains = c.drainsOf(result.Host)
	return result, err
}

func sameDrain(a, b *site.Drain) bool {
	return a.Host == b.Host && a.Role == b.Role && a.Service == b.Service && a.Reason == b.Reason
}

func (c *conductor) undrain(ctx context.Context, r *api.DrainRequest) (result api.DrainResult, err error) {
	err = c.update(ctx, func(d *draft) error {
		result.Host = hostNamed(d.Snapshot, r.Host)
		before := d.overrides.Drains
		if !slices.ContainsFunc(before, func(old site.Drain) bool { return old.Host == result.Host }) {
			if err := checkDrain(d.Snapshot, c.agents(), &site.Drain{Host: result.Host, Role: r.Role, Service: r.Service}, 0); err != nil {
				return err
			}
		}
		lift := site.Drain{Host: result.Host, Role: r.Role, Service: r.Service}
		d.overrides.Drains = slices.DeleteFunc(slices.Clone(before), func(old site.Drain) bool {
			return old.Reason == r.Reason && lift.Covers(old.Host, old.Role, old.Service)
		})
		result.Changed = len(d.overrides.Drains) < len(before)
		if slices.ContainsFunc(d.overrides.Drains, func(left site.Drain) bool { return left.Host == result.Host }) {
			result.Notes = append(result.Notes, result.Host+" is still drained; undrain lifts only drains with the same --reason, and no wider than its --role and --service")
		}
		for _, svc := range c.current().inputs.Config.Services {
			for _, b := range svc.Backends {
				if b.Weight == 0 && lift.Covers(b.Name, site.RoleBackend, svc.Name) {
					result.Notes = append(result.Notes, fmt.Sprintf("service %s: its configuration still drains %s", svc.Name, b.Name))
				}
			}
		}
		return nil
	})
	result.Drains = c.drainsOf(result.Host)
	return result, err
}

// hostNamed returns the name of the backend with this address, or else its argument.
func hostNamed(s *snapshot.Snapshot, host string) string {
	if address, err := netip.ParseAddr(host); err == nil {
		for i := range s.Services {
			if j := slices.IndexFunc(s.Services[i].Backends, func(b snapshot.Backend) bool { return b.Address == address }); j >= 0 {
				return s.Services[i].Backends[j].Name
			}
		}
	}
	return host
}

// checkDrain refuses a drain that would apply to nothing, which is most likely a slip.
func checkDrain(s *snapshot.Snapshot, agents []api.AgentStatus, d *site.Drain, within time.Duration) error {
	switch {
	case d.Role != "" && d.Role != site.RoleBalancer && d.Role != site.RoleBackend:
		return api.Errorf(http.StatusBadRequest, "role %.80q is neither balancer nor backend", d.Role)
	case within < 0:
		return api.Errorf(http.StatusBadRequest, "the deadline %v is in the past", within)
	case len(d.Reason) > longestReason:
		return api.Errorf(http.StatusBadRequest, "the reason is longer than %d bytes", longestReason)
	case d.Service != "" && s.Service(d.Service) == nil:
		return noService(d.Service)
	}
	for _, a := range agents {
		if coversBalancer(d, &a) {
			return nil
		}
	}
	for i := range s.Services {
		if covered(&s.Services[i], d) != nil {
			return nil
		}
	}
	what := "backend or balancer"
	if d.Role != "" {
		what = string(d.Role)
	}
	if d.Service != "" {
		what += " of " + d.Service
	}
	return api.Errorf(http.StatusNotFound, "no %s is named %.80q; 'fairlead status' lists them", what, d.Host)
}

func isBalancer(a api.AgentStatus) bool { return slices.Contains(a.Roles, site.RoleBalancer) }

func coversBalancer(d *site.Drain, a *api.AgentStatus) bool {
	return isBalancer(*a) && d.Covers(a.Name, site.RoleBalancer, d.Service)
}

func noService(name string) error {
	return api.Errorf(http.StatusNotFound, "no service is named %.80q; 'fairlead status' lists them", name)
}

// covered returns the service's backends that a drain applies to.
func covered(svc *snapshot.Service, d *site.Drain) (backends []*snapshot.Backend) {
	for i := range svc.Backends {
		if d.Covers(svc.Backends[i].Name, site.RoleBackend, svc.Name) {
			backends = append(backends, &svc.Backends[i])
		}
	}
	return backends
}

// lastAnnouncer lists the services that no balancer would announce after a drain, though one does now.
func lastAnnouncer(s *snapshot.Snapshot, agents []api.AgentStatus, d *site.Drain) (services []string) {
	taken, left := map[string]bool{}, map[string]bool{}
	for _, a := range agents {
		for _, svc := range a.Services {
			switch {
			case !svc.Announced || a.Silent || s.Overrides.Drained(a.Name, site.RoleBalancer, svc.Name):
			case d.Covers(a.Name, site.RoleBalancer, svc.Name):
				taken[svc.Name] = true
			default:
				left[svc.Name] = true
			}
		}
	}
	for i := range s.Services {
		if name := s.Services[i].Name; taken[name] && !left[name] {
			services = append(services, name)
		}
	}
	return services
}
