package dataplane

import (
	"slices"

	"fairlead/ebpf"
	"fairlead/internal/site"
	"fairlead/internal/snapshot"
)

func ebpfState(tunnel site.Tunnel, services []ebpf.Service) ebpf.State {
	return ebpf.State{
		Ports:         ebpf.TunnelPorts{FOU4: tunnel.Ports.FOU4, FOU6: tunnel.Ports.FOU6},
		TunnelSources: tunnel.Sources,
		Services:      services,
	}
}

// ebpfMatch returns the part of a service that says which packets are its own.
func ebpfMatch(svc *snapshot.Service) ebpf.Service {
	out := ebpf.Service{Name: svc.Name, Addresses: svc.Addresses, Protocol: ebpf.TCP}
	if svc.Protocol == site.UDP {
		out.Protocol = ebpf.UDP
	}
	for _, r := range svc.Ports {
		out.Ports = append(out.Ports, ebpf.PortRange(r))
	}
	return out
}

// columnCache keeps built tables from one pass to the next, since building a thousand takes longer than applying one.
type columnCache map[string]cachedColumn

type cachedColumn struct {
	from   *snapshot.Service
	column []uint16
}

// ebpfService returns a service with its table, which it takes from old where it can, and adds to the cache.
func (c columnCache) ebpfService(svc *snapshot.Service, old columnCache) ebpf.Service {
	cached, ok := old[svc.Name]
	if !ok || !slices.Equal(cached.from.Current, svc.Current) || !slices.Equal(cached.from.Backends, svc.Backends) {
		cached.column, _ = svc.Columns()
	}
	cached.from = svc
	c[svc.Name] = cached

	out := ebpfMatch(svc)
	out.Current = cached.column
	if svc.Hash == site.HashSource {
		out.Hash = ebpf.HashSource
	}
	for _, b := range svc.Backends {
		out.Backends = append(out.Backends, ebpf.Backend{Address: b.Address})
	}
	return out
}
