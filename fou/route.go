package fou

import (
	"net/netip"

	"github.com/vishvananda/netlink"
	"go4.org/netipx"
	"golang.org/x/sys/unix"

	"fairlead/internal/host/rtnl"
)

const (
	routeProtocol = 241
	// routeMetric is explicit because the families' defaults differ.
	routeMetric = 1
)

// hop is where a route sends its alias.
type hop struct {
	kind    int
	link    int
	gateway netip.Addr
	mtu     int
}

var (
	localHop       = hop{kind: unix.RTN_LOCAL, link: rtnl.Loopback}
	unreachableHop = hop{kind: unix.RTN_UNREACHABLE}
)

// tunnelHop leads into a device. One with no remote takes the outer destination from the gateway, for IPv6 as ::a.b.c.d.
func tunnelHop(r leg, link, mtu int) hop {
	h := hop{kind: unix.RTN_UNICAST, link: link, mtu: mtu}
	switch {
	case !r.shared():
	case r.Alias.Is4():
		h.gateway = r.Backend
	default:
		var compatible [16]byte
		copy(compatible[12:], r.Backend.AsSlice())
		h.gateway = netip.AddrFrom16(compatible)
	}
	return h
}

func (h hop) route(alias netip.Addr) *netlink.Route {
	r := &netlink.Route{
		Dst: netipx.AddrIPNet(alias), Protocol: routeProtocol, Priority: routeMetric,
		Type: h.kind, LinkIndex: h.link, MTU: h.mtu,
	}
	if h.kind == unix.RTN_LOCAL {
		r.Scope = netlink.SCOPE_HOST
	}
	if h.gateway.IsValid() {
		r.Gw, r.Flags = h.gateway.AsSlice(), int(netlink.FLAG_ONLINK)
	}
	return r
}

func readHop(r *netlink.Route) hop {
	if r.Type == unix.RTN_UNREACHABLE {
		return unreachableHop // IPv6 reports it on lo, and IPv4 on no device.
	}
	return hop{kind: r.Type, link: r.LinkIndex, gateway: address(r.Gw), mtu: r.MTU}
}
