package consul

import (
	"fmt"
	"maps"
	"net/netip"
	"slices"

	"fairlead/internal/site"
	"fairlead/internal/snapshot"
)

// Result is what the catalog adds to a site.
type Result struct {
	// Backends are by service name, in address order.
	Backends map[string][]site.Backend
	Verdicts map[site.Membership]site.Verdict
	Problems []string
}

// Resolve gives each service that names a query its tracker's backends, within the rules that the services file's
// own backends keep. The published snapshot, which may be nil, has the names that are still in use.
func Resolve(file *site.Spec, published *snapshot.Snapshot, trackers map[site.CatalogQuery]*Tracker) Result {
	r := Result{Backends: map[string][]site.Backend{}, Verdicts: map[site.Membership]site.Verdict{}}
	hosts := newHosts(file, published)
	for i := range file.Services {
		svc := &file.Services[i]
		if t := trackers[svc.Consul]; t != nil {
			for _, problem := range r.fill(svc, t, hosts) {
				r.Problems = append(r.Problems, fmt.Sprintf("service %q: %s", svc.Name, problem))
			}
		}
	}
	return r
}

func (r *Result) fill(svc *site.Service, t *Tracker, hosts *hosts) (problems []string) {
	problems = slices.Clone(t.unusable)
	if t.empty {
		problems = append(problems, fmt.Sprintf("the catalog lists no usable instance of %q, so the last %d backends stay; check the name, the tag and the token",
			svc.Consul.Service, len(t.members)))
	}
	room := svc.MaxBackends()
	var backends []site.Backend
	for _, address := range slices.SortedFunc(maps.Keys(t.members), netip.Addr.Compare) {
		m := t.members[address]
		name, err := hosts.name(m.node, address)
		if err != nil {
			problems = append(problems, fmt.Sprintf("node %q is left out: %v", m.node, err))
			continue
		}
		if len(backends) == room {
			problems = append(problems, fmt.Sprintf("the catalog lists %d backends, and the table has room for %d", len(t.members), room))
			break
		}
		b := site.Backend{Name: name, Address: address, Weight: m.weight}
		backends = append(backends, b)
		// Where the conductor has checks of its own, only they can pass a backend.
		if m.health.State == site.Failing || (m.health.State == site.Up && svc.Health == nil) {
			r.Verdicts[site.Membership{Service: svc.Name, Backend: address}] = m.health
		}
	}
	r.Backends[svc.Name] = backends
	return problems
}

// hosts names the catalog's backends.
type hosts struct {
	*site.Hosts
	// inUse has the address of each name in the published snapshot, which a backend that is leaving may still hold.
	inUse map[string]netip.Addr
}

func newHosts(file *site.Spec, published *snapshot.Snapshot) *hosts {
	h := &hosts{site.NewHosts(file.Services), map[string]netip.Addr{}}
	if published != nil {
		for i := range published.Services {
			for _, b := range published.Services[i].Backends {
				h.inUse[b.Name] = b.Address
			}
		}
	}
	return h
}

// name prefers the node's, which by default is also that of the agent on it.
func (h *hosts) name(node string, address netip.Addr) (string, error) {
	if known := h.NameOf(address); known != "" {
		return known, nil
	}
	if holder, taken := h.inUse[node]; (!taken || holder == address) && h.Add(site.Backend{Name: node, Address: address}) == nil {
		return node, nil
	}
	return address.String(), h.Add(site.Backend{Name: address.String(), Address: address})
}
