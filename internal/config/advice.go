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

// advise warns of what is valid, and probably not meant.
func advise(d *decoder, s *siteDraft, at place) {
	if len(s.services) == 0 && !d.hasCluster {
		d.warnf(at.of("services"), "there are no services, so every VIP is withdrawn")
	}
	if slices.ContainsFunc(s.Tunnel.Sources, func(p netip.Prefix) bool { return p.Bits() == 0 }) {
		d.warnf(place{at.get("tunnel")}.of("sources"), "tunnel: sources lets anyone send tunnel packets to backends; list only the balancers")
	}
	aliases, usedGroups := table.Aliases(backendAddresses(&s.Spec)), map[string]bool{}
	weighed := map[string]bool{}
	for i := range s.services {
		service := &s.services[i]
		label, line, backends := service.label(), service.at.line, service.backends
		if d.insideBalancer && service.Table == site.Adaptive {
			d.warnf(line, `%s: a conductor inside an agent makes an adaptive table of its own, so no second balancer would agree with it, `+
				`and its changes break connections; run "fairlead conductor", or use "maglev"`, label)
		}
		if service.Group != "" {
			usedGroups[service.Group] = true
			group := s.groups[service.Group]
			label, line, backends = "group "+quote(service.Group), group.line, group.value
		}
		switch {
		case service.FromCatalog():
		case !slices.ContainsFunc(backends, func(b backendDraft) bool { return b.Weight > 0 }):
			d.warnf(line, "%s: every backend is drained or has weight 0, so none is left to take new connections", label)
		case service.Table == site.Maglev && !weighed[label]:
			weighed[label] = true
			adviseWeights(d, label, backends, aliases)
		}
	}
	for _, name := range slices.Sorted(maps.Keys(s.groups)) {
		if !usedGroups[name] {
			d.warnf(s.groups[name].line, "group %q is used by no service", name)
		}
	}
}

// adviseWeights builds the maglev table, and warns of the backend whose share is furthest off.
func adviseWeights(d *decoder, label string, backends []backendDraft, aliases map[netip.Addr]netip.Addr) {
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
		worst    backendDraft
		worstOff float64
		tooFar   int
	)
	for _, b := range backends {
		if b.Weight == 0 {
			continue
		}
		off := math.Abs(shares[aliases[b.Address]]/(float64(b.Weight)/total) - 1)
		if off > shareTolerance {
			tooFar++
		}
		if off > worstOff {
			worst, worstOff = b, off
		}
	}
	if tooFar > 0 {
		d.warnf(worst.line, "%s: backend %q gets %.3g%% of the maglev table where its weight asks for %.3g%% "+
			"(more than 10%% off: %d of %d backends); use smaller, closer weights or fewer backends",
			label, worst.Name, 100*shares[aliases[worst.Address]], 100*float64(worst.Weight)/total, tooFar, len(members))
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
