package controlplane

import (
	"context"
	"slices"
	"time"

	"fairlead/controlplane/internal/page"
	"fairlead/controlplane/internal/promload"
	"fairlead/internal/decide"
)

const (
	// cpuFloor is the mean CPU use below which it is mostly not the service's.
	cpuFloor = 0.1
	// keptRounds is how many rounds the page draws.
	keptRounds = 60
	// reportAge is how old an agent's report of its CPU use may be.
	reportAge = 5 * time.Second
)

// followLoad is the source that runs a round of load feedback at every interval.
func followLoad(ctx context.Context, c *conductor) {
	for {
		select {
		case <-ctx.Done():
			return
		case <-time.After(c.config().Round):
		}
		load, err := c.measure(ctx)
		if ctx.Err() != nil {
			return
		}
		c.noteProblem("load cannot be read, so shares stay as they are", err)
		c.mu.Lock()
		c.rounds = slices.Concat(c.rounds[max(0, len(c.rounds)+1-keptRounds):], []page.Round{{Time: time.Now(), Loads: load.Values}})
		c.mu.Unlock()
		// A failure is in status, and the next round measures anew.
		_ = c.update(ctx, func(d *draft) error { d.load = &load; return nil })
	}
}

func (c *conductor) measure(ctx context.Context) (decide.Load, error) {
	if cfg := c.config(); cfg.Prometheus != nil {
		values, err := promload.Read(ctx, cfg.Prometheus, c.current().state.Snapshot, cfg.Round)
		return decide.Load{Values: values}, err
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	return decide.Load{Values: c.roster.loads(time.Now().Add(-reportAge)), Floor: cpuFloor}, nil
}
