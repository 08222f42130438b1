package agent

import (
	"maps"
	"net/netip"
	"slices"

	"fairlead/internal/snapshot"
)

// mostNetworks bounds the look-ups that tunnelSources makes.
const mostNetworks = 256

// tunnelSources returns the addresses that a balancer sends its tunnel packets from: for each family of backends the
// configured one, or else those that the kernel chooses. It asks for one backend in each network.
func tunnelSources(configured []netip.Addr, s *snapshot.Snapshot, sourceFor func(netip.Addr) (netip.Addr, error)) []netip.Addr {
	sources, asked := map[netip.Addr]bool{}, map[netip.Prefix]bool{}
	for i := range s.Services {
		for _, b := range s.Services[i].Backends {
			network, _ := b.Address.Prefix(min(b.Address.BitLen()-8, 64))
			if asked[network] || len(asked) == mostNetworks {
				continue
			}
			if j := slices.IndexFunc(configured, func(a netip.Addr) bool { return a.Is4() == b.Address.Is4() }); j >= 0 {
				sources[configured[j]] = true
				continue
			}
			source, err := sourceFor(b.Address)
			// A backend that is this host says nothing of the way to the others.
			asked[network] = source != b.Address
			if err == nil && source != b.Address {
				sources[source] = true
			}
		}
	}
	return slices.SortedFunc(maps.Keys(sources), netip.Addr.Compare)
}
