package controlplane

import (
	"context"
	"time"

	"fairlead/internal/snapshot"
)

// adoptionTime is how long after its start a conductor takes an agent's tables for better than its own.
// By then it has made decisions that agents act on, and a latecomer's snapshot is history.
const adoptionTime = 2 * time.Minute

// wants reports whether an agent has a snapshot that the conductor's stored state had lost.
func (c *conductor) wants(id snapshot.ID) bool {
	return id.Origin != c.origin && id.Sequence > c.inherited
}

// adopt carries on from an agent's snapshot, or just from its number if it comes late.
func (c *conductor) adopt(ctx context.Context, offered *snapshot.Snapshot) {
	if !c.wants(offered.ID) {
		return
	}
	c.inherited = offered.Sequence
	base := *c.state.Snapshot
	if time.Since(c.started) < adoptionTime {
		base = *offered
		base.Reason = "adopted from an agent"
	}
	base.ID = snapshot.ID{Sequence: max(c.state.Snapshot.Sequence, offered.Sequence) + 1, Origin: c.origin}
	base.Created = time.Now()
	c.state.Snapshot = &base
	c.state.Snapshot = c.decide()
	c.commit(ctx)
}
