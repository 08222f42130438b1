package decide

import (
	"maps"
	"net/netip"
	"slices"
	"time"

	"fairlead/internal/site"
	"fairlead/internal/snapshot"
)

const (
	// learnTime is how long after the last sign of another balancer its connections are still expected.
	learnTime = time.Minute
	// New strays are published at most every urgentTime, since their clients wait. All other news of strays can wait
	// for leisureTime: those that have closed, and those of a service that no balancer announces.
	urgentTime  = 500 * time.Millisecond
	leisureTime = 5 * time.Second
)

// followStrays makes a holder of every backend that reports a connection which no table leads to. That heals lost state,
// and takes a VIP over from another balancer.
func (s *step) followStrays() {
	svc := &s.svc
	if svc.ListsSince == 0 || s.old == nil {
		return
	}
	kept, reported := map[netip.Addr]snapshot.BucketSet{}, map[netip.Addr]snapshot.BucketSet{}
	grown := false
	for i := range svc.Backends {
		b, e := &svc.Backends[i], &s.evidence[i]
		have := svc.Strays[b.Address]
		if s.gone[i] || (b.Weight == 0 && (!s.now.Before(b.Drain.Deadline) || s.renumbered(i))) {
			s.charged[i] = s.charged[i] || (len(have) > 0 && s.expired(b))
			continue
		}
		now := have
		if e.strays != nil {
			now = bucketSet(e.strays)
		}
		grown = grown || slices.ContainsFunc(now, func(bucket uint32) bool { _, found := slices.BinarySearch(have, bucket); return !found })
		kept[b.Address], reported[b.Address] = have, now
	}

	restaged := s.old.Stage != svc.Stage
	pause := leisureTime
	if grown && svc.Stage != site.Standby {
		pause = urgentTime
	}
	svc.Strays = nonEmpty(kept)
	due := restaged || s.now.Sub(svc.StraysAt) >= pause
	if reported = nonEmpty(reported); due && !maps.EqualFunc(svc.Strays, reported, slices.Equal) {
		svc.Strays, svc.StraysAt = reported, s.now
	}
	for i := range svc.Backends {
		if b := &svc.Backends[i]; b.Drain.Done && svc.Strays[b.Address] != nil {
			b.Drain.Done, b.Drain.Sequence = false, 0
		}
	}
	switch {
	case svc.Stage != site.Live:
		svc.LearnUntil = time.Time{}
	case restaged || (grown && due):
		svc.LearnUntil = s.now.Add(learnTime)
	case !grown && s.heardAll():
		svc.LearnUntil = time.Time{}
	}
}

// heardAll reports whether the time to learn is over, and every backend has had its say or its time.
func (s *step) heardAll() bool {
	waited := s.now.Sub(s.svc.LearnUntil)
	unheard := slices.ContainsFunc(s.evidence, func(e evidence) bool { return e.strays == nil })
	return waited >= 0 && (!unheard || waited > s.in.AgentTimeout)
}

// renumbered reports whether a backend's host is in the service under another address too, which then speaks for it.
func (s *step) renumbered(backend int) bool {
	return slices.ContainsFunc(s.svc.Backends, func(b snapshot.Backend) bool { return b.Weight > 0 && b.Name == s.svc.Backends[backend].Name })
}

func bucketSet(counts map[int]uint32) (set snapshot.BucketSet) {
	for bucket := range counts {
		if 0 <= bucket && bucket < snapshot.StrayShape.Buckets {
			set = append(set, uint32(bucket))
		}
	}
	slices.Sort(set)
	return set
}

func nonEmpty(sets map[netip.Addr]snapshot.BucketSet) map[netip.Addr]snapshot.BucketSet {
	maps.DeleteFunc(sets, func(_ netip.Addr, set snapshot.BucketSet) bool { return len(set) == 0 })
	if len(sets) == 0 {
		return nil
	}
	return sets
}
