package controlplane

import (
	"context"
	"slices"
	"time"

	"fairlead/internal/site"
	"fairlead/internal/snapshot"
)

// adoptionTime is how long after its start a conductor takes an agent's tables for better than its own.
// By then it has made decisions that agents act on, and a latecomer's snapshot is history.
const adoptionTime = 2 * time.Minute

// offerTime is how long a conductor that starts with no state lets agents offer theirs before it gives its own tables
// to one that has none. Agents ask again more often than that.
const offerTime = time.Second

// awaitOffers holds an agent that has no snapshot back from tables and a key that an adoption may be about to replace.
func (c *conductor) awaitOffers(ctx context.Context) {
	c.mu.Lock()
	blank := c.inherited == 0 && !c.inside
	c.mu.Unlock()
	if !blank {
		return
	}
	select {
	case <-time.After(offerTime - time.Since(c.started)):
	case <-ctx.Done():
	}
	// An offer may be on its way into the store.
	c.adopting.Lock()
	defer c.adopting.Unlock()
}

// wants reports whether an agent has a snapshot that the conductor's stored state had lost. The caller holds mu.
func (c *conductor) wants(id snapshot.ID) bool {
	return id.Origin != c.origin && id.Sequence > c.inherited
}

// adopt carries on from an agent's snapshot, or just from its number if it comes late.
func (c *conductor) adopt(ctx context.Context, offered *snapshot.Snapshot) error {
	c.adopting.Lock()
	defer c.adopting.Unlock()
	now := time.Now()
	err := c.update(ctx, func(d *draft) error {
		c.mu.Lock()
		defer c.mu.Unlock()
		if !c.wants(offered.ID) {
			return nil
		}
		base := *d.Snapshot
		if now.Sub(c.started) < adoptionTime {
			base = *offered
			base.Reason = "adopted from an agent"
			since := drainsSince(d.overrides.Drains, c.started, offered.Overrides.Drains)
			d.overrides = offered.Overrides
			d.overrides.Drains = slices.Concat(d.overrides.Drains, since)
			c.roster.presume(offered, now)
			recoverCluster(d, c.cfg, offered)
		}
		base.ID = snapshot.ID{Sequence: max(d.Snapshot.Sequence, offered.Sequence) + 1, Origin: c.origin}
		base.Created = now.Round(0).UTC()
		d.Snapshot = &base
		return nil
	})
	if err == nil {
		c.mu.Lock()
		c.inherited = max(c.inherited, offered.Sequence)
		c.mu.Unlock()
	}
	return err
}

// drainsSince returns the drains that were ordered after a time, less those that are known.
func drainsSince(drains []site.Drain, since time.Time, known []site.Drain) []site.Drain {
	return slices.DeleteFunc(slices.Clone(drains), func(d site.Drain) bool {
		return d.Since.Before(since) || slices.ContainsFunc(known, func(k site.Drain) bool { return sameDrain(&d, &k) })
	})
}
