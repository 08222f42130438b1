package decide

import (
	"net/netip"
	"slices"

	"fairlead/internal/site"
	"fairlead/internal/snapshot"
	"fairlead/internal/table"
)

// maglev takes a maglev table one step. Its columns follow from two lists, so it protects one change at a time.
func (s *step) maglev() {
	svc := &s.svc
	if s.old != nil {
		svc.Current, svc.Previous, svc.Change = s.carryList(s.old.Current), s.carryList(s.old.Previous), s.old.Change
	}
	want := s.wantedList()
	switch alive := s.without(svc.Current, func(b *snapshot.Backend) bool { return b.Down }); {
	case !s.secondHop() || len(svc.Current) == 0 || len(want) == 0:
		svc.Current = want
		s.endChange()
	case len(alive) < len(svc.Current):
		s.dropFailed(alive, want)
	default:
		s.planChange(want)
	}
	s.finishListDrains()
}

// carryList returns an old list with the aliases that its backends have now.
func (s *step) carryList(list []table.Member) []table.Member {
	var renamed map[netip.Addr]netip.Addr
	for i, was := range s.was {
		if alias := s.svc.Backends[i].Alias; was != nil && was.Alias != alias {
			if renamed == nil {
				renamed = map[netip.Addr]netip.Addr{}
			}
			renamed[was.Alias] = alias
		}
	}
	if renamed == nil {
		return list
	}
	list = slices.Clone(list)
	for i, m := range list {
		if alias, ok := renamed[m.Alias]; ok {
			list[i].Alias = alias
		}
	}
	return table.Normalize(list)
}

// wantedList returns the list that the weights ask for. With every backend draining, they serve until their deadlines.
func (s *step) wantedList() []table.Member {
	var members []table.Member
	for i, takes := range s.takers() {
		if takes {
			members = append(members, table.Member{Alias: s.svc.Backends[i].Alias, Weight: s.svc.Backends[i].Weight})
		}
	}
	if members != nil {
		return table.Normalize(members)
	}
	s.progress.Pinned = table.MaglevSize * min(1, len(s.svc.Current))
	return s.without(s.svc.Current, func(b *snapshot.Backend) bool { return b.Down || s.expired(b) })
}

// without returns a list less the backends that match, or nil if none is left.
func (s *step) without(list []table.Member, match func(*snapshot.Backend) bool) []table.Member {
	var out []netip.Addr
	for i := range s.svc.Backends {
		if b := &s.svc.Backends[i]; match(b) && listed(list, b.Alias) {
			out = append(out, b.Alias)
		}
	}
	switch len(out) {
	case len(list):
		return nil
	case 0:
		return list
	}
	return table.Normalize(slices.DeleteFunc(slices.Clone(list), func(m table.Member) bool { return slices.Contains(out, m.Alias) }))
}

func (s *step) swapped() bool {
	return s.svc.Change.Phase == snapshot.Swapped || s.svc.Change.Phase == snapshot.HandedOver
}

func (s *step) enter(phase snapshot.Phase, current, previous []table.Member) {
	s.svc.Current, s.svc.Previous = current, previous
	s.svc.Change = snapshot.Change{Phase: phase, Sequence: s.sequence, Since: s.now}
}

func (s *step) endChange() { s.svc.Previous, s.svc.Change = nil, snapshot.Change{} }

// dropFailed takes failed backends out at once, and makes no other change with it unless too few would be left.
func (s *step) dropFailed(alive, want []table.Member) {
	// Weights are rounded as a list, so what is left of one may differ from a list made afresh.
	sameBackends := slices.EqualFunc(alive, want, func(a, b table.Member) bool { return a.Alias == b.Alias })
	// Backends that restart by turns each wait to come back, which must not shrink the service to nothing.
	if 2*len(alive) < len(want) || (sameBackends && !s.reweighted()) {
		alive = want
	}
	previous := s.svc.Current
	if s.swapped() {
		// The change before is still emptying, and has far more at stake than the few buckets that shift now.
		previous = s.svc.Previous
	}
	s.enter(snapshot.Swapped, alive, previous)
	if !slices.Equal(alive, want) {
		s.progress.Held = true
	}
}

// reweighted reports whether the current list's backends have weights that it does not follow yet.
func (s *step) reweighted() bool {
	var members []table.Member
	for _, b := range s.svc.Backends {
		if listed(s.svc.Current, b.Alias) {
			members = append(members, table.Member{Alias: b.Alias, Weight: b.Weight})
		}
	}
	return !slices.Equal(table.Normalize(members), s.svc.Current)
}

