package nexthop

import (
	"fmt"
	"maps"
	"net/netip"
	"time"

	"github.com/vishvananda/netlink"

	"fairlead/internal/host/rtnl"
)

// probeInterval is how often a next hop must confirm its MAC address. XDP's packets bypass the neighbour table, so
// the kernel would not ask by itself.
const probeInterval = 5 * time.Second

const (
	neighbourFixed   = netlink.NUD_PERMANENT | netlink.NUD_NOARP
	neighbourSettled = netlink.NUD_REACHABLE | netlink.NUD_STALE | netlink.NUD_DELAY
	neighbourValid   = neighbourFixed | neighbourSettled | netlink.NUD_PROBE
)

type neighbourKey struct {
	link    int
	address netip.Addr
}

type neighbour struct {
	// mac is the last one known, which outlasts a flush of the kernel's table.
	mac     [6]byte
	answers bool
	probed  time.Time
}

// neighbours are the next hops in use.
type neighbours map[neighbourKey]neighbour

// refresh makes wanted the next hops in use, reads their state and has the kernel ask after those that are due.
// The new ones have until wait is over to answer.
func (known neighbours) refresh(h *netlink.Handle, wanted []neighbourKey, wait time.Duration) error {
	keep := make(map[neighbourKey]bool, len(wanted))
	awaited := map[neighbourKey]bool{}
	for _, key := range wanted {
		keep[key] = true
		if _, met := known[key]; !met {
			known[key], awaited[key] = neighbour{probed: time.Now()}, true
		}
	}
	maps.DeleteFunc(known, func(key neighbourKey, _ neighbour) bool { return !keep[key] })

	deadline := time.Now().Add(wait)
	for pause := time.Millisecond; len(known) > 0; pause = min(2*pause, 50*time.Millisecond) {
		entries, err := readNeighbours(h)
		if err != nil {
			return err
		}
		for key := range known {
			known.update(h, key, entries[key])
		}
		maps.DeleteFunc(awaited, func(key neighbourKey, _ bool) bool { return known[key].answers })
		if len(awaited) == 0 || time.Now().After(deadline) {
			break
		}
		time.Sleep(pause)
	}
	return nil
}

// update takes in the kernel's entry, which is zero if it has none. A request that fails, as one does when a link
// has just gone, is made again by the next refresh.
func (known neighbours) update(h *netlink.Handle, key neighbourKey, entry netlink.Neigh) {
	n := known[key]
	request := &netlink.Neigh{LinkIndex: key.link, IP: key.address.AsSlice(), FlagsExt: entry.FlagsExt}
	n.answers = entry.State&neighbourValid != 0 && len(entry.HardwareAddr) == len(n.mac)
	if n.answers {
		n.mac = [6]byte(entry.HardwareAddr)
	}
	switch {
	case entry.State&(neighbourFixed|netlink.NUD_INCOMPLETE) != 0 || entry.Flags&netlink.NTF_EXT_LEARNED != 0:
	case !n.answers:
		request.Flags = netlink.NTF_USE
		_ = h.NeighSet(request)
	case entry.State&neighbourSettled != 0 && time.Since(n.probed) >= probeInterval:
		request.State, request.Flags, n.probed = netlink.NUD_PROBE, entry.Flags&netlink.NTF_ROUTER, time.Now()
		_ = h.NeighSet(request)
	}
	known[key] = n
}

func readNeighbours(h *netlink.Handle) (map[neighbourKey]netlink.Neigh, error) {
	entries := map[neighbourKey]netlink.Neigh{}
	for _, family := range []int{netlink.FAMILY_V4, netlink.FAMILY_V6} {
		list, err := rtnl.Dump(func() ([]netlink.Neigh, error) { return h.NeighList(0, family) })
		if err != nil {
			return nil, fmt.Errorf("list neighbours: %w", err)
		}
		for _, entry := range list {
			entries[neighbourKey{entry.LinkIndex, rtnl.Addr(entry.IP)}] = entry
		}
	}
	return entries, nil
}
