package agent

import (
	"context"
	"maps"
	"net/netip"
	"sync"
	"sync/atomic"
	"time"

	"fairlead/agent/internal/follow"
	"fairlead/internal/host/rtnl"
	"fairlead/internal/site"
	"fairlead/internal/tunnelprobe"
	"fairlead/internal/wait"
)

// missesNeeded is how many probes in a row must go unanswered before a backend is reported as out of reach.
const missesNeeded = 2

// prober asks the backends that the conductor has lost whether they still answer this balancer, through the tunnel. A
// holder is taken for dead only if none can reach it.
type prober struct {
	follower *follow.Follower
	sources  []netip.Addr
	// changed is called when reached has a new value.
	changed func()
	reached atomic.Pointer[map[netip.Addr]bool]
}

func (p *prober) run(ctx context.Context) {
	var misses map[netip.Addr]int
	// Backends answer by ICMP, which they limit to that pace.
	for next := time.Now(); wait.Sleep(ctx, time.Until(next)); {
		next = time.Now().Add(tunnelprobe.Pace)
		targets, s := p.follower.Receipt().Probe, p.follower.View().Snapshot
		if s == nil {
			continue
		}
		misses = p.round(ctx, targets, s.Tunnel.Ports, misses)
		reached := map[netip.Addr]bool{}
		for address, n := range misses {
			if n == 0 || n >= missesNeeded {
				reached[address] = n == 0
			}
		}
		if old := p.reached.Swap(&reached); old == nil || !maps.Equal(*old, reached) {
			p.changed()
		}
	}
}

// round probes all targets at once, and returns for each how many probes in a row it has now missed.
func (p *prober) round(ctx context.Context, targets []netip.Addr, ports site.TunnelPorts, before map[netip.Addr]int) map[netip.Addr]int {
	ctx, cancel := context.WithTimeout(ctx, tunnelprobe.Pace)
	defer cancel()
	failures := make([]error, len(targets))
	var probes sync.WaitGroup
	for i, backend := range targets {
		probes.Go(func() {
			source := rtnl.SourceFor(p.sources, backend)
			if !source.IsValid() {
				source, failures[i] = tunnelprobe.SourceFor(backend)
			}
			if failures[i] == nil {
				failures[i] = tunnelprobe.Probe{Source: source, Backend: backend, Via: tunnelprobe.EntranceOf(site.FOU, ports, backend)}.Send(ctx)
			}
		})
	}
	probes.Wait()
	misses := make(map[netip.Addr]int, len(targets))
	for i, backend := range targets {
		misses[backend] = 0
		if failures[i] != nil {
			misses[backend] = before[backend] + 1
		}
	}
	return misses
}
