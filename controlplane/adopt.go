package controlplane

import (
	"context"
	"time"

	"fairlead/internal/snapshot"
)

// adoptionTime is how long after its start a conductor takes an agent's tables for better than its own.
// By then it has made decisions that agents act on, and a latecomer's snapshot is history.
const adoptionTime = 2 * time.Minute

// wants reports whether an agent has a snapshot that the conductor's stored state had lost. The caller holds mu.
func (c *conductor) wants(id snapshot.ID) bool {
	return id.Origin != c.origin && id.Sequence > c.inherited
}

// adopt carries on from an agent's snapshot, or just from its number if it comes late.
func (c *conductor) adopt(ctx context.Context, offered *snapshot.Snapshot) error {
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
			d.overrides = offered.Overrides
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
