package backend

import (
	"maps"
	"net/netip"
	"slices"
	"time"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"fairlead/ebpf"
	"fairlead/internal/site"
	"fairlead/internal/snapshot"
)

const (
	// guardTime is how long after a listener has gone its SYNs are still passed on, and not refused. If the check covers its
	// port, balancers have long sent them elsewhere by then.
	guardTime = 10 * time.Second
	// darkGuardTime is the same for a dark service. It lets the next backend of a rolling restart be found up.
	darkGuardTime = 2 * time.Second
)

// listeners has the addresses at which the host's TCP sockets listen, by port. An unspecified one stands for its family.
type listeners map[uint16][]netip.Addr

func listListeners() (listeners, error) {
	const attrV6Only = 11 // INET_DIAG_SKV6ONLY
	all := listeners{}
	err := diagnose(unix.IPPROTO_TCP, 1<<netlink.TCP_LISTEN, func(message []byte) {
		local := parseSocket(site.TCP, message).VIP
		all[local.Port()] = include(all[local.Port()], local.Addr())
		if local.Addr() == netip.IPv6Unspecified() && attributes(message[diagSize:]).get(attrV6Only).number() == 0 {
			all[local.Port()] = include(all[local.Port()], netip.IPv4Unspecified())
		}
	})
	return all, err
}

func (l listeners) equal(o listeners) bool { return maps.EqualFunc(l, o, slices.Equal) }

// cover reports whether a SYN to any address of the prefix meets a listener.
func (l listeners) cover(to netip.Prefix, port uint16) bool {
	return slices.ContainsFunc(l[port], func(a netip.Addr) bool {
		return (a.IsUnspecified() && a.Is4() == to.Addr().Is4()) || (to.IsSingleIP() && a == to.Addr())
	})
}

// of returns the ports of a service on which, in a family, all its VIPs have a listener.
func (l listeners) of(svc *snapshot.Service) (found []ebpf.Listener) {
	for port := range l {
		if svc.Protocol != site.TCP || !hasPort(&svc.Frontend, port) {
			continue
		}
		for _, vip := range firstVIPs(svc) {
			v6 := vip.Is6()
			if !slices.ContainsFunc(svc.Addresses, func(p netip.Prefix) bool { return p.Addr().Is6() == v6 && !l.cover(p, port) }) {
				found = append(found, ebpf.Listener{Port: port, IPv6: v6})
			}
		}
	}
	return found
}

func hasPort(f *site.Frontend, port uint16) bool {
	return slices.ContainsFunc(f.Ports, func(r site.PortRange) bool { return r.Contains(port) })
}

// firstVIPs returns a service's first address in each of its families.
func firstVIPs(svc *snapshot.Service) (vips []netip.Addr) {
	for _, p := range svc.Addresses {
		if !slices.ContainsFunc(vips, func(a netip.Addr) bool { return a.Is6() == p.Addr().Is6() }) {
			vips = append(vips, p.Addr())
		}
	}
	return vips
}

// served has, for each service, the ports on which its application listens, with the zero time, or did until some time.
type served map[string]map[ebpf.Listener]time.Time

// next also reports whether a port is left that has no listener.
func (s served) next(services []*snapshot.Service, l listeners, now time.Time) (next served, waning bool) {
	next = served{}
	for _, svc := range services {
		ports, patience := map[ebpf.Listener]time.Time{}, guardTime
		if svc.Dark {
			patience = darkGuardTime
		}
		for _, port := range l.of(svc) {
			ports[port] = time.Time{}
		}
		for port, lost := range s[svc.Name] {
			if lost.IsZero() {
				lost = now
			}
			if _, listening := ports[port]; !listening && now.Sub(lost) < patience {
				ports[port], waning = lost, true
			}
		}
		next[svc.Name] = ports
	}
	return next, waning
}

func (s served) ports() map[string][]ebpf.Listener {
	all := make(map[string][]ebpf.Listener, len(s))
	order := func(l ebpf.Listener) int {
		if l.IPv6 {
			return -1 - int(l.Port)
		}
		return int(l.Port)
	}
	for service, ports := range s {
		all[service] = slices.SortedFunc(maps.Keys(ports), func(a, b ebpf.Listener) int { return order(a) - order(b) })
	}
	return all
}
