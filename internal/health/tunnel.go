package health

import (
	"context"
	"net/netip"
	"sync/atomic"
	"time"

	"fairlead/internal/site"
	"fairlead/internal/tunnelprobe"
)

// tunnel probes whether a backend decapsulates. Backends limit the ICMP errors by which they answer, so all checks of
// one share a tunnel, and an answer stands until another can be had.
type tunnel struct {
	backend netip.Addr
	// source is nil until there is a route to the backend. moved is called when it changes.
	source atomic.Pointer[netip.Addr]
	moved  func()
	// entrances counts those that are checked.
	entrances atomic.Int32
	// answered holds, for each encapsulation, when it was last found to work. Taking that is the turn to probe.
	answered map[site.Encap]chan time.Time
}

func newTunnel(backend netip.Addr, moved func()) *tunnel {
	t := &tunnel{backend: backend, moved: moved, answered: map[site.Encap]chan time.Time{}}
	for _, encap := range []site.Encap{site.FOU, site.GUE} {
		t.answered[encap] = make(chan time.Time, 1)
		t.answered[encap] <- time.Time{}
	}
	if source, err := tunnelprobe.SourceFor(backend); err == nil { // Otherwise the first probe reports it.
		t.source.Store(&source)
	}
	return t
}

func (t *tunnel) probe(ctx context.Context, via tunnelprobe.Entrance) error {
	var answered time.Time
	select {
	case answered = <-t.answered[via.Encap]:
		defer func() { t.answered[via.Encap] <- answered }()
	case <-ctx.Done():
		return ctx.Err()
	}
	if time.Since(answered) < time.Duration(t.entrances.Load())*tunnelprobe.Pace {
		return nil
	}
	source, err := tunnelprobe.SourceFor(t.backend)
	if err != nil {
		return err
	}
	if old := t.source.Swap(&source); old == nil || *old != source {
		t.moved()
	}
	sent := time.Now()
	if err := (tunnelprobe.Probe{Source: source, Backend: t.backend, Via: via}).Send(ctx); err != nil {
		return err
	}
	answered = sent
	return nil
}
