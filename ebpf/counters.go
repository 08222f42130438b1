package ebpf

import (
	"fmt"
	"math/bits"

	cilium "github.com/cilium/ebpf"
)

const (
	minCounters = 1 << 10
	// A service's record has 16 bits for its slot.
	maxCounters = 1 << 16
)

// counterSet is the map of bpf/counters.h. Each key keeps its slot for as long as it is in use, so that counts carry
// on across images. Like an imageSlot it cannot grow: a successor takes over its counts.
type counterSet[K comparable] struct {
	values *cilium.Map
	slots  map[K]uint32
	free   []uint32
	// carried holds what predecessors counted.
	carried map[K]Traffic
}

// newCounterSet returns a set with room for n keys and more. The fixed keys get slots 0, 1 and so on.
func newCounterSet[K comparable](fixed []K, n int) (*counterSet[K], error) {
	if n > maxCounters/2 {
		return nil, fmt.Errorf("%d counters are needed for services and backends, and the limit is %d", n, maxCounters/2)
	}
	size := min(max(1<<bits.Len(uint(2*n)), minCounters), maxCounters)
	values, err := cilium.NewMap(&cilium.MapSpec{
		Name: "counters", Type: cilium.PerCPUArray, KeySize: 4, ValueSize: uint32(len(encode(balancerCounter{}))), MaxEntries: uint32(size),
	})
	if err != nil {
		return nil, fmt.Errorf("create counters: %w", err)
	}
	c := &counterSet[K]{values: values, slots: map[K]uint32{}, carried: map[K]Traffic{}}
	for slot := range uint32(size) {
		c.free = append(c.free, slot)
	}
	c.assign(fixed)
	return c, nil
}

// bind makes a program that includes bpf/counters.h use this set.
func (c *counterSet[K]) bind(spec *cilium.CollectionSpec, replacements map[string]*cilium.Map) {
	spec.Maps["counters"].MaxEntries, replacements["counters"] = c.values.MaxEntries(), c.values
}

// assign gives each key a slot, and reports whether there was room for all.
func (c *counterSet[K]) assign(keys []K) bool {
	for _, key := range keys {
		if _, ok := c.slots[key]; ok {
			continue
		}
		if len(c.free) == 0 {
			return false
		}
		c.slots[key], c.free = c.free[0], c.free[1:]
	}
	return true
}

// retain frees the slots of all other keys. No image in use may name them.
func (c *counterSet[K]) retain(keys []K) error {
	keep := make(map[K]bool, len(keys))
	for _, key := range keys {
		keep[key] = true
	}
	for key, slot := range c.slots {
		if keep[key] {
			continue
		}
		if err := c.values.Put(slot, make([]balancerCounter, cilium.MustPossibleCPU())); err != nil {
			return fmt.Errorf("clear a counter: %w", err)
		}
		delete(c.slots, key)
		delete(c.carried, key)
		c.free = append(c.free, slot)
	}
	return nil
}

// read returns each key's count over all CPUs.
func (c *counterSet[K]) read() (map[K]Traffic, error) {
	counts := make(map[K]Traffic, len(c.slots))
	perCPU := make([]balancerCounter, cilium.MustPossibleCPU())
	for key, slot := range c.slots {
		if err := c.values.Lookup(slot, perCPU); err != nil {
			return nil, fmt.Errorf("read a counter: %w", err)
		}
		sum := c.carried[key]
		for _, one := range perCPU {
			sum.Packets += one.Packets
			sum.Bytes += one.Bytes
		}
		counts[key] = sum
	}
	return counts, nil
}

// succeed takes over the counts of a set that no program uses any more, and closes it. old may be nil.
func (c *counterSet[K]) succeed(old *counterSet[K]) error {
	if old == nil {
		return nil
	}
	defer old.close()
	counts, err := old.read()
	for key := range c.slots {
		c.carried[key] = counts[key]
	}
	return err
}

// close lets go of the set, which lasts as long as a program uses it. A nil set is closed already.
func (c *counterSet[K]) close() {
	if c != nil {
		_ = c.values.Close() // nothing is left to write
	}
}
