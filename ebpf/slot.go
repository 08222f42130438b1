package ebpf

import (
	"errors"
	"fmt"
	"math/bits"

	cilium "github.com/cilium/ebpf"
	"golang.org/x/sys/unix"
)

const (
	minImageCapacity = 1 << 20
	// The verifier allows no offset of 512 MiB.
	maxImageCapacity = 1 << 28
)

// imageSlot is the map through which a program finds its image. A program is verified for one capacity, so an
// image that outgrows the slot needs a new slot and a new program.
type imageSlot struct {
	outer    *cilium.Map
	capacity int
	// held identifies the image last stored. Images are frozen, so only replacing one can alter it.
	held cilium.MapID
}

// newImageSlot returns an empty slot with room for an image of this size to grow.
func newImageSlot(size int) (*imageSlot, error) {
	if size > maxImageCapacity {
		return nil, fmt.Errorf("the tables take %d MiB, and the limit is %d", size>>20, maxImageCapacity>>20)
	}
	s := &imageSlot{capacity: min(max(1<<bits.Len(uint(size+size/4)), minImageCapacity), maxImageCapacity)}
	var err error
	if s.outer, err = cilium.NewMap(s.outerSpec()); err != nil {
		return nil, fmt.Errorf("create the map of images: %w", err)
	}
	return s, nil
}

func (s *imageSlot) outerSpec() *cilium.MapSpec {
	return &cilium.MapSpec{Name: "images", Type: cilium.ArrayOfMaps, KeySize: 4, ValueSize: 4, MaxEntries: 1, InnerMap: s.innerSpec()}
}

func (s *imageSlot) innerSpec() *cilium.MapSpec {
	return &cilium.MapSpec{
		Name: "image", Type: cilium.Array, KeySize: 4, MaxEntries: 1, Flags: unix.BPF_F_MMAPABLE,
		ValueSize: uint32(s.capacity) + uint32(balancerImageLimitIMAGE_SLACK),
	}
}

// bind makes a program that includes bpf/image.h use this slot.
func (s *imageSlot) bind(spec *cilium.CollectionSpec, replacements map[string]*cilium.Map) error {
	spec.Maps["images"], replacements["images"] = s.outerSpec(), s.outer
	return spec.Variables["image_mask"].Set(uint32(s.capacity - 1))
}

func (s *imageSlot) fits(image []byte) bool { return len(image) <= s.capacity }

// store swaps the image in. The kernel returns only once no packet reads the old one.
func (s *imageSlot) store(image []byte) error {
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
	if err := s.outer.Put(uint32(0), inner); err != nil {
		return fmt.Errorf("swap images: %w", err)
	}
	s.held, _ = info.ID()
	return nil
}

// intact reports whether the slot still holds the image last stored.
func (s *imageSlot) intact() bool {
	var id uint32
	return s.outer.Lookup(uint32(0), &id) == nil && cilium.MapID(id) == s.held
}

// close lets go of the slot, which lasts as long as a program uses it. A nil slot is closed already.
func (s *imageSlot) close() {
	if s != nil {
		_ = s.outer.Close() // nothing is left to write
	}
}
