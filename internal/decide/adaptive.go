package decide

import (
	"cmp"
	"slices"

	"fairlead/internal/site"
	"fairlead/internal/snapshot"
)

// mover moves the buckets of an adaptive table towards the backends' quotas.
type mover struct {
	*step
	slots
	takes []bool
	// excess is each backend's buckets less its quota, counting those in promised as moved.
	excess []int
	// promised marks the buckets that have moved in this step, or will as soon as they are settled.
	promised []bool
	// short holds the backends that may still be below their quota, in the order in which they get a bucket.
	short []uint16
}

func (s *step) adaptive() {
	m := mover{step: s, slots: s.carrySlots(), takes: s.takers(), promised: make([]bool, s.svc.Buckets)}
	m.excess = count(m.Current, len(s.svc.Backends))
	s.followLoad(m.takes, m.excess)
	for i, quota := range quotas(s.svc.Backends, m.takes, s.svc.Buckets) {
		m.excess[i] -= quota
		if m.takes[i] {
			m.short = append(m.short, uint16(i))
		}
	}
	if s.old != nil {
		s.svc.Change = s.old.Change
	}

	m.replaceFailed()
	m.evict()
	if s.secondHop() {
		m.swap()
		m.clear()
		m.prepare()
	} else {
		m.moveAtOnce()
	}
	m.finishDrains()
	s.svc.Slots = m.Slots
}

func (m *mover) backend(i uint16) *snapshot.Backend { return &m.svc.Backends[i] }

// neediest returns the next backend that is below its quota, taking them in turn, or none.
func (m *mover) neediest() uint16 {
	for len(m.short) > 0 {
		next := m.short[0]
		if m.short = m.short[1:]; m.excess[next] < 0 {
			m.short = append(m.short, next)
			return next
		}
	}
	return none
}

// promise counts a bucket as moved.
func (m *mover) promise(bucket int, to uint16) {
	if from := m.Current[bucket]; from != none {
		m.excess[from]--
	}
	if to != none {
		m.excess[to]++
	}
	m.promised[bucket] = true
}

// move makes a backend current now.
func (m *mover) move(bucket int, current, previous uint16) {
	m.promise(bucket, current)
	m.set(bucket, current, previous, m.sequence)
}

// replaceFailed gives every bucket a healthy current backend, without waiting and without evicting a live one.
func (m *mover) replaceFailed() {
	for bucket := range m.promised {
		current, previous := m.Current[bucket], m.Previous[bucket]
		// A UDP packet would visit a dead previous backend first. TCP loses nothing there, and gains if the verdict is wrong.
		udp := m.svc.Protocol == site.UDP
		if udp && previous != none && m.backend(previous).Down {
			m.vacate(bucket)
			previous = none
		}
		if current != none && !m.backend(current).Down {
			continue
		}
		failed := current
		if udp {
			failed = none
		}
		if previous != none && !m.backend(previous).Down && (m.takes[previous] || !m.vacant(bucket)) {
			m.move(bucket, previous, failed)
		} else if next := m.neediest(); next != current {
			m.move(bucket, next, failed)
		}
	}
}

// vacant reports whether the bucket's previous slot is known to hold no connection.
func (m *mover) vacant(bucket int) bool { return m.previousOccupancy(bucket) == empty }

func (m *mover) previousOccupancy(bucket int) occupancy {
	if m.Previous[bucket] == none {
		return empty
	}
	return m.occupancy(int(m.Previous[bucket]), bucket, m.Changed[bucket])
}

// evict takes backends whose deadline has passed out of the previous slots, and unpins the buckets where they are
// current. From there the usual steps take them out, so that other backends' connections are safe.
func (m *mover) evict() {
	if !slices.ContainsFunc(m.svc.Backends, func(b snapshot.Backend) bool { return m.expired(&b) }) {
		return
	}
	anyTaker := slices.Contains(m.takes, true)
	for bucket := range m.promised {
		if previous := m.Previous[bucket]; previous != none && m.expired(m.backend(previous)) {
			m.charge(previous, bucket)
			m.vacate(bucket)
		}
		current, previous := m.Current[bucket], m.Previous[bucket]
		switch {
		case current == none || !m.expired(m.backend(current)):
		case previous != none && m.backend(previous).Down:
			m.vacate(bucket)
		case !anyTaker || (previous != none && !m.takes[previous] && !m.vacant(bucket) && m.settled(m.Changed[bucket])):
			m.charge(current, bucket)
			m.move(bucket, previous, none)
		}
	}
}

// charge notes what evicting a backend from a bucket costs.
func (m *mover) charge(backend uint16, bucket int) {
	drain, cost := &m.backend(backend).Drain, uint64(m.witnesses[backend].buckets[bucket])
	drain.Evicted += cost
	if known := m.occupancy(int(backend), bucket, m.Changed[bucket]); cost > 0 || known == occupied || known == awaited {
		drain.Expired = true
	}
}

