package nexthop

import (
	"maps"
	"net/netip"
	"slices"
)

// routeCache holds what the kernel last said about each destination, for as long as no event puts it in doubt.
type routeCache[T any] struct {
	// destinations are in ascending order.
	destinations []netip.Addr
	self         netip.Addr
	answers      map[netip.Addr]T
}

func (c *routeCache[T]) isFor(destinations []netip.Addr, self netip.Addr) bool {
	return c.self == self && slices.Equal(c.destinations, destinations)
}

// setDestinations keeps the answers that still apply.
func (c *routeCache[T]) setDestinations(destinations []netip.Addr, self netip.Addr) {
	if c.answers == nil || c.self != self {
		c.answers = map[netip.Addr]T{}
	}
	c.destinations, c.self = destinations, self
	maps.DeleteFunc(c.answers, func(address netip.Addr, _ T) bool { return !has(destinations, address) })
}

func has(sorted []netip.Addr, address netip.Addr) bool {
	_, found := slices.BinarySearchFunc(sorted, address, netip.Addr.Compare)
	return found
}

func (c *routeCache[T]) forget(changed routeChanges) {
	if changed.all {
		clear(c.answers)
	}
	for prefix := range changed.prefixes {
		for _, address := range within(c.destinations, prefix) {
			delete(c.answers, address)
		}
	}
}

func (c *routeCache[T]) complete() bool { return len(c.answers) == len(c.destinations) }

// fill asks for the answers that are missing. After an error, the next call goes on where this one stopped.
func (c *routeCache[T]) fill(ask func(netip.Addr) (T, error)) error {
	for _, address := range c.destinations {
		if _, known := c.answers[address]; known {
			continue
		}
		answer, err := ask(address)
		if err != nil {
			return err
		}
		c.answers[address] = answer
	}
	return nil
}
