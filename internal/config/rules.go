package config

import (
	"maps"
	"net/netip"
	"slices"

	"fairlead/internal/site"
	"fairlead/internal/table"
)

// siteRules checks what spans services, and completes the result.
func siteRules(d *decoder, s *siteDraft, at place) {
	if len(s.services) > maxServices {
		d.errorf(s.services[maxServices].at.line, "there are more than %d services; split the site", maxServices)
		return
	}
	hosts := hostIndex{byName: map[string]backendDraft{}, byAddress: map[netip.Addr]backendDraft{}}
	groupNames := slices.Sorted(maps.Keys(s.groups))
	for _, name := range groupNames {
		leave := d.enter("group " + quote(name))
		hosts.add(d, s.groups[name].value)
		leave()
	}
	names, memberships, matches, buckets := map[string]int{}, 0, 0, 0
	s.Services = make([]site.Service, 0, len(s.services))
	for i := range s.services {
		service := &s.services[i]
		leave := d.enter(service.label())
		if first, taken := names[service.Name]; taken && service.Name != "" {
			d.errorf(service.at.line, "the name is taken by the service on line %d; rename one", first)
		} else {
			names[service.Name] = service.at.line
		}
		hosts.add(d, service.backends)
		s.fillBackends(d, service, groupNames)
		leave()
		memberships += len(service.Backends)
		matches += len(service.vips) * len(service.ports)
		if memberships > maxMemberships || matches > maxMatches {
			d.errorf(service.at.line, "the services up to here have more than %d backends, or %d pairs of address and port, in all; split the site",
				maxMemberships, maxMatches)
			return
		}
		if buckets += service.Buckets; buckets > maxBuckets {
			d.errorf(service.at.line, `the adaptive services up to here have more than %d buckets in all; lower "buckets", or use maglev for some`, maxBuckets)
			return
		}
		s.Services = append(s.Services, service.Service)
	}
	checkOverlaps(d, s.services)
	checkStages(d, s.services)
	hosts.checkOutsideVIPs(d, s.services)
	if len(d.errors) == 0 && d.advise {
		advise(d, s, at)
	}
}

func (s *serviceDraft) label() string {
	if s.Name == "" {
		return "service"
	}
	return "service " + quote(s.Name)
}

func (s *siteDraft) fillBackends(d *decoder, service *serviceDraft, groupNames []string) {
	backends := service.backends
	if service.Group != "" {
		group, found := s.groups[service.Group]
		switch {
		case found:
			backends = group.value
		case len(d.errors) > maxProblems:
		case len(groupNames) == 0:
			d.errorf(service.at.of("group"), `group %q is unknown; define it under "groups"`, service.Group)
		default:
			d.errorf(service.at.of("group"), "group %q is unknown; %s", service.Group, suggest(service.Group, groupNames))
		}
	}
	switch {
	case service.Buckets != 0 && len(backends) > service.Buckets:
		d.errorf(service.at.of("buckets"), `it has %d backends and only %d buckets; raise "buckets"`, len(backends), service.Buckets)
	case len(backends) > table.MaglevSize && service.Table == site.Adaptive:
		d.errorf(service.at.line, "it has %d backends, and the limit is %d; split the service", len(backends), table.MaglevSize)
	case len(backends) > table.MaglevSize:
		d.errorf(service.at.line, "it has %d backends, and a maglev table has only %d buckets; split the service", len(backends), table.MaglevSize)
	}
	service.Backends = make([]site.Backend, len(backends))
	for i, b := range backends {
		service.Backends[i] = b.Backend
	}
}

// hostIndex holds the first mention of each backend.
type hostIndex struct {
	byName    map[string]backendDraft
	byAddress map[netip.Addr]backendDraft
	inOrder   []backendDraft
}

func (h *hostIndex) add(d *decoder, backends []backendDraft) {
	listed := make(map[netip.Addr]int, len(backends))
	for _, b := range backends {
		sameName, nameKnown := h.byName[b.Name]
		sameAddress, addressKnown := h.byAddress[b.Address]
		switch {
		case nameKnown && sameName.Address != b.Address:
			d.errorf(b.line, "backend %q is %v here and %v on line %d; a name has one address site-wide, so rename one",
				b.Name, b.Address, sameName.Address, sameName.line)
		case addressKnown && sameAddress.Name != b.Name:
			d.errorf(b.line, "backend %v is named %q here and %q on line %d; an address has one name site-wide, so use the same in both",
				b.Address, b.Name, sameAddress.Name, sameAddress.line)
		case listed[b.Address] != 0:
			d.errorf(b.line, "backend %q is already listed on line %d; remove one, and use weight for a larger share", b.Name, listed[b.Address])
		case !nameKnown:
			h.byName[b.Name], h.byAddress[b.Address] = b, b
			h.inOrder = append(h.inOrder, b)
		}
		listed[b.Address] = b.line
	}
}

// checkOutsideVIPs refuses a backend whose tunnel packets the routers would send back to the balancers.
func (h *hostIndex) checkOutsideVIPs(d *decoder, services []serviceDraft) {
	owners, lengths := map[netip.Prefix]*serviceDraft{}, map[int]bool{}
	for i := range services {
		for _, vip := range services[i].Addresses {
			owners[vip], lengths[vip.Bits()] = &services[i], true
		}
	}
	inUse := slices.Sorted(maps.Keys(lengths))
	for _, b := range h.inOrder {
		for _, bits := range inUse {
			if vip, err := b.Address.Prefix(bits); err == nil && owners[vip] != nil {
				d.errorf(b.line, "backend %q: address %v is inside the VIP %v of %s (line %d); use the server's own address",
					b.Name, b.Address, vip, owners[vip].label(), owners[vip].at.line)
				break
			}
		}
	}
}
