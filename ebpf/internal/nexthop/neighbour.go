package nexthop

import (
	"fmt"
	"maps"
	"net/netip"
	"time"

	"github.com/vishvananda/netlink"

	"fairlead/internal/host/rtnl"
)

const (
	// probeInterval is how often a next hop must confirm its MAC address. XDP's packets bypass the neighbour table, so
	// the kernel would not ask by itself.
	probeInterval = 5 * time.Second
	// askInterval is the least time between requests about a next hop that does not answer.
	askInterval = time.Second
	// askEarly lets requests that are due at about the same time share one wake-up.
	askEarly = askInterval / 2
)

const (
	neighbourFixed = netlink.NUD_PERMANENT | netlink.NUD_NOARP
	neighbourValid = neighbourFixed | netlink.NUD_REACHABLE | netlink.NUD_STALE | netlink.NUD_DELAY | netlink.NUD_PROBE
	// neighbourBusy are the states that the kernel leaves by itself, with an event.
	neighbourBusy = netlink.NUD_INCOMPLETE | netlink.NUD_PROBE
)

type neighbourKey struct {
	link    int
	address netip.Addr
}

// entry is what the kernel's table has about a neighbour. It is zero if the table has nothing.
type entry struct {
	state, flags, flagsExt int
	// mac is zero unless the state is a valid one.
	mac [6]byte
}

func entryOf(n *netlink.Neigh) (neighbourKey, entry) {
	if n.Family != netlink.FAMILY_V4 && n.Family != netlink.FAMILY_V6 || n.Flags&netlink.NTF_PROXY != 0 {
		return neighbourKey{}, entry{}
	}
	e := entry{state: n.State, flags: n.Flags, flagsExt: n.FlagsExt}
	if n.State&neighbourValid != 0 && len(n.HardwareAddr) == len(e.mac) {
		e.mac = [6]byte(n.HardwareAddr)
	}
	return neighbourKey{n.LinkIndex, rtnl.Addr(n.IP)}, e
}

// isFixed reports whether someone else maintains the entry.
func (e entry) isFixed() bool {
	return e.state&neighbourFixed != 0 || e.flags&netlink.NTF_EXT_LEARNED != 0
}

// neighbour is a next hop that is in use, or may be soon.
type neighbour struct {
	entry entry
	// mac is the last one known, which outlasts a flush of the kernel's table.
	mac [6]byte
	// answers is set once the address has been confirmed. A stale entry alone may be hours old.
	answers    bool
	met, asked time.Time
}

func (n neighbour) isAnswering() bool { return n.answers }
func (n neighbour) hasMAC() bool      { return n.mac != [6]byte{} }

// with returns the neighbour as it is with this entry in the kernel's table.
func (n neighbour) with(e entry, now time.Time) neighbour {
	if n.entry.isFixed() {
		// Its owner may be replacing it, and a request of ours would make the successor an ordinary entry.
		n.asked = now
	}
	valid := e.mac != [6]byte{}
	n.entry, n.answers = e, valid && (n.answers || e.isFixed() || e.state&netlink.NUD_REACHABLE != 0)
	if valid {
		n.mac = e.mac
	}
	return n
}

// due returns when the kernel should next be made to ask after the neighbour, or false for never.
func (n neighbour) due() (time.Time, bool) {
	switch {
	case n.entry.isFixed():
		return time.Time{}, false
	case n.answers || n.entry.state&neighbourBusy != 0:
		return n.asked.Add(probeInterval), true
	}
	return n.asked.Add(askInterval), true
}

// neighbours keeps the next hops resolved.
type neighbours struct {
	netlink *netlink.Handle
	known   map[neighbourKey]neighbour
	// unread says that the kernel's table has things that no event will tell.
	unread bool
	// changed is set when a neighbour's address changes, or whether it answers. The owner clears it.
	changed bool
}

// keep makes wanted the next hops to keep resolved.
func (t *neighbours) keep(wanted map[neighbourKey]bool, now time.Time) {
	maps.DeleteFunc(t.known, func(key neighbourKey, _ neighbour) bool { return !wanted[key] })
	for key := range wanted {
		if _, met := t.known[key]; !met {
			t.known[key], t.unread = neighbour{met: now}, true
		}
	}
}

func (t *neighbours) note(entries map[neighbourKey]entry, now time.Time) {
	for key, e := range entries {
		if old, met := t.known[key]; met {
			n := old.with(e, now)
			t.known[key], t.changed = n, t.changed || n.mac != old.mac || n.answers != old.answers
		}
	}
}

// read takes in the kernel's table, if that is needed.
func (t *neighbours) read() error {
	if !t.unread || len(t.known) == 0 {
		return nil
	}
	entries := make(map[neighbourKey]entry, len(t.known))
	for key := range t.known {
		entries[key] = entry{}
	}
	for _, family := range []int{netlink.FAMILY_V4, netlink.FAMILY_V6} {
		list, err := rtnl.Dump(func() ([]netlink.Neigh, error) { return t.netlink.NeighList(0, family) })
		if err != nil {
			return fmt.Errorf("list neighbours: %w", err)
		}
		for i := range list {
			key, e := entryOf(&list[i])
			entries[key] = e
		}
	}
	t.note(entries, time.Now())
	t.unread = false
	return nil
}

// ask has the kernel ask after the neighbours that are due, and returns when the next one is. That is zero for never.
func (t *neighbours) ask(now time.Time) (next time.Time) {
	for key, n := range t.known {
		due, ok := n.due()
		if ok && due.Before(now.Add(askEarly)) {
			// The event that ends a busy state is overdue, so the state itself is in doubt.
			t.unread = t.unread || n.entry.state&neighbourBusy != 0 && !n.asked.IsZero()
			n.entry.state, n.asked = t.request(key, n.entry), now
			t.known[key] = n
			due, ok = n.due()
		}
		if ok {
			next = earlier(next, due)
		}
	}
	return next
}

// request starts a resolution or a probe, and returns the state that the entry is then in.
func (t *neighbours) request(key neighbourKey, e entry) int {
	request, state := &netlink.Neigh{LinkIndex: key.link, IP: key.address.AsSlice(), Flags: netlink.NTF_USE, FlagsExt: e.flagsExt}, netlink.NUD_INCOMPLETE
	if e.state&neighbourValid != 0 {
		state = netlink.NUD_PROBE
		request.State, request.Flags = state, e.flags&netlink.NTF_ROUTER
	}
	// A request fails when its link has just gone. It is made again when it is next due.
	if t.netlink.NeighSet(request) != nil {
		return e.state
	}
	return state
}

// awaited reports whether a neighbour that was first met since then has no address yet.
func (t *neighbours) awaited(since time.Time) bool {
	for _, n := range t.known {
		if !n.hasMAC() && !n.met.Before(since) {
			return true
		}
	}
	return false
}

// earlier returns the earlier of two times, where zero means never.
func earlier(a, b time.Time) time.Time {
	if a.IsZero() || !b.IsZero() && b.Before(a) {
		return b
	}
	return a
}
