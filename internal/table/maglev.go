package table

import (
	"math/bits"
	"net/netip"
	"slices"

	"fairlead/internal/site"
)

// MaglevSize is the number of buckets in a maglev table.
const MaglevSize = site.MaglevBuckets

// MaxBackends is the most backends that a column's 16-bit entries can name.
const MaxBackends = 1<<16 - 1

const (
	offsetKey = 2654435761
	stepKey   = 2654446892

	// mh gives a destination all its turns in a row, so large weights would fill the table before the last one's turn.
	turnBits     = 6
	maxWeight    = 1<<turnBits - 1
	maxWeightSum = 1024
)

// mhHash is the scheduler's hash of a 32-bit value on a 64-bit little-endian kernel.
func mhHash(key uint64, v uint32) uint32 {
	s := newSip(key, key)
	return uint32(s.finish(4<<56 | uint64(v)))
}

// Slot returns the maglev bucket of a client's packets.
func Slot(client netip.AddrPort, hash site.Hash) int {
	v := fold(client.Addr())
	if hash != site.HashSource {
		v += uint32(client.Port())
	}
	return int(mhHash(offsetKey, v) % MaglevSize)
}

// Normalize returns the list for a maglev column: members of weight 0 left out, weights scaled to what mh handles
// well, in ascending order of alias. It does not change its argument.
func Normalize(members []Member) []Member {
	list := slices.DeleteFunc(slices.Clone(members), func(m Member) bool { return m.Weight == 0 })
	slices.SortFunc(list, func(a, b Member) int { return a.Alias.Compare(b.Alias) })
	divisor, _, _ := measure(list)
	for i := range list {
		list[i].Weight /= divisor
	}
	for {
		_, largest, sum := measure(list)
		if largest <= 1 || (largest <= maxWeight && sum <= maxWeightSum) {
			return list
		}
		for i := range list {
			list[i].Weight -= list[i].Weight / 2
		}
	}
}

func measure(list []Member) (gcd, largest uint32, sum uint64) {
	for _, m := range list {
		for b := m.Weight; b != 0; {
			gcd, b = b, gcd%b
		}
		largest = max(largest, m.Weight)
		sum += uint64(m.Weight)
	}
	return gcd, largest, sum
}

// Build returns the table that mh builds when the members, all of positive weight, are added in this order: for
// each bucket an index into the list. It is nil for an empty list.
func Build(list []Member) []uint16 {
	gcd, largest, _ := measure(list)
	if largest == 0 {
		return nil
	}
	shift := max(0, bits.Len32(largest/gcd)-turnBits)

	type cursor struct{ at, step, turns uint32 }
	cursors := make([]cursor, len(list))
	for i, m := range list {
		v := fold(m.Alias)
		cursors[i] = cursor{
			at:    mhHash(offsetKey, v) % MaglevSize,
			step:  mhHash(stepKey, v)%(MaglevSize-1) + 1,
			turns: max(1, m.Weight/gcd>>shift),
		}
	}

	column := make([]uint16, MaglevSize)
	var claimed [MaglevSize]bool
	for free := MaglevSize; ; {
		// mh fills its table newest first, so order is state.
		for i := len(cursors) - 1; i >= 0; i-- {
			c := &cursors[i]
			for range c.turns {
				for claimed[c.at] {
					if c.at += c.step; c.at >= MaglevSize {
						c.at -= MaglevSize
					}
				}
				claimed[c.at], column[c.at] = true, uint16(i)
				if free--; free == 0 {
					return column
				}
			}
		}
	}
}
