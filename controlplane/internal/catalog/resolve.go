package catalog

import (
	"cmp"
	"fmt"
	"maps"
	"net/netip"
	"slices"

	"fairlead/internal/site"
	"fairlead/internal/snapshot"
	"fairlead/internal/table"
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
	room := min(table.MaglevSize, cmp.Or(svc.Buckets, table.MaglevSize))
	var backends []site.Backend
	for _, address := range slices.SortedFunc(maps.Keys(t.members), netip.Addr.Compare) {
		m := t.members[address]
		if hosts.isVIP(address) {
			problems = append(problems, leftOut(m.node, address.String(), "is a VIP"))
			continue
		}
		if len(backends) == room {
			problems = append(problems, fmt.Sprintf("the catalog lists %d backends, and the table has room for %d", len(t.members), room))
			break
		}
		b := site.Backend{Name: hosts.name(m.node, address), Address: address, Weight: m.weight}
		backends = append(backends, b)
		// Where the conductor has checks of its own, only they can pass a backend.
		if m.health.State == site.Failing || (m.health.State == site.Up && svc.Health == nil) {
			r.Verdicts[site.Membership{Service: svc.Name, Backend: b.Name}] = m.health
		}
	}
	r.Backends[svc.Name] = backends
	return problems
}

func leftOut(node, address, why string) string {
	return fmt.Sprintf("node %q is left out: its address %q %s", node, address, why)
}

// hosts keeps a name to one address, and an address to one name, site-wide.
type hosts struct {
	names   map[netip.Addr]string
	holders map[string]netip.Addr
	vips    map[netip.Prefix]bool
	lengths map[int]bool
}

func newHosts(file *site.Spec, published *snapshot.Snapshot) *hosts {
	h := &hosts{names: map[netip.Addr]string{}, holders: map[string]netip.Addr{}, vips: map[netip.Prefix]bool{}, lengths: map[int]bool{}}
	if published != nil {
		for i := range published.Services {
			for _, b := range published.Services[i].Backends {
				h.holders[b.Name] = b.Address
			}
		}
	}
	for i := range file.Services {
		for _, b := range file.Services[i].Backends {
			h.names[b.Address], h.holders[b.Name] = b.Name, b.Address
		}
		for _, vip := range file.Services[i].Addresses {
			h.vips[vip], h.lengths[vip.Bits()] = true, true
		}
	}
	return h
}

func (h *hosts) isVIP(address netip.Addr) bool {
	for bits := range h.lengths {
		if prefix, err := address.Prefix(bits); err == nil && h.vips[prefix] {
			return true
		}
	}
	return false
}

// name prefers the node's, which by default is also that of the agent on it.
func (h *hosts) name(node string, address netip.Addr) string {
	if h.names[address] == "" {
		if holder, taken := h.holders[node]; (taken && holder != address) || site.CheckName(node) != nil {
			node = address.String()
		}
		h.names[address], h.holders[node] = node, address
	}
	return h.names[address]
}
