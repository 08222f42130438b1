package decide

import (
	"slices"

	"fairlead/internal/snapshot"
	"fairlead/internal/table"
)

const none = table.None

// slots is an adaptive table being edited. It copies the old snapshot's only when a bucket changes.
type slots struct {
	*snapshot.Slots
	own bool
}

// carrySlots returns the old table in terms of the new list of backends, or an empty one.
func (s *step) carrySlots() slots {
	if s.old == nil {
		blank := slices.Repeat([]uint16{none}, s.svc.Buckets)
		return slots{&snapshot.Slots{Current: blank, Previous: slices.Clone(blank), Changed: make([]uint64, len(blank))}, true}
	}
	t := slots{Slots: s.old.Slots}
	index, moved := make([]uint16, len(s.old.Backends)), false
	for i, b := range s.old.Backends {
		index[i] = none
		if j := find(s.svc.Backends, b.Address); j >= 0 {
			index[i] = uint16(j)
			moved = moved || i != j
		}
	}
	if moved {
		t.takeOver()
		for _, column := range [][]uint16{t.Current, t.Previous} {
			for bucket, backend := range column {
				if backend != none {
					column[bucket] = index[backend]
				}
			}
		}
	}
	return t
}

func (t *slots) takeOver() {
	if !t.own {
		t.Slots = &snapshot.Slots{Current: slices.Clone(t.Current), Previous: slices.Clone(t.Previous), Changed: slices.Clone(t.Changed)}
		t.own = true
	}
}

func (t *slots) set(bucket int, current, previous uint16, sequence uint64) {
	t.takeOver()
	t.Current[bucket], t.Previous[bucket], t.Changed[bucket] = current, previous, sequence
}

// vacate empties a previous slot. That sends no new connection anywhere, so reports on the bucket stay valid.
func (t *slots) vacate(bucket int) {
	t.takeOver()
	t.Previous[bucket] = none
}

// count returns how many of a column's buckets each of n backends has.
func count(column []uint16, n int) []int {
	counts := make([]int, n)
	for _, backend := range column {
		if backend != none {
			counts[backend]++
		}
	}
	return counts
}
