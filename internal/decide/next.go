// Package decide holds every decision of the conductor, as a pure function from one snapshot to the next.
// docs/architecture.md gives the rules and the reason for each.
package decide

import (
	"cmp"
	"slices"
	"strings"
	"time"

	"fairlead/internal/snapshot"
)

// Progress says how far a service's table is from where it is heading.
type Progress struct {
	// Moving counts the buckets that will move once agents have caught up and reported.
	Moving int `json:"moving"`
	// Pinned counts those that cannot move until a connection closes or a deadline passes.
	Pinned int `json:"pinned"`
	// Held says that a whole change waits, and Waiting for what.
	Held    bool   `json:"held,omitempty"`
	Waiting string `json:"waiting,omitempty"`
	// Unchecked says that a new backend waits for its first health check.
	Unchecked bool `json:"unchecked,omitempty"`
}

// Arrived reports whether nothing is left to do but what open connections prevent.
func (p Progress) Arrived() bool { return p.Moving == 0 && !p.Held && !p.Unchecked }

// Next returns the snapshot that follows prev, which is nil for a new site, or prev itself if nothing changes.
func Next(prev *snapshot.Snapshot, in Inputs, now time.Time) *snapshot.Snapshot {
	next, _ := Advance(prev, in, now)
	return next
}

// Advance is Next, and also gives the progress of each service by name.
func Advance(prev *snapshot.Snapshot, in Inputs, now time.Time) (*snapshot.Snapshot, map[string]Progress) {
	first := prev == nil
	if first {
		prev = &snapshot.Snapshot{}
	}
	// Times in this form compare equal after they have been stored and read back.
	now = now.Round(0).UTC()
	before := predecessors(prev, in.Spec)
	in.Overrides = liveOverrides(followRenames(in.Overrides, before, in.Spec), in.Spec, now)
	keys := in.chooseKeys(prev, before)
	next := &snapshot.Snapshot{
		ID:        snapshot.ID{Sequence: prev.Sequence + 1, Origin: in.Origin},
		Intent:    in.Intent,
		Created:   now,
		Tunnel:    in.Spec.Tunnel,
		Key:       keys.next,
		Probers:   in.Probers,
		Overrides: in.Overrides,
		Filter:    slices.Concat(in.Overrides.Rules, unexpired(in.Spec.Filter, now)),
		Services:  make([]snapshot.Service, 0, len(in.Spec.Services)),
	}
	if keys.wanted != keys.next {
		next.NextKey = keys.wanted
	}
	next.Site = cmp.Or(in.Site, prev.Site, next.SiteName())

	progress := make(map[string]Progress, len(in.Spec.Services))
	aliases := siteAliases(prev, in.Spec)
	for i := range in.Spec.Services {
		cfg := &in.Spec.Services[i]
		s := step{in: &in, now: now, sequence: next.Sequence, keys: keys, cfg: cfg, old: before[cfg.Name]}
		s.run(aliases)
		next.Services = append(next.Services, s.svc)
		progress[cfg.Name] = s.progress
	}
	slices.SortFunc(next.Services, func(a, b snapshot.Service) int { return strings.Compare(a.Name, b.Name) })

	if !first && prev.Equal(next) {
		return prev, progress
	}
	next.Reason = cmp.Or(summarize(describe(prev, next)), "settings changed")
	return next, progress
}
