package ipvs

import (
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink"
	"go4.org/netipx"

	"fairlead/fou"
)

// tunnelSources adds, for a family that has no configured source, the one that the kernel chooses for the lowest
// backend that it can reach. All IPv4 backends share a device, and so a source.
func tunnelSources(configured []netip.Addr, routes []fou.Route) []netip.Addr {
	sources := slices.Clone(configured)
	var backends, own []netip.Addr
	for _, route := range routes {
		backends = append(backends, route.Backend)
	}
	slices.SortFunc(backends, netip.Addr.Compare)
	lacking := func(a netip.Addr) bool {
		return !slices.ContainsFunc(sources, func(s netip.Addr) bool { return s.Is4() == a.Is4() })
	}
	for _, backend := range slices.Compact(backends) {
		if !lacking(backend) {
			continue
		}
		found, err := netlink.RouteGet(backend.AsSlice())
		if err != nil || len(found) == 0 {
			continue
		}
		if source, _ := netipx.FromStdIP(found[0].Src); source == backend {
			own = append(own, source)
		} else if source.IsValid() && !source.IsLinkLocalUnicast() && !source.IsLoopback() {
			sources = append(sources, source)
		}
	}
	// A backend that is this host says nothing of the way to the others, so it counts last.
	for _, source := range own {
		if lacking(source) {
			sources = append(sources, source)
		}
	}
	return sources
}
