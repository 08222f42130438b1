package bgp

import (
	"crypto/sha256"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"slices"

	"github.com/vishvananda/netlink"
	"go4.org/netipx"
	"golang.org/x/sys/unix"

	"fairlead/internal/host/rtnl"
)

// addressesTowards lists the addresses of the interface that leads to the peer.
func addressesTowards(p Peer) ([]netip.Prefix, error) {
	link, err := linkTowards(p)
	if err != nil {
		return nil, fmt.Errorf("find the interface towards %v: %w", p.name(), err)
	}
	list, err := rtnl.Dump(func() ([]netlink.Addr, error) { return netlink.AddrList(link, netlink.FAMILY_ALL) })
	if err != nil {
		return nil, fmt.Errorf("list the addresses of %s: %w", link.Attrs().Name, err)
	}
	var addresses []netip.Prefix
	for _, a := range list {
		// IFA_F_SECONDARY is also IPv6's IFA_F_TEMPORARY: neither kind is there to stay.
		const unfit = unix.IFA_F_DADFAILED | unix.IFA_F_DEPRECATED | unix.IFA_F_SECONDARY
		if prefix, ok := netipx.FromStdIPNet(a.IPNet); ok && a.Flags&unfit == 0 {
			addresses = append(addresses, prefix)
		}
	}
	return addresses, nil
}

func linkTowards(p Peer) (netlink.Link, error) {
	if device := p.device(); device != "" {
		return netlink.LinkByName(device)
	}
	routes, err := netlink.RouteGetWithOptions(p.Address.AsSlice(), &netlink.RouteGetOptions{SrcAddr: net.IP(p.Source.AsSlice())})
	if err != nil {
		return nil, err
	}
	if len(routes) == 0 {
		return nil, unix.ENETUNREACH
	}
	return netlink.LinkByIndex(routes[0].LinkIndex)
}

// markUnreachable fails the kernel's neighbour entries for a router, under each of its addresses on the link. Routes with
// another next hop turn to that at once, where the kernel's own probes would take ten seconds or more. The kernel asks for
// the router again as soon as a packet needs it, so a false alarm costs nothing.
func markUnreachable(router Peer) error {
	link, err := linkTowards(router)
	if err != nil {
		return err
	}
	entries, err := rtnl.Dump(func() ([]netlink.Neigh, error) { return netlink.NeighList(link.Attrs().Index, netlink.FAMILY_ALL) })
	own := slices.IndexFunc(entries, func(n netlink.Neigh) bool { return rtnl.Addr(n.IP) == router.Address.WithZone("") })
	if err != nil || own < 0 || len(entries[own].HardwareAddr) == 0 {
		return err
	}
	const learnt = netlink.NUD_REACHABLE | netlink.NUD_STALE | netlink.NUD_DELAY | netlink.NUD_PROBE
	for _, n := range entries {
		// An entry with other flags is looked after by someone else.
		if n.State&learnt != 0 && n.Flags&^netlink.NTF_ROUTER == 0 && n.FlagsExt == 0 && slices.Equal(n.HardwareAddr, entries[own].HardwareAddr) {
			err = errors.Join(err, netlink.NeighSet(&netlink.Neigh{LinkIndex: n.LinkIndex, IP: n.IP, State: netlink.NUD_FAILED}))
		}
	}
	return err
}

// isOwn reports whether an address is this host's. As a next hop, the unspecified one stands for the session's own.
func isOwn(a netip.Addr) bool {
	if !a.IsValid() || a.IsUnspecified() {
		return a.IsValid()
	}
	routes, err := netlink.RouteGet(a.AsSlice())
	return err == nil && a.Zone() == "" && len(routes) > 0 && routes[0].Type == unix.RTN_LOCAL
}

// pickAddress returns the address that best stands for this host in a family, or
// the zero Addr. A VIP never does: every balancer has it.
func pickAddress(addresses []netip.Prefix, family Family, routes routeSet) netip.Addr {
	var lone netip.Addr
	for _, p := range addresses {
		switch a := p.Addr(); {
		case familyOf(a) != family || !a.IsGlobalUnicast() || routes.cover(a):
		case !p.IsSingleIP():
			return a // the router is more likely to reach one on a subnet
		case !lone.IsValid():
			lone = a
		}
	}
	return lone
}

func (r routeSet) cover(a netip.Addr) bool {
	for prefix := range r {
		if prefix.Contains(a) {
			return true
		}
	}
	return false
}

// nextHops has an entry for each family that can be announced.
type nextHops map[Family]netip.Addr

// chooseNextHops gives the unspecified address where the session's own will do,
// which GoBGP fills in once it is connected. Extended says that the router takes
// IPv4 routes with IPv6 next hops.
func chooseNextHops(p Peer, addresses []netip.Prefix, routes routeSet, extended bool) nextHops {
	hops := nextHops{}
	for _, family := range families {
		if a := pickAddress(addresses, family, routes); a.IsValid() {
			hops[family] = a
		}
	}
	// On an unnumbered link the router reaches our link-local address, and has no route to any other.
	unnumbered := func(family Family) bool {
		hop := hops[family]
		return !hop.IsValid() || p.Interface != "" || p.device() != "" && slices.Contains(addresses, netip.PrefixFrom(hop, hop.BitLen()))
	}
	switch {
	case p.family() == IPv4:
		hops[IPv4] = netip.IPv4Unspecified()
	case p.device() == "":
		hops[IPv6] = netip.IPv6Unspecified()
	case unnumbered(IPv6):
		// GoBGP cannot fill in an address that has a zone.
		if i := slices.IndexFunc(addresses, func(a netip.Prefix) bool { return linkLocal6(a.Addr()) }); i >= 0 {
			hops[IPv6] = addresses[i].Addr()
		}
	}
	borrows := extended && p.family() == IPv6 && unnumbered(IPv4)
	for _, hop := range p.NextHops {
		hops[familyOf(hop)] = hop.WithZone("")
		borrows = borrows && !hop.Is4()
	}
	if borrows && hops[IPv6].IsValid() {
		hops[IPv4] = hops[IPv6]
	}
	return hops
}

// deriveRouterID finds an identifier that is this host's alone and survives a restart.
func deriveRouterID(peers []Peer, routes routeSet) netip.Addr {
	seed, _ := os.Hostname() // without it the addresses still tell hosts apart
	for _, p := range peers {
		if p.Source.Is4() {
			return p.Source
		}
		addresses, _ := addressesTowards(p) // an unreachable peer has nothing to add
		if a := pickAddress(addresses, IPv4, routes); a.IsValid() {
			return a
		}
		if a := pickAddress(addresses, IPv6, routes); a.IsValid() {
			seed += " " + a.String()
		} else {
			seed += fmt.Sprint(" ", p.Source, addresses)
		}
	}
	sum := sha256.Sum256([]byte(seed))
	// Some routers refuse an identifier that could not be a unicast address.
	return netip.AddrFrom4([4]byte{1 + sum[0]%126, sum[1], sum[2], sum[3]})
}
