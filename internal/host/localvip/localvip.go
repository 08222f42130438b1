// Package localvip makes a host accept packets for VIPs without claiming them on any link.
//
// A VIP is a `local` route, which is never chosen as a source address and draws no NDP answer. IPv4 sockets can bind to
// such a route; IPv6 sockets cannot, so a backend's single IPv6 VIP is also a deprecated address on lo. Two sysctls keep
// VIPs out of ARP. Each owner's routes carry its own protocol number and metric, so owners can hold the same VIP.
package localvip

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink"
	"go4.org/netipx"
	"golang.org/x/sys/unix"

	"fairlead/internal/host/rtnl"
	"fairlead/internal/host/sysctl"
)

// Owner is the part of Fairlead that wants a VIP to be local. Its value is the protocol number and metric of its routes.
type Owner uint8

// The owners.
const (
	// Balancer gets routes alone, which is what IPVS needs.
	Balancer Owner = 242
	// Backend is the agent of a backend. Applications can bind to its single VIPs.
	Backend Owner = 243
	// Stock is like Backend, for backend-setup.
	Stock Owner = 244
)

func (o Owner) valid() bool { return Balancer <= o && o <= Stock }

// NeedsAddress reports whether o's applications can bind to vip only if it is an address too.
func (o Owner) NeedsAddress(vip netip.Prefix) bool {
	return o != Balancer && vip.Addr().Is6() && vip.IsSingleIP()
}

// ARPSettings stop the host from answering ARP for a VIP, and from naming one as the sender of its own requests.
func ARPSettings() []sysctl.Setting {
	return []sysctl.Setting{
		sysctl.AtLeast("net/ipv4/conf/all/arp_ignore", 1),
		sysctl.AtLeast("net/ipv4/conf/all/arp_announce", 2),
	}
}

// Keeper holds one owner's VIPs. It is not safe for concurrent use.
type Keeper struct {
	owner  Owner
	handle *netlink.Handle
	arp    *sysctl.Keeper
	writes uint64
}

// New returns a keeper for the calling thread's network namespace, where Apply must be called too.
// The original ARP settings are remembered in stateDir.
func New(owner Owner, stateDir string) (*Keeper, error) {
	if !owner.valid() {
		return nil, fmt.Errorf("local VIPs: unknown owner %d", owner)
	}
	handle, err := netlink.NewHandle(unix.NETLINK_ROUTE)
	if err != nil {
		return nil, fmt.Errorf("open netlink: %w", err)
	}
	return &Keeper{owner: owner, handle: handle, arp: sysctl.New(stateDir, "localvip")}, nil
}

// Close releases the keeper and leaves the VIPs in place.
func (k *Keeper) Close() error {
	k.handle.Close()
	return nil
}

// Writes returns how many changes the keeper has made to the kernel.
func (k *Keeper) Writes() uint64 { return k.writes + k.arp.Writes() }

// Cleanup removes the VIPs of every owner and restores the ARP settings.
func Cleanup(ctx context.Context, stateDir string) error {
	var errs []error
	for owner := Balancer; owner.valid(); owner++ {
		k, err := New(owner, stateDir)
		if err != nil {
			return err
		}
		errs = append(errs, k.Apply(ctx, nil), k.Close())
	}
	return errors.Join(errs...)
}

// Apply makes the owner's local VIPs equal vips, which may repeat and overlap. One that fails does not stop the others.
func (k *Keeper) Apply(ctx context.Context, vips []netip.Prefix) error {
	for _, vip := range vips {
		if !vip.IsValid() || vip.Bits() == 0 || vip != vip.Masked() || vip.Addr().Is4In6() {
			return fmt.Errorf("local VIPs: %s is not an address or a network", vip)
		}
	}
	routes, err := rtnl.Routes(k.handle, unix.RT_TABLE_LOCAL, func(_ netip.Prefix, r *netlink.Route) bool {
		return Owner(r.Protocol).valid()
	})
	if err != nil {
		return fmt.Errorf("list local routes: %w", err)
	}
	c := diff(k.owner, routes, vips)

	// ARP is silenced before the first route appears, and restored after the last has gone.
	if c.anyIPv4 {
		if err := k.arp.Apply(ARPSettings()); err != nil {
			return err
		}
	}
	err = errors.Join(k.applyRoutes(ctx, c), k.applyAddresses(c.addresses))
	if err == nil && !c.anyIPv4 {
		return k.arp.Restore()
	}
	return err
}

