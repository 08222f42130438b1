package ebpf

import (
	"errors"
	"fmt"

	cilium "github.com/cilium/ebpf"
	"github.com/cilium/ebpf/asm"
)

// program is a loaded XDP chain.
type program struct {
	// entry goes on the interfaces.
	entry *cilium.Program
	id    cilium.ProgramID
	// resume is the balancer alone, to which an operator's program hands packets back. It is nil without one.
	resume   *cilium.Program
	slot     *imageSlot
	features balancerFeature
	front    front
}

// programSpec holds what is fixed when a program is loaded.
type programSpec struct {
	name     string
	features balancerFeature
	counters *counterSet[tally]
	front    front
	// operator may be nil.
	operator *operatorProgram
}

// loadProgram loads a chain that forwards by this image. It attaches nothing.
func loadProgram(want programSpec, image []byte) (_ *program, err error) {
	p := &program{features: want.features, front: want.front}
	defer func() {
		if err != nil {
			p.close()
		}
	}()
	if p.slot, err = newImageSlot(len(image)); err != nil {
		return nil, err
	}
	if err := p.slot.store(image); err != nil {
		return nil, err
	}
	var first asm.Instructions
	if want.operator != nil {
		if p.resume, err = p.load(want, front{}, nil); err != nil {
			return nil, err
		}
		if first, err = want.operator.call(); err != nil {
			return nil, err
		}
	}
	if p.entry, err = p.load(want, want.front, first); err != nil {
		return nil, err
	}
	info, err := p.entry.Info()
	if err != nil {
		return nil, fmt.Errorf("identify the XDP program: %w", err)
	}
	p.id, _ = info.ID()
	return p, nil
}

// load loads the balancer with other instructions in front. One program costs less than a tail call, and needs no
// program array, which the kernel would empty when the process ends.
func (p *program) load(want programSpec, front front, first asm.Instructions) (*cilium.Program, error) {
	spec, err := loadBalancer()
	if err != nil {
		return nil, err
	}
	options := cilium.CollectionOptions{MapReplacements: map[string]*cilium.Map{}}
	want.counters.bind(spec, options.MapReplacements)
	if err := errors.Join(p.slot.bind(spec, options.MapReplacements), spec.Variables[balancerVarFeatures].Set(want.features)); err != nil {
		return nil, fmt.Errorf("set the XDP program's constants: %w", err)
	}
	balancer := spec.Programs[balancerProgBalancer]
	balancer.Name = want.name
	if balancer.Instructions, err = front.link(spec, want.name, first, options.MapReplacements); err != nil {
		return nil, err
	}
	var loaded struct {
		Balancer *cilium.Program `ebpf:"balancer"`
	}
	if err := spec.LoadAndAssign(&loaded, &options); err != nil {
		return nil, fmt.Errorf("load the XDP program: %w", err)
	}
	return loaded.Balancer, nil
}

// close lets go of the program, which lasts as long as an interface holds it. A nil program is closed already.
func (p *program) close() {
	if p != nil {
		_, _ = p.entry.Close(), p.resume.Close() // nothing is left to write
		p.slot.close()
	}
}
