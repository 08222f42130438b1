package image

import (
	"fmt"
	"math/bits"
	"net/netip"

	cilium "github.com/cilium/ebpf"

	"fairlead/ebpf/internal/abi"
)

const (
	minSlots = 1 << 10
	// A service's record has 16 bits for its slot.
	maxSlots = 1 << 16
	// MaxCounters leaves slots for the keys of an image and for those of the one that replaces it.
	MaxCounters = maxSlots / 2
)

// Key names a counter by its only set field. Service and SecondHop are names of services.
type Key struct {
	Drop, Service, SecondHop string
	Backend                  netip.Addr
}

// Count is the value of a counter.
type Count struct{ Packets, Bytes uint64 }

// Counters is the map of bpf/counters.h. Each key keeps its slot for as long as it is in use, so that counts carry
// on across images. Like a Slot it cannot grow: a successor takes over its counts.
type Counters struct {
	values *cilium.Map
	Slots  map[Key]uint32
	free   []uint32
	// carried holds what predecessors counted.
	carried map[Key]Count
}

// NewCounters returns a set that has these keys in slots 0, 1 and so on, and room for more.
func NewCounters(keys []Key) (*Counters, error) {
	if err := Check(0, len(keys)); err != nil {
		return nil, err
	}
	size := min(max(1<<bits.Len(uint(2*len(keys))), minSlots), maxSlots)
	values, err := cilium.NewMap(&cilium.MapSpec{
		Name: "counters", Type: cilium.PerCPUArray, KeySize: 4, ValueSize: uint32(len(Encode(abi.BalancerCounter{}))), MaxEntries: uint32(size),
	})
	if err != nil {
		return nil, fmt.Errorf("create counters: %w", err)
	}
	c := &Counters{values: values, Slots: map[Key]uint32{}, carried: map[Key]Count{}}
	for slot := range uint32(size) {
		c.free = append(c.free, slot)
	}
	c.Assign(keys)
	return c, nil
}

// Bind makes a program that includes bpf/counters.h use this set.
func (c *Counters) Bind(spec *cilium.CollectionSpec, replacements map[string]*cilium.Map) {
	spec.Maps["counters"].MaxEntries, replacements["counters"] = c.values.MaxEntries(), c.values
}

// Assign gives each key a slot, and reports whether there was room for all.
func (c *Counters) Assign(keys []Key) bool {
	for _, key := range keys {
		if _, ok := c.Slots[key]; ok {
			continue
		}
		if len(c.free) == 0 {
			return false
		}
		c.Slots[key], c.free = c.free[0], c.free[1:]
	}
	return true
}

// Retain frees the slots of all other keys. No image in use may name them.
func (c *Counters) Retain(keys []Key) error {
	keep := make(map[Key]bool, len(keys))
	for _, key := range keys {
		keep[key] = true
	}
	for key, slot := range c.Slots {
		if keep[key] {
			continue
		}
		if err := c.values.Put(slot, make([]abi.BalancerCounter, cilium.MustPossibleCPU())); err != nil {
			return fmt.Errorf("clear a counter: %w", err)
		}
		delete(c.Slots, key)
		delete(c.carried, key)
		c.free = append(c.free, slot)
	}
	return nil
}

// Read returns each key's count over all CPUs.
func (c *Counters) Read() (map[Key]Count, error) {
	counts := make(map[Key]Count, len(c.Slots))
	perCPU := make([]abi.BalancerCounter, cilium.MustPossibleCPU())
	for key, slot := range c.Slots {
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

// Succeed takes over the counts of a set that no program uses any more, and closes it. old may be nil.
func (c *Counters) Succeed(old *Counters) error {
	if old == nil {
		return nil
	}
	defer old.Close()
	counts, err := old.Read()
	for key := range c.Slots {
		c.carried[key] = counts[key]
	}
	return err
}

// Close lets go of the set, which lasts as long as a program uses it. A nil set is closed already.
func (c *Counters) Close() {
	if c != nil {
		_ = c.values.Close() // nothing is left to write
	}
}
