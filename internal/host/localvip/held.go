package localvip

import (
	"fmt"
	"net/netip"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"fairlead/internal/host/rtnl"
)

// Held returns the VIPs that the kernel routes locally for the owner.
func (k *Keeper) Held() ([]netip.Prefix, error) {
	k.mu.Lock()
	defer k.mu.Unlock()
	routes, err := rtnl.Routes(k.handle, unix.RT_TABLE_LOCAL, func(_ netip.Prefix, r *netlink.Route) bool {
		return r.Protocol == netlink.RouteProtocol(k.owner)
	})
	if err != nil {
		return nil, fmt.Errorf("list local routes: %w", err)
	}
	vips := make([]netip.Prefix, len(routes))
	for i := range routes {
		vips[i] = rtnl.Destination(&routes[i])
	}
	return vips, nil
}
