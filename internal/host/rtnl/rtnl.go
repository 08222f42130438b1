// Package rtnl holds the routing netlink helpers that the drivers share.
package rtnl

import (
	"errors"
	"fmt"
	"net/netip"

	"github.com/vishvananda/netlink"
	"go4.org/netipx"
)

// Loopback is the index of lo in every network namespace.
const Loopback = 1

// Dump calls list again while a concurrent change interrupts the kernel's answer, a bounded number of times.
func Dump[T any](list func() (T, error)) (T, error) {
	result, err := list()
	for retries := 10; retries > 0 && errors.Is(err, netlink.ErrDumpInterrupted); retries-- {
		result, err = list()
	}
	return result, err
}

// Links returns all interfaces.
func Links(h *netlink.Handle) ([]netlink.Link, error) {
	links, err := Dump(h.LinkList)
	if err != nil {
		return nil, fmt.Errorf("list interfaces: %w", err)
	}
	return links, nil
}

// Routes returns the routes of a table, in both families, that keep selects. It never holds the others, which may be a million.
func Routes(h *netlink.Handle, table int, keep func(netip.Prefix, *netlink.Route) bool) ([]netlink.Route, error) {
	return Dump(func() ([]netlink.Route, error) {
		var routes []netlink.Route
		err := h.RouteListFilteredIter(netlink.FAMILY_ALL, &netlink.Route{Table: table}, netlink.RT_FILTER_TABLE, func(r netlink.Route) bool {
			if dst := Destination(&r); dst.IsValid() && keep(dst, &r) {
				routes = append(routes, r)
			}
			return true
		})
		return routes, err
	})
}

// Destination returns the prefix that r routes, or an invalid one if r is not an IP route.
func Destination(r *netlink.Route) netip.Prefix {
	if r.Dst == nil {
		return netip.Prefix{}
	}
	dst, _ := netipx.FromStdIPNet(r.Dst)
	return dst
}
