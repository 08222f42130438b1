package ipvs

import (
	"net/netip"
	"slices"

	"fairlead/internal/failover"
	"fairlead/internal/site"
	"fairlead/internal/snapshot"
)

// standIns returns where the aliases of backends that are out lead instead. That needs no new table, and also moves the
// flows that have entries. out has the indexes of such backends, by service.
//
// All services share an alias. So one that some service still wants leads elsewhere only if each would choose the same
// stand-in, which then passes that service's connections on.
func standIns(services []snapshot.Service, out map[string][]uint16) map[netip.Addr]netip.Addr {
	anyOut := map[netip.Addr]bool{}
	for i := range services {
		for _, backend := range out[services[i].Name] {
			anyOut[services[i].Backends[backend].Address] = true
		}
	}
	picks, needed := map[netip.Addr][]netip.Addr{}, map[netip.Addr]bool{}
	for i := range services {
		s := &services[i]
		if !slices.ContainsFunc(s.Backends, func(b snapshot.Backend) bool { return anyOut[b.Address] }) {
			continue
		}
		// A service that names XDP has stand-ins by bucket, of which this takes the first.
		ranked := failover.NewStandIns(s, s.Column(s.Current))
		for j, b := range s.Backends {
			if !anyOut[b.Address] || (b.Gone() && !s.InCurrent(b.Alias)) {
				continue
			}
			pick, isOut := s.Backends[ranked.Pick(uint16(j), 0, out[s.Name])].Address, slices.Contains(out[s.Name], uint16(j))
			if !isOut && (!s.Direct || s.Protocol != site.TCP) {
				pick = b.Address
			}
			picks[b.Address], needed[b.Address] = append(picks[b.Address], pick), needed[b.Address] || !isOut
		}
	}
	chosen := map[netip.Addr]netip.Addr{}
	for backend, all := range picks {
		if !needed[backend] || len(slices.Compact(all)) == 1 {
			chosen[backend] = all[0]
		}
	}
	return chosen
}
