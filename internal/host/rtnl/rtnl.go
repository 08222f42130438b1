// Package rtnl holds the routing netlink helpers that the drivers share.
package rtnl

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os/exec"

	"github.com/vishvananda/netlink"
	"go4.org/netipx"
	"golang.org/x/sys/unix"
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

// Links returns all interfaces. A nil handle, here and in Addresses, means the calling thread's namespace.
func Links(h *netlink.Handle) ([]netlink.Link, error) {
	links, err := Dump(cmp.Or(h, &netlink.Handle{}).LinkList)
	if err != nil {
		return nil, fmt.Errorf("list interfaces: %w", err)
	}
	return links, nil
}

// Addresses returns those of all interfaces.
func Addresses(h *netlink.Handle) (map[netip.Addr]bool, error) {
	list, err := Dump(func() ([]netlink.Addr, error) { return cmp.Or(h, &netlink.Handle{}).AddrList(nil, netlink.FAMILY_ALL) })
	if err != nil {
		return nil, fmt.Errorf("list this host's addresses: %w", err)
	}
	addresses := make(map[netip.Addr]bool, len(list))
	for _, a := range list {
		addresses[Addr(a.IP)] = true
	}
	return addresses, nil
}

// Addr converts an address from netlink, taking "any" as no address.
func Addr(ip net.IP) netip.Addr {
	if a, ok := netipx.FromStdIP(ip); ok && !a.IsUnspecified() {
		return a
	}
	return netip.Addr{}
}

// SourceFor returns the first of sources that is of the destination's family, or an invalid address.
func SourceFor(sources []netip.Addr, destination netip.Addr) netip.Addr {
	for _, source := range sources {
		if source.Is4() == destination.Is4() {
			return source
		}
	}
	return netip.Addr{}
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

// LoadFOU loads the FOU modules, which the kernel, unlike those of tunnel devices, does not load on demand.
func LoadFOU(ctx context.Context) error {
	modprobe, err := exec.LookPath("modprobe")
	if err != nil {
		modprobe = "/sbin/modprobe"
	}
	if out, err := exec.CommandContext(ctx, modprobe, "fou").CombinedOutput(); err != nil {
		return fmt.Errorf("modprobe fou: %w: %s", err, bytes.TrimSpace(out))
	}
	// A kernel without IPv6 has no fou6, and only sending over IPv6 needs it.
	_ = exec.CommandContext(ctx, modprobe, "fou6").Run()
	return nil
}

// AddrPort converts a socket's address, without its zone. It is invalid for any but IPv4 and IPv6.
func AddrPort(a unix.Sockaddr) netip.AddrPort {
	switch a := a.(type) {
	case *unix.SockaddrInet4:
		return netip.AddrPortFrom(netip.AddrFrom4(a.Addr), uint16(a.Port))
	case *unix.SockaddrInet6:
		return netip.AddrPortFrom(netip.AddrFrom16(a.Addr), uint16(a.Port))
	}
	return netip.AddrPort{}
}
