package nexthop

import (
	"maps"
	"net/netip"
	"slices"
	"syscall"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"
)

// interest is what a watcher's owner wants to hear about.
type interest struct {
	// destinations are in ascending order.
	destinations []netip.Addr
	neighbours   map[neighbourKey]bool
}

// routeChanges say which routes may differ now. They do not say how: only the kernel can tell which route wins.
type routeChanges struct {
	// all is set by a change of links, addresses, rules, nexthop objects or settings. Any of these can move any route,
	// and the kernel sends no event for the IPv4 routes that go with them.
	all      bool
	prefixes map[netip.Prefix]bool
}

func (c *routeChanges) any() bool { return c.all || len(c.prefixes) > 0 }

func (c *routeChanges) add(other routeChanges) {
	c.all = c.all || other.all
	if c.prefixes == nil {
		c.prefixes = map[netip.Prefix]bool{}
	}
	maps.Copy(c.prefixes, other.prefixes)
}

// changes is a digest of the kernel's events. Its size is bounded by the interest, however many events there were.
type changes struct {
	routes routeChanges
	// entries has the latest word on each neighbour.
	entries map[neighbourKey]entry
	// lost says that events are missing, so that everything must be read anew.
	lost bool
}

func (c *changes) any() bool { return c.routes.any() || len(c.entries) > 0 }

func (c *changes) lose() { c.lost, c.routes.all = true, true }

// note takes in one event. One that cannot be read counts as lost.
func (c *changes) note(event syscall.NetlinkMessage, want interest) {
	switch event.Header.Type {
	case unix.RTM_NEWROUTE, unix.RTM_DELROUTE:
		prefix, ok := routedPrefix(event.Data)
		if !ok {
			c.lose()
		} else if len(within(want.destinations, prefix)) > 0 {
			c.routes.add(routeChanges{prefixes: map[netip.Prefix]bool{prefix: true}})
		}
	case unix.RTM_NEWNEIGH, unix.RTM_DELNEIGH:
		neigh, err := netlink.NeighDeserialize(event.Data)
		if err != nil {
			c.lose()
			return
		}
		key, e := entryOf(neigh)
		if !want.neighbours[key] {
			return
		}
		if event.Header.Type == unix.RTM_DELNEIGH {
			e = entry{}
		}
		if c.entries == nil {
			c.entries = map[neighbourKey]entry{}
		}
		c.entries[key] = e
	default:
		c.routes.all = true
	}
}

// routedPrefix returns the destination of a route's message.
func routedPrefix(message []byte) (netip.Prefix, bool) {
	attrs, err := parseAttributes(message, unix.SizeofRtMsg)
	if err != nil {
		return netip.Prefix{}, false
	}
	header := nl.DeserializeRtMsg(message)
	address := attrs.address(unix.RTA_DST)
	if header.Dst_len == 0 {
		address = netip.IPv6Unspecified()
		if header.Family == unix.AF_INET {
			address = netip.IPv4Unspecified()
		}
	}
	prefix := netip.PrefixFrom(address, int(header.Dst_len))
	return prefix.Masked(), prefix.IsValid()
}

// within returns those of the sorted addresses that are in a masked prefix.
func within(sorted []netip.Addr, prefix netip.Prefix) []netip.Addr {
	first, _ := slices.BinarySearchFunc(sorted, prefix.Addr(), netip.Addr.Compare)
	end := first
	for end < len(sorted) && prefix.Contains(sorted[end]) {
		end++
	}
	return sorted[first:end]
}
