package ebpf

import (
	"errors"
	"fmt"
	"slices"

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
}

// programSpec holds what is fixed when a program is loaded.
type programSpec struct {
	name     string
	features balancerFeature
	counters *counterSet[tally]
	// filter runs first. It gets the context in R1, and either exits or runs off its end with R1 as it was.
	filter asm.Instructions
	// operator may be nil.
	operator *operatorProgram
}

// loadProgram loads a chain that forwards by this image. It attaches nothing.
func loadProgram(want programSpec, image []byte) (_ *program, err error) {
	p := &program{features: want.features}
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
	first := slices.Clone(want.filter)
	if want.operator != nil {
		if p.resume, err = p.load(want, nil); err != nil {
			return nil, err
		}
		call, err := want.operator.call()
		if err != nil {
			return nil, err
		}
		first = append(first, call...)
	}
	if p.entry, err = p.load(want, first); err != nil {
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
func (p *program) load(want programSpec, first asm.Instructions) (*cilium.Program, error) {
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
	balancer.Name, balancer.Instructions = want.name, slices.Concat(first, withoutBTF(balancer.Instructions))
	var loaded balancerPrograms
	if err := spec.LoadAndAssign(&loaded, &options); err != nil {
		return nil, fmt.Errorf("load the XDP program: %w", err)
	}
	return loaded.Balancer, nil
}

// withoutBTF drops the function and line records, which must start at a program's first instruction. It also has the
// kernel report the name that marks the program as ours, and not the function's.
func withoutBTF(instructions asm.Instructions) asm.Instructions {
	bare := make(asm.Instructions, len(instructions))
	for i, ins := range instructions {
		ins.Metadata = asm.Metadata{}
		if symbol := instructions[i].Symbol(); symbol != "" {
			ins = ins.WithSymbol(symbol)
		}
		if reference := instructions[i].Reference(); reference != "" {
			ins = ins.WithReference(reference)
		}
		bare[i] = ins
	}
	return bare
}

// close lets go of the program, which lasts as long as an interface holds it. A nil program is closed already.
func (p *program) close() {
	if p != nil {
		_, _ = p.entry.Close(), p.resume.Close() // nothing is left to write
		p.slot.close()
	}
}
