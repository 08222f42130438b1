package image

import (
	"errors"
	"fmt"
	"math/bits"

	cilium "github.com/cilium/ebpf"
	"golang.org/x/sys/unix"

	"fairlead/ebpf/internal/abi"
)

const (
	minCapacity = 1 << 20
	// MaxSize is that of the largest image, since the verifier allows no offset of 512 MiB.
	MaxSize = 1 << 28
)

// Slot is the map through which a program finds its image. A program is verified for one capacity, so an
// image that outgrows the slot needs a new slot and a new program.
type Slot struct {
	Outer    *cilium.Map
	Capacity int
	// held identifies the image last stored. Images are frozen, so only replacing one can alter it.
	held cilium.MapID
}

// Check returns an ErrFull if no program can have an image of this size with so many counters.
func Check(size, counters int) error {
	switch {
	case size > MaxSize:
		return fmt.Errorf("%w: the tables take %d MiB, and the limit is %d", ErrFull, size>>20, MaxSize>>20)
	case counters > MaxCounters:
		return fmt.Errorf("%w: services and backends need %d counters, and the limit is %d", ErrFull, counters, MaxCounters)
	}
	return nil
}

// NewSlot returns a slot that holds this image, and has room for it to grow.
func NewSlot(image []byte) (_ *Slot, err error) {
	if err := Check(len(image), 0); err != nil {
		return nil, err
	}
	s := &Slot{Capacity: min(max(1<<bits.Len(uint(len(image)+len(image)/4)), minCapacity), MaxSize)}
	if s.Outer, err = cilium.NewMap(s.outerSpec()); err != nil {
		return nil, fmt.Errorf("create the map of images: %w", err)
	}
	if err := s.Store(image); err != nil {
		s.Close()
		return nil, err
	}
	return s, nil
}

func (s *Slot) outerSpec() *cilium.MapSpec {
	return &cilium.MapSpec{Name: "images", Type: cilium.ArrayOfMaps, KeySize: 4, ValueSize: 4, MaxEntries: 1, InnerMap: s.innerSpec()}
}

func (s *Slot) innerSpec() *cilium.MapSpec {
	return &cilium.MapSpec{
		Name: "image", Type: cilium.Array, KeySize: 4, MaxEntries: 1, Flags: unix.BPF_F_MMAPABLE,
		ValueSize: uint32(s.Capacity) + uint32(abi.BalancerImageLimitIMAGE_SLACK),
	}
}

// Bind makes a program that includes bpf/image.h use this slot.
func (s *Slot) Bind(spec *cilium.CollectionSpec, replacements map[string]*cilium.Map) error {
	spec.Maps["images"], replacements["images"] = s.outerSpec(), s.Outer
	return spec.Variables["image_mask"].Set(uint32(s.Capacity - 1))
}

// Store swaps the image in. The kernel returns only once no packet reads the old one.
func (s *Slot) Store(image []byte) error {
	inner, err := cilium.NewMap(s.innerSpec())
	if err != nil {
		return fmt.Errorf("create an image: %w", err)
	}
	defer inner.Close()
	// An update would need the whole capacity twice more, here and in the kernel.
	memory, err := unix.Mmap(inner.FD(), 0, len(image), unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
	if err != nil {
		return fmt.Errorf("map an image: %w", err)
	}
	copy(memory, image)
	if err := errors.Join(unix.Munmap(memory), inner.Freeze()); err != nil {
		return fmt.Errorf("freeze an image: %w", err)
	}
	info, err := inner.Info()
	if err != nil {
		return fmt.Errorf("identify an image: %w", err)
	}
	if err := s.Outer.Put(uint32(0), inner); err != nil {
		return fmt.Errorf("swap images: %w", err)
	}
	s.held, _ = info.ID()
	return nil
}

// Intact reports whether the slot still holds the image last stored.
func (s *Slot) Intact() bool {
	var id uint32
	return s.Outer.Lookup(uint32(0), &id) == nil && cilium.MapID(id) == s.held
}

// Close lets go of the slot, which lasts as long as a program uses it. A nil slot is closed already.
func (s *Slot) Close() {
	if s != nil {
		_ = s.Outer.Close() // nothing is left to write
	}
}