// swap moves the buckets whose previous backend can simply become current. A balancer that lags then still reaches
// both backends, provided that it has the snapshot which put them there.
func (m *mover) swap() {
	// Backends that must lose every bucket choose first, and take any healthy partner.
	for _, leaving := range []bool{true, false} {
		for bucket := range m.promised {
			current, previous := m.Current[bucket], m.Previous[bucket]
			if previous == none || current == none || m.promised[bucket] || !m.takes[previous] || m.takes[current] == leaving {
				continue
			}
			if !leaving && (m.excess[current] <= 0 || m.excess[previous] >= 0) {
				continue
			}
			if !m.settled(m.Changed[bucket]) {
				m.promise(bucket, previous)
				m.progress.Moving++
				continue
			}
			m.move(bucket, previous, current)
			if m.svc.Hash == site.HashSession {
				m.svc.Change = snapshot.Change{Phase: snapshot.Swapped, Sequence: m.sequence, Since: m.now}
			}
		}
	}
}

// clear empties the previous slots that hold nothing and would do harm. Others stay, to make a later swap free.
func (m *mover) clear() {
	sessionsOver := m.svc.Hash == site.HashSession && m.now.Sub(m.svc.Change.Since) >= m.drainDeadline()
	for bucket := range m.promised {
		previous := m.Previous[bucket]
		if previous == none || m.promised[bucket] || (m.takes[previous] && m.svc.Protocol == site.TCP) {
			continue
		}
		known := m.previousOccupancy(bucket)
		// A stock backend would keep every UDP flow that visits it.
		stuck := m.svc.Protocol == site.UDP && !m.witnesses[previous].agent
		if known == empty || (known == unseen && (stuck || (sessionsOver && m.takes[previous]))) {
			m.vacate(bucket)
		}
	}
}

// prepare puts backends that are short of buckets into previous slots, for a later swap.
func (m *mover) prepare() {
	type candidate struct {
		bucket int
		// The lowest go first: a bucket of unknown use is a last resort, the longer unchanged the better. Of the rest,
		// the fewer connections one has, the fewer take a second hop.
		risk        uint64
		connections uint32
	}
	var candidates []candidate
	waiting := make([]int, len(m.excess))
	for bucket, current := range m.Current {
		if current == none || m.promised[bucket] || m.excess[current] <= 0 {
			continue
		}
		c := candidate{bucket: bucket, connections: m.witnesses[current].buckets[bucket]}
		switch known := m.previousOccupancy(bucket); {
		case known == awaited:
			waiting[current]++
		case known == unseen && !draining(m.backend(m.Previous[bucket])):
			c.risk = 1 + m.Changed[bucket]
			candidates = append(candidates, c)
		case known == empty:
			candidates = append(candidates, c)
		}
	}
	slices.SortFunc(candidates, func(a, b candidate) int {
		return cmp.Or(cmp.Compare(a.risk, b.risk), cmp.Compare(a.connections, b.connections), cmp.Compare(a.bucket, b.bucket))
	})
	for _, c := range candidates {
		if current := m.Current[c.bucket]; m.excess[current] > 0 {
			if next := m.neediest(); next != none {
				m.promise(c.bucket, next)
				m.set(c.bucket, current, next, m.sequence)
				m.progress.Moving++
			}
		}
	}
	for i, excess := range m.excess {
		if excess > 0 {
			m.progress.Moving += min(excess, waiting[i])
			m.progress.Pinned += max(0, excess-waiting[i])
		}
	}
}

// moveAtOnce reaches the quotas in one step, for a service that has no use for previous slots.
func (m *mover) moveAtOnce() {
	for bucket := range m.promised {
		if m.Previous[bucket] != none {
			m.vacate(bucket)
		}
		if current := m.Current[bucket]; current != none && m.excess[current] > 0 {
			if next := m.neediest(); next != none {
				m.move(bucket, next, none)
			} else {
				m.progress.Pinned++
			}
		}
	}
}

func (m *mover) finishDrains() {
	if !slices.ContainsFunc(m.svc.Backends, func(b snapshot.Backend) bool { return draining(&b) }) {
		return
	}
	current, previous := count(m.Current, len(m.excess)), count(m.Previous, len(m.excess))
	for i := range m.svc.Backends {
		b := &m.svc.Backends[i]
		// QUIC connections name their backend, and need no bucket to reach it.
		named := m.svc.Hash == site.HashQUIC && !b.Down && !m.expired(b)
		if draining(b) && current[i]+previous[i] == 0 && !named {
			m.finishDrain(b)
		}
	}
}