func (s *step) planChange(want []table.Member) {
	svc := &s.svc
	if s.swapped() {
		s.followSwap(want)
	}
	switch {
	case slices.Equal(want, svc.Current):
		if !s.swapped() {
			s.endChange()
		}
		return
	case s.swapped():
		s.progress.Held = true
	case !slices.Equal(want, svc.Previous):
		s.enter(snapshot.Prepared, svc.Current, want)
	case s.settled(svc.Change.Sequence):
		s.enter(snapshot.Swapped, want, svc.Current)
		return
	}
	if moving := s.bucketsTo(want); s.progress.Held {
		s.progress.Pinned = moving
	} else {
		s.progress.Moving = max(1, moving)
	}
}

// followSwap takes a change from its swap to its end.
func (s *step) followSwap(want []table.Member) {
	svc := &s.svc
	for i, was := range s.was {
		if was != nil && was.Gone() && !svc.Backends[i].Gone() && listed(svc.Previous, was.Alias) {
			// Its slots were blank, so it has to be prepared again.
			svc.Change.Phase, svc.Change.Sequence = snapshot.Swapped, s.sequence
		}
	}
	switch {
	case !s.settled(svc.Change.Sequence):
	case slices.Equal(want, svc.Previous) && !slices.Equal(want, svc.Current):
		s.enter(snapshot.Swapped, want, svc.Current)
	case s.overdue():
		for i, holds := range s.holders() {
			if b := &svc.Backends[i]; holds && draining(b) && !listed(svc.Current, b.Alias) {
				b.Drain.Expired, b.Drain.Evicted = true, s.witnesses[i].connections()
			}
		}
		s.endChange()
	case !slices.Contains(s.holders(), true):
		s.endChange()
	// A UDP server need not have a socket for each flow, so there IPVS's entries know more than the redirectors.
	case svc.Protocol == site.TCP && !slices.ContainsFunc(s.witnesses, func(w witness) bool { return !w.agent }):
		svc.Change.Phase = snapshot.HandedOver
	}
}

// overdue reports whether the change has had its time, or stands in the way of a drain that has had its own.
func (s *step) overdue() bool {
	over := s.now.Sub(s.svc.Change.Since) >= s.drainDeadline()
	for i := range s.svc.Backends {
		b := &s.svc.Backends[i]
		if s.expired(b) && listed(s.svc.Current, b.Alias) {
			return true
		}
		over = over && (!draining(b) || s.expired(b) || listed(s.svc.Current, b.Alias))
	}
	return over
}

// holders says which backends may hold connections that only the previous column leads to.
func (s *step) holders() []bool {
	holds := make([]bool, len(s.svc.Backends))
	if !s.swapped() {
		return holds
	}
	var previous []uint16
	for i := range s.svc.Backends {
		b := &s.svc.Backends[i]
		if b.Drain.Done || !listed(s.svc.Previous, b.Alias) {
			continue
		}
		switch s.evidence(i, s.svc.Change.Sequence) {
		case occupied, awaited:
			holds[i] = true
		case unseen:
			holds[i] = draining(b) && s.witnesses[i].entries > 0
		case reported:
			for bucket := range s.witnesses[i].buckets {
				if previous == nil {
					_, previous = s.svc.Columns()
				}
				holds[i] = holds[i] || (bucket >= 0 && bucket < len(previous) && int(previous[bucket]) == i)
			}
		}
	}
	return holds
}

// bucketsTo counts the buckets whose current backend a list would change.
func (s *step) bucketsTo(list []table.Member) (n int) {
	to := table.Build(list)
	for bucket, member := range table.Build(s.svc.Current) {
		if s.svc.Current[member].Alias != list[to[bucket]].Alias {
			n++
		}
	}
	return n
}

// finishListDrains ends the drains of backends that neither the table nor an IPVS entry leads a connection to.
func (s *step) finishListDrains() {
	var holds []bool
	for i := range s.svc.Backends {
		b, w := &s.svc.Backends[i], &s.witnesses[i]
		if !draining(b) || listed(s.svc.Current, b.Alias) {
			continue
		}
		if b.Drain.Sequence == 0 {
			b.Drain.Sequence = s.sequence
		}
		if holds == nil {
			holds = s.holders()
		}
		switch {
		case !s.settled(b.Drain.Sequence) && !s.in.instant:
		case !holds[i] && (w.entries == 0 || !hasFlows(&s.svc.Frontend)):
			s.finishDrain(b)
		case s.expired(b):
			b.Drain.Expired, b.Drain.Evicted = true, w.connections()
			s.finishDrain(b)
		}
	}
}
