package controlplane

import (
	"context"
	"maps"
	"net/netip"
	"slices"

	"fairlead/controlplane/internal/store"
	"fairlead/internal/envelope"
	"fairlead/internal/site"
)

// A source adds services, backends or verdicts to those of the services file. It runs for one term, until ctx ends,
// and reports its troubles with noteProblem. Until it first contributes, what it gave in an earlier term stands.
type source func(ctx context.Context, c *conductor)

// accepted returns the services file in force, and a channel that is closed when another replaces it.
func (c *conductor) accepted() (*site.Spec, <-chan struct{}) {
	v := c.current()
	return v.state.Config, v.replaced
}

// contribute replaces what a source adds to the site. If it fails, the source should try again.
func (c *conductor) contribute(ctx context.Context, source string, next store.Contribution) error {
	return c.update(ctx, func(d *draft) error {
		d.contribute(source, next)
		return nil
	})
}

func (d *draft) contribute(source string, next store.Contribution) {
	if old, known := d.Contributions[source]; known && envelope.Same(old, next) {
		return
	}
	all := map[string]store.Contribution{}
	maps.Copy(all, d.Contributions)
	all[source] = next
	d.Contributions, d.dirty = all, true
}

// judge replaces a source's verdicts on backends. The caller must not change the map afterwards.
func (c *conductor) judge(source string, verdicts map[site.Membership]site.Verdict) {
	c.mu.Lock()
	c.verdicts[source] = verdicts
	c.mu.Unlock()
	c.poke()
}

// merge returns the site's whole configuration. The file wins a name or a port that a source also uses.
func merge(file *site.Spec, contributions map[string]store.Contribution) *site.Spec {
	if len(contributions) == 0 {
		return file
	}
	all := *file
	all.Services = slices.Clone(file.Services)
	names := make(map[string]bool, len(all.Services))
	for i := range all.Services {
		svc := &all.Services[i]
		names[svc.Name] = true
		for _, contribution := range contributions {
			if backends, ok := contribution.Backends[svc.Name]; ok && len(svc.Backends) == 0 {
				svc.Backends = backends
			}
		}
	}
	for _, source := range slices.Sorted(maps.Keys(contributions)) {
		for _, svc := range contributions[source].Services {
			if svc.Ports = unclaimedPorts(file, &svc.Frontend); !names[svc.Name] && len(svc.Ports) > 0 {
				names[svc.Name] = true
				all.Services = append(all.Services, svc)
			}
		}
	}
	return &all
}

// unclaimedPorts returns those of a source's service that the file does not have on any of its addresses.
func unclaimedPorts(file *site.Spec, f *site.Frontend) []site.PortRange {
	ports := f.Ports
	for i := range file.Services {
		filed := &file.Services[i]
		if filed.Protocol == f.Protocol && slices.ContainsFunc(f.Addresses, func(p netip.Prefix) bool { return slices.ContainsFunc(filed.Addresses, p.Overlaps) }) {
			ports = slices.DeleteFunc(slices.Clone(ports), func(r site.PortRange) bool {
				return slices.ContainsFunc(filed.Ports, func(taken site.PortRange) bool { return taken.First <= r.Last && r.First <= taken.Last })
			})
		}
	}
	return ports
}
