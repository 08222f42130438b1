// Package nexthop finds the way to each backend in the kernel's routes and neighbours, so that no packet has to.
package nexthop

import (
	"cmp"
	"errors"
	"fmt"
	"hash/crc32"
	"net/netip"
	"slices"
	"time"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"fairlead/internal/host/rtnl"
)

// Path is the way to a backend.
type Path struct {
	// Unreachable says why there is none. The other fields are then zero.
	Unreachable string
	Source      netip.Addr
	Local       bool
	Egress      Egress
	// MAC is the next hop's address.
	MAC [6]byte
}

// route is what the routing tables say about a backend.
type route struct {
	source netip.Addr
	local  bool
	hops   []nextHop
}

type nextHop struct {
	neighbour neighbourKey
	egress    Egress
}

// Resolver finds a balancer's paths, and keeps their next hops resolved.
type Resolver struct {
	netlink    *netlink.Handle
	sources    []netip.Addr
	neighbours neighbours
}

// NewResolver returns a resolver. For a family that has no address in sources, it takes each route's preferred one.
func NewResolver(h *netlink.Handle, sources []netip.Addr) *Resolver {
	return &Resolver{netlink: h, sources: sources, neighbours: neighbours{}}
}

// Resolve returns a path for each backend. Neighbours that it has not met before have until wait is over to answer.
func (r *Resolver) Resolve(backends []netip.Addr, self netip.Addr, links *Links, wait time.Duration) ([]Path, error) {
	paths, routes := make([]Path, len(backends)), make([]route, len(backends))
	var wanted []neighbourKey
	for i, backend := range backends {
		var err error
		if backend == self {
			routes[i] = r.localRoute(backend)
		} else if routes[i], err = r.route(backend, links); err != nil {
			paths[i].Unreachable = err.Error()
		}
		for _, hop := range routes[i].hops {
			wanted = append(wanted, hop.neighbour)
		}
	}
	if err := r.neighbours.refresh(r.netlink, wanted, wait); err != nil {
		return nil, err
	}
	for i, route := range routes {
		if route.local {
			paths[i] = Path{Source: route.source, Local: true, Egress: Egress{MTU: links.smallestMTU()}}
		} else if paths[i].Unreachable == "" {
			paths[i] = choosePath(backends[i], route, r.neighbours)
		}
	}
	return paths, nil
}

// choosePath spreads backends over a route's next hops. It prefers those that answer, and failing that keeps to one
// that once did.
func choosePath(backend netip.Addr, route route, known neighbours) Path {
	hops := slices.DeleteFunc(slices.Clone(route.hops), func(h nextHop) bool { return !known[h.neighbour].answers })
	if len(hops) == 0 {
		hops = slices.DeleteFunc(slices.Clone(route.hops), func(h nextHop) bool { return known[h.neighbour].mac == [6]byte{} })
	}
	if len(hops) == 0 {
		return Path{Unreachable: fmt.Sprintf("next hop %v does not answer", route.hops[0].neighbour.address)}
	}
	hop := hops[crc32.ChecksumIEEE(backend.AsSlice())%uint32(len(hops))]
	return Path{Source: route.source, Egress: hop.egress, MAC: known[hop.neighbour].mac}
}

func (r *Resolver) localRoute(backend netip.Addr) route {
	return route{source: cmp.Or(rtnl.SourceFor(r.sources, backend), backend), local: true}
}

func (r *Resolver) lookUp(backend netip.Addr, options netlink.RouteGetOptions) (*netlink.Route, error) {
	found, err := r.netlink.RouteGetWithOptions(backend.AsSlice(), &options)
	if err != nil && options.SrcAddr != nil {
		// The kernel routes only from its own addresses, and a tunnel's source need not be one.
		options.SrcAddr = nil
		return r.lookUp(backend, options)
	}
	if err != nil {
		return nil, fmt.Errorf("no route: %w", err)
	}
	if len(found) == 0 {
		return nil, errors.New("no route")
	}
	return &found[0], nil
}

func (r *Resolver) route(backend netip.Addr, links *Links) (route, error) {
	out := route{source: rtnl.SourceFor(r.sources, backend)}
	found, err := r.lookUp(backend, netlink.RouteGetOptions{FIBMatch: true, SrcAddr: out.source.AsSlice()})
	switch {
	case err != nil:
		return route{}, err
	case found.Type == unix.RTN_LOCAL:
		return r.localRoute(backend), nil
	case found.Type != unix.RTN_UNICAST || found.Encap != nil:
		return route{}, errors.New("its route is not a plain unicast one")
	}
	if !out.source.IsValid() {
		chosen, err := r.lookUp(backend, netlink.RouteGetOptions{})
		if err != nil {
			return route{}, err
		}
		out.source = rtnl.Addr(chosen.Src)
		if !out.source.IsValid() || out.source.IsLinkLocalUnicast() {
			return route{}, errors.New("this host has no source address of its family")
		}
	}
	out.hops, err = nextHops(backend, found, links)
	return out, err
}

// nextHops returns those of a route's next hops that the program can send to, or else the reason for one that it cannot.
func nextHops(backend netip.Addr, found *netlink.Route, links *Links) ([]nextHop, error) {
	all := found.MultiPath
	if len(all) == 0 {
		all = []*netlink.NexthopInfo{{LinkIndex: found.LinkIndex, Gw: found.Gw, Via: found.Via, Flags: found.Flags}}
	}
	var hops []nextHop
	var problem error
	for _, info := range all {
		out, err := links.egress(info.LinkIndex)
		if err == nil && info.Flags&(unix.RTNH_F_DEAD|unix.RTNH_F_LINKDOWN) != 0 && len(all) > 1 {
			err = errors.New("the links of its route are down")
		}
		if err != nil {
			problem = err
			continue
		}
		if found.MTU > 0 {
			out.MTU = min(out.MTU, found.MTU)
		}
		neighbour := backend
		if via, ok := info.Via.(*netlink.Via); ok {
			neighbour = rtnl.Addr(via.Addr)
		} else if info.Gw != nil {
			neighbour = rtnl.Addr(info.Gw)
		}
		hops = append(hops, nextHop{neighbourKey{info.LinkIndex, neighbour}, out})
	}
	if len(hops) == 0 {
		return nil, problem
	}
	return hops, nil
}

// ToPeer finds the source and the interface for a second hop, which the redirector cannot do on a host that does not
// forward. Both are zero if there is no route. The kernel resolves the neighbour.
func ToPeer(h *netlink.Handle, peer, self netip.Addr) Path {
	if peer == self {
		return Path{Local: true}
	}
	routes, err := h.RouteGet(peer.AsSlice())
	if err != nil || len(routes) == 0 {
		return Path{}
	}
	if routes[0].Type == unix.RTN_LOCAL {
		return Path{Local: true}
	}
	// Other backends know this host by that address.
	source := self
	if self.BitLen() != peer.BitLen() {
		source = rtnl.Addr(routes[0].Src)
	}
	if !source.IsValid() {
		return Path{}
	}
	return Path{Source: source, Egress: Egress{Link: routes[0].LinkIndex}}
}
