package config

import (
	"maps"
	"math"
	"net/netip"
	"slices"

	"fairlead/internal/site"
	"fairlead/internal/table"
)

// shareTolerance is how far a backend's part of a table may be from what its weight asks for.
const shareTolerance = 0.1

// setting is what an agent or conductor file says about the services file that it names.
type setting struct {
	// hasCluster says that the site also has services from Kubernetes.
	hasCluster bool
	// insideBalancer says that the services are for the conductor inside a balancer's agent.
	insideBalancer bool
}

// advise warns of what is valid, and probably not meant.
func advise(d *decoder, s *site.Spec, root *node, in setting) {
	if len(s.Services) == 0 && !in.hasCluster {
		d.warnf(root.find("services").line, "there are no services, so every VIP is withdrawn")
	}
	if slices.ContainsFunc(s.Tunnel.Sources, func(p netip.Prefix) bool { return p.Bits() == 0 }) {
		d.warnf(root.find("tunnel").find("sources").line, "tunnel: sources lets anyone send tunnel packets to backends; list only the balancers")
	}
	aliases, usedGroups := table.Aliases(backendAddresses(s)), map[string]bool{}
	weighed := map[string]bool{}
	for i, service := range s.Services {
		at := root.find("services").item(i)
		label, list := "service "+quote(service.Name), at.find("backends")
		if in.insideBalancer && service.Table == site.Adaptive {
			d.warnf(at.line, `%s: a conductor inside an agent makes an adaptive table of its own, so no second balancer would agree with it, `+
				`and its changes break connections; run "fairlead conductor", or use "maglev"`, label)
		}
		if service.Group != "" {
			usedGroups[service.Group] = true
			at = root.find("groups").find(service.Group)
			label, list = "group "+quote(service.Group), at
		}
		switch {
		case service.FromCatalog():
		case !slices.ContainsFunc(service.Backends, func(b site.Backend) bool { return b.Weight > 0 }):
			d.warnf(at.line, "%s: every backend is drained or has weight 0, so none is left to take new connections", label)
		case service.Table == site.Maglev && !weighed[label]:
			weighed[label] = true
			adviseWeights(d, label, service.Backends, list, aliases)
		}
	}
	for _, group := range root.find("groups").pairs {
		if !usedGroups[group.key] {
			d.warnf(group.line, "group %q is used by no service", group.key)
		}
	}
}

// adviseWeights builds the maglev table, and warns of the backend whose share is furthest off.
func adviseWeights(d *decoder, label string, backends []site.Backend, list *node, aliases map[netip.Addr]netip.Addr) {
	var (
		members []table.Member
		total   float64
	)
	for _, b := range backends {
		members = append(members, table.Member{Alias: aliases[b.Address], Weight: b.Weight})
		total += float64(b.Weight)
	}
	members = table.Normalize(members)
	counts := make([]int, len(members))
	for _, i := range table.Build(members) {
		counts[i]++
	}
	shares := make(map[netip.Addr]float64, len(members))
	for i, m := range members {
		shares[m.Alias] = float64(counts[i]) / table.MaglevSize
	}
	var (
		worst    int
		worstOff float64
		tooFar   int
	)
	for i, b := range backends {
		if b.Weight == 0 {
			continue
		}
		off := math.Abs(shares[aliases[b.Address]]/(float64(b.Weight)/total) - 1)
		if off > shareTolerance {
			tooFar++
		}
		if off > worstOff {
			worst, worstOff = i, off
		}
	}
	if tooFar > 0 {
		b := backends[worst]
		d.warnf(list.item(worst).line, "%s: backend %q gets %.3g%% of the maglev table where its weight asks for %.3g%% "+
			"(more than 10%% off: %d of %d backends); use smaller, closer weights or fewer backends",
			label, b.Name, 100*shares[aliases[b.Address]], 100*float64(b.Weight)/total, tooFar, len(members))
	}
}

// backendAddresses returns each backend of the site's services once.
func backendAddresses(s *site.Spec) []netip.Addr {
	addresses := map[netip.Addr]bool{}
	for _, service := range s.Services {
		for _, b := range service.Backends {
			addresses[b.Address] = true
		}
	}
	return slices.Collect(maps.Keys(addresses))
}
