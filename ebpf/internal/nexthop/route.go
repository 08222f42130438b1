package nexthop

import (
	"cmp"
	"errors"
	"net/netip"

	"golang.org/x/sys/unix"

	"fairlead/internal/host/rtnl"
)

// route is what the routing tables say about a backend. It is local, or has next hops, or has a problem.
type route struct {
	source  netip.Addr
	local   bool
	hops    []nextHop
	problem string
}

// nextHop is one that the program can send to.
type nextHop struct {
	neighbour neighbourKey
	weight    int
	egress    Egress
}

// routeFinder makes one round of look-ups, and asks only once for what backends have in common.
type routeFinder struct {
	fib     fib
	links   *Links
	self    netip.Addr
	sources []netip.Addr
	objects map[int][]fibHop
	own     map[netip.Addr]bool
}

func (f *routeFinder) find(backend netip.Addr) (route, error) {
	source := rtnl.SourceFor(f.sources, backend)
	local := route{source: cmp.Or(source, backend), local: true}
	if backend == f.self {
		return local, nil
	}
	found, err := f.match(backend, source)
	switch {
	case err != nil:
		return route{}, err
	case found.refusal != "":
		return route{problem: "no route: " + found.refusal}, nil
	case found.kind == unix.RTN_LOCAL:
		return local, nil
	case found.kind != unix.RTN_UNICAST:
		return route{problem: "its route is not a plain unicast one"}, nil
	case !found.source.IsValid() || found.source.IsLinkLocalUnicast():
		return route{problem: "this host has no source address of its family"}, nil
	}
	if found.object != 0 {
		if found.hops, err = f.object(found.object); err != nil {
			return route{}, err
		}
	}
	return usableRoute(backend, found, f.links), nil
}

// match returns the route for packets from source or, if that is invalid, from the one that the kernel prefers.
func (f *routeFinder) match(backend, source netip.Addr) (fibRoute, error) {
	if !source.IsValid() {
		picked, err := f.fib.pick(backend, source)
		if err != nil || !picked.source.IsValid() {
			return picked, err
		}
		source = picked.source
	}
	from, err := f.routableFrom(source)
	if err != nil {
		return fibRoute{}, err
	}
	found, err := f.fib.match(backend, from)
	found.source = source
	return found, err
}

// routableFrom returns source, unless the kernel would refuse it. IPv4 is routed only from the host's own addresses, and
// a tunnel's source need not be one.
func (f *routeFinder) routableFrom(source netip.Addr) (netip.Addr, error) {
	if _, asked := f.own[source]; !asked && source.Is4() {
		found, err := f.fib.pick(source, netip.Addr{})
		if err != nil {
			return netip.Addr{}, err
		}
		f.own[source] = found.kind == unix.RTN_LOCAL
	}
	if source.Is4() && !f.own[source] {
		return netip.Addr{}, nil
	}
	return source, nil
}

func (f *routeFinder) object(id int) ([]fibHop, error) {
	hops, asked := f.objects[id]
	if asked {
		return hops, nil
	}
	hops, err := f.fib.object(id, 1)
	f.objects[id] = hops
	return hops, err
}

// usableRoute keeps the next hops that the program can send to. With none left, it gives the reason for one of the others.
func usableRoute(backend netip.Addr, found fibRoute, links *Links) route {
	out, problem := route{source: found.source}, errors.New("no route: its nexthop object is gone")
	for _, hop := range found.hops {
		egress, err := links.egress(hop.link)
		switch {
		case hop.encapsulates:
			problem = errors.New("its route has an encapsulation of its own")
		case err != nil:
			problem = err
		case len(found.hops) > 1 && (hop.dead || !links.hasCarrier(hop.link)):
			problem = errors.New("the links of its route are down")
		default:
			egress.MTU = min(egress.MTU, cmp.Or(found.mtu, egress.MTU))
			out.hops = append(out.hops, nextHop{neighbourKey{hop.link, cmp.Or(hop.gateway, backend)}, hop.weight, egress})
		}
	}
	if len(out.hops) == 0 {
		return route{problem: problem.Error()}
	}
	return out
}
