package agent

import (
	"fmt"
	"net/netip"
	"slices"
	"time"

	"go4.org/netipx"

	"fairlead/agent/internal/engine"
	"fairlead/internal/snapshot"
)

// target is what the host should forward: a snapshot, and the VIPs that left earlier ones too lately for routers to
// have stopped sending their packets.
type target struct {
	snapshot *snapshot.Snapshot
	leaving  []leaving
	desired  *engine.Desired
}

// leaving is a service cut down to the VIPs that no longer have one.
type leaving struct {
	service snapshot.Service
	// until is zero while the VIPs may still be announced.
	until time.Time
}

// advance returns the target that follows t, given the newest snapshot. It shares t's desired state if that holds.
func (t target) advance(s *snapshot.Snapshot, now time.Time) target {
	kept := slices.DeleteFunc(slices.Clone(t.leaving), func(l leaving) bool { return !l.until.IsZero() && !now.Before(l.until) })
	if s == t.snapshot && len(kept) == len(t.leaving) {
		return t
	}
	if t.snapshot != nil && s != t.snapshot {
		for _, svc := range t.snapshot.Services {
			kept = append(kept, leaving{service: svc})
		}
	}

	next := target{snapshot: s, desired: &engine.Desired{
		Sequence: s.Sequence, Tunnel: s.Tunnel, Key: s.Key, Probers: s.Probers, Filter: s.Filter, Services: slices.Clone(s.Services),
	}}
	names := map[string]bool{}
	var served []netip.Prefix
	for _, svc := range s.Services {
		names[svc.Name] = true
		served = append(served, svc.Addresses...)
	}
	inUse := addressSet(served, nil)
	for _, l := range kept {
		if !slices.ContainsFunc(l.service.Addresses, func(p netip.Prefix) bool { return !inUse.ContainsPrefix(p) }) {
			continue
		}
		l.service.Addresses = addressSet(l.service.Addresses, inUse).Prefixes()
		for n, name := 1, l.service.Name; names[l.service.Name]; n++ {
			l.service.Name = fmt.Sprintf("%s~%d", name, n)
		}
		names[l.service.Name] = true
		next.leaving = append(next.leaving, l)
		next.desired.Services = append(next.desired.Services, l.service)
	}
	return next
}

// withdrawn notes that the leaving VIPs are no longer announced, so that those not yet due get this deadline.
func (t target) withdrawn(until time.Time) target {
	t.leaving = slices.Clone(t.leaving)
	for i := range t.leaving {
		if t.leaving[i].until.IsZero() {
			t.leaving[i].until = until
		}
	}
	return t
}

// due reports whether a leaving VIP has had its time.
func (t target) due(now time.Time) bool { return t.advance(t.snapshot, now).desired != t.desired }

func addressSet(prefixes []netip.Prefix, except *netipx.IPSet) *netipx.IPSet {
	var b netipx.IPSetBuilder
	for _, p := range prefixes {
		b.AddPrefix(p)
	}
	if except != nil {
		b.RemoveSet(except)
	}
	set, _ := b.IPSet() // fails only on an invalid prefix, which no snapshot has
	return set
}
