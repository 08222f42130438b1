package dataplane

import (
	"net/netip"
	"slices"

	"fairlead/ebpf"
	"fairlead/internal/site"
	"fairlead/internal/snapshot"
	"fairlead/internal/table"
)

// ebpfState returns the state of a program on the host that is this backend, which may be "".
func ebpfState(want *Desired, backend string, services []ebpf.Service) ebpf.State {
	state := ebpf.State{
		Ports:         ebpf.TunnelPorts(want.Tunnel.Ports),
		Key:           want.Key,
		TunnelSources: want.Tunnel.Sources,
		Self:          ownAddress(want.Services, backend),
		Services:      services,
	}
	if len(state.TunnelSources) > 0 {
		state.TunnelSources = slices.Clone(state.TunnelSources)
		for _, prober := range want.Probers {
			state.TunnelSources = append(state.TunnelSources, netip.PrefixFrom(prober, prober.BitLen()))
		}
	}
	return state
}

// ownAddress returns a backend's address. One that is being renumbered is listed twice, and is taken by the new one.
func ownAddress(services []snapshot.Service, backend string) (address netip.Addr) {
	for i := range services {
		for _, b := range services[i].Backends {
			if b.Name == backend {
				if address = b.Address; b.Weight > 0 {
					return address
				}
			}
		}
	}
	return address
}

// ebpfMatch returns the part of a service that says which packets are its own.
func ebpfMatch(svc *snapshot.Service) ebpf.Service {
	return ebpf.Service{Name: svc.Name, Addresses: svc.Addresses, Protocol: ebpfProtocols[svc.Protocol], Ports: ebpfPorts(svc.Ports)}
}

var ebpfHashes = map[site.Hash]ebpf.Hash{
	site.HashFlow: ebpf.HashFlow, site.HashSource: ebpf.HashSource, site.HashSession: ebpf.HashSession, site.HashQUIC: ebpf.HashQUIC,
}

// ebpfService returns all of a service but its columns.
func ebpfService(svc *snapshot.Service) ebpf.Service {
	out := ebpfMatch(svc)
	out.Datagram, out.Clients = svc.UDP == site.Datagram, svc.Clients
	out.Hash, out.Session = ebpfHashes[svc.Hash], ebpf.Session(svc.Session)
	if svc.Table == site.Adaptive {
		out.Table = ebpf.Adaptive
	}
	if svc.Encap == site.GUE {
		out.Encap = ebpf.GUE
	}
	out.Backends = make([]ebpf.Backend, len(svc.Backends))
	for i, b := range svc.Backends {
		out.Backends[i].Address = b.Address
		// One that is down keeps its name: its connections are lost anywhere else, and the verdict may be wrong.
		if svc.Hash == site.HashQUIC && !b.Drain.Done {
			out.Backends[i].ServerID = table.ServerID(b.Name)
		}
	}
	return out
}

// columnCache keeps built tables from one pass to the next, since building a thousand takes longer than applying one.
type columnCache map[string]cachedColumns

type cachedColumns struct {
	from              *snapshot.Service
	current, previous []uint16
}

// columns returns a service's table, which it takes from old where it can, and adds it to the cache.
func (c columnCache) columns(svc *snapshot.Service, old columnCache) (current, previous []uint16) {
	cached, ok := old[svc.Name]
	if !ok || !sameColumns(cached.from, svc) {
		cached.current, cached.previous = svc.Columns()
		if !slices.ContainsFunc(cached.previous, func(backend uint16) bool { return backend != table.None }) {
			cached.previous = nil
		}
	}
	cached.from = svc
	c[svc.Name] = cached
	return cached.current, cached.previous
}

func sameColumns(a, b *snapshot.Service) bool {
	return a.Slots.Equal(b.Slots) && slices.Equal(a.Current, b.Current) && slices.Equal(a.Previous, b.Previous) &&
		a.Protocol == b.Protocol && slices.Equal(a.Backends, b.Backends)
}