// changes is what one owner has to do, given what all owners hold.
type changes struct {
	add    []netip.Prefix
	remove []netlink.Route
	// addresses and anyIPv4 cover all owners, since those share the addresses on lo and the ARP settings.
	addresses map[netip.Addr]bool
	anyIPv4   bool
}

func diff(owner Owner, have []netlink.Route, want []netip.Prefix) changes {
	c := changes{addresses: map[netip.Addr]bool{}}
	hold := func(o Owner, vip netip.Prefix) {
		c.anyIPv4 = c.anyIPv4 || vip.Addr().Is4()
		if o.NeedsAddress(vip) {
			c.addresses[vip.Addr()] = true
		}
	}
	missing := make(map[netip.Prefix]bool, len(want))
	for _, vip := range want {
		missing[vip] = true
		hold(owner, vip)
	}
	for _, r := range have {
		vip, holder := rtnl.Destination(&r), Owner(r.Protocol)
		switch {
		case holder != owner:
			hold(holder, vip)
		case missing[vip] && r.Type == unix.RTN_LOCAL && r.Priority == int(owner):
			delete(missing, vip)
		default:
			c.remove = append(c.remove, r)
		}
	}
	for _, vip := range want {
		if missing[vip] {
			delete(missing, vip)
			c.add = append(c.add, vip)
		}
	}
	return c
}

func (k *Keeper) applyRoutes(ctx context.Context, c changes) error {
	var errs []error
	// Additions come first, so that a VIP stays local while the prefix that covers it changes.
	for _, vip := range c.add {
		if err := ctx.Err(); err != nil {
			return err
		}
		errs = append(errs, k.count("add local route", vip, k.handle.RouteAppend(&netlink.Route{
			Dst: netipx.PrefixIPNet(vip), LinkIndex: rtnl.Loopback, Table: unix.RT_TABLE_LOCAL, Type: unix.RTN_LOCAL,
			Scope: netlink.SCOPE_HOST, Protocol: netlink.RouteProtocol(k.owner), Priority: int(k.owner),
		})))
	}
	for _, r := range c.remove {
		errs = append(errs, k.count("remove local route", r.Dst, k.handle.RouteDel(&r)))
	}
	return errors.Join(errs...)
}

func (k *Keeper) applyAddresses(want map[netip.Addr]bool) error {
	have, err := rtnl.Dump(listAddresses)
	if err != nil {
		return fmt.Errorf("list IPv6 addresses: %w", err)
	}
	var errs []error
	for _, vip := range slices.SortedFunc(maps.Keys(want), netip.Addr.Compare) {
		// An address of the operator's, on any device, serves as it is.
		if a, found := have[vip]; !found || a.ours && !a.deprecated {
			errs = append(errs, k.count("add address", vip, putAddress(vip)))
		}
	}
	for vip, a := range have {
		if a.ours && !want[vip] {
			errs = append(errs, k.count("remove address", vip, deleteAddress(vip)))
		}
	}
	return errors.Join(errs...)
}

func (k *Keeper) count(action string, vip fmt.Stringer, err error) error {
	if err != nil {
		return fmt.Errorf("%s %s: %w", action, vip, err)
	}
	k.writes++
	return nil
}

// Held returns the VIPs that the kernel routes locally for the owner.
func (k *Keeper) Held() ([]netip.Prefix, error) {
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
