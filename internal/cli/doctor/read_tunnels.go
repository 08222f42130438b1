package doctor

import (
	"context"
	"errors"
	"net"
	"net/netip"
	"os"
	"slices"
	"syscall"

	"github.com/vishvananda/netlink"
	"golang.org/x/sync/errgroup"

	"fairlead/internal/tunnelprobe"
)

const (
	probeAttempts  = 3
	parallelProbes = 128
)

// tunnelFacts is a tunnel to probe, and then what came of that.
type tunnelFacts struct {
	backend string
	// Size is what a full packet needs, or 0 for a host that sends no client's packets.
	tunnelprobe.Probe
	// admitted, unless nil, holds the only sources from which to probe.
	admitted []netip.Prefix

	skipped bool
	// mtu is that of the route to the backend.
	mtu int
	// err says why even a small packet fails, and largeErr why only one fails that has Size, or mtu if that is less.
	err, largeErr error
}

func probeTunnels(ctx context.Context, tunnels []tunnelFacts) []tunnelFacts {
	var group errgroup.Group
	group.SetLimit(parallelProbes)
	for i := range tunnels {
		group.Go(func() error { tunnels[i].probe(ctx); return nil })
	}
	_ = group.Wait() // Each keeps its own error.
	return tunnels
}

func (t *tunnelFacts) probe(ctx context.Context) {
	if !t.Source.IsValid() {
		if t.Source, t.err = tunnelprobe.SourceFor(t.Backend); t.err != nil {
			return
		}
	}
	if t.skipped = t.admitted != nil && !covers(t.admitted, t.Source); t.skipped {
		return
	}
	if t.mtu, t.err = routeMTU(t.Backend); t.err != nil {
		return
	}
	probe := t.Probe
	probe.Size = min(t.Size, t.mtu)
	if t.err = send(ctx, probe); probe.Size > 0 && (errors.Is(t.err, os.ErrDeadlineExceeded) || errors.Is(t.err, syscall.EMSGSIZE)) {
		probe.Size = 0
		t.largeErr, t.err = t.err, send(ctx, probe)
	}
}

func send(ctx context.Context, probe tunnelprobe.Probe) (err error) {
	for range probeAttempts {
		attempt, cancel := context.WithTimeout(ctx, tunnelprobe.Pace)
		err = probe.Send(attempt)
		cancel()
		if !errors.Is(err, os.ErrDeadlineExceeded) {
			break
		}
	}
	return err
}

// routeMTU returns the MTU that is configured for the way to an address. Balancers go by that, and not by what the
// kernel has learnt.
func routeMTU(to netip.Addr) (int, error) {
	chosen, err := netlink.RouteGet(to.AsSlice())
	if err != nil {
		return 0, err
	}
	link, err := net.InterfaceByIndex(chosen[0].LinkIndex)
	if err != nil {
		return 0, err
	}
	configured, err := netlink.RouteGetWithOptions(to.AsSlice(), &netlink.RouteGetOptions{FIBMatch: true})
	if err == nil && configured[0].MTU > 0 {
		return min(link.MTU, configured[0].MTU), nil
	}
	return link.MTU, err
}

func covers(prefixes []netip.Prefix, address netip.Addr) bool {
	return slices.ContainsFunc(prefixes, func(p netip.Prefix) bool { return p.Contains(address) })
}
