package ebpf

import (
	"errors"
	"fmt"

	cilium "github.com/cilium/ebpf"
	"github.com/cilium/ebpf/asm"

	"fairlead/ebpf/internal/abi"
	"fairlead/ebpf/internal/hook"
	"fairlead/ebpf/internal/image"
)

// program is a loaded XDP chain.
type program struct {
	// entry goes on the interfaces.
	entry *cilium.Program
	id    cilium.ProgramID
	// resume is the balancer alone, to which an operator's program hands packets back. It is nil without one.
	resume   *cilium.Program
	slot     *image.Slot
	features abi.BalancerFeature
	front    front
}

// programSpec holds what is fixed when a program is loaded.
type programSpec struct {
	name     string
	features abi.BalancerFeature
	counters *image.Counters
	front    front
	// operator may be nil.
	operator *hook.Chain
}

// loadProgram loads a chain that forwards by this image. It attaches nothing.
func loadProgram(want programSpec, tables []byte) (_ *program, err error) {
	p := &program{features: want.features, front: want.front}
	defer func() {
		if err != nil {
			p.close()
		}
	}()
	if p.slot, err = image.NewSlot(tables); err != nil {
		return nil, err
	}
	var first asm.Instructions
	if want.operator != nil {
		if p.resume, err = p.load(want, front{}, nil); err != nil {
			return nil, err
		}
		if first, err = want.operator.Call(); err != nil {
			return nil, err
		}
	}
	if p.entry, err = p.load(want, want.front, first); err != nil {
		return nil, err
	}
	p.id, err = hook.ProgramID(p.entry)
	return p, err
}

// load loads the balancer with other instructions in front. One program costs less than a tail call, and needs no
// program array, which the kernel would empty when the process ends.
func (p *program) load(want programSpec, front front, first asm.Instructions) (*cilium.Program, error) {
	spec, err := abi.LoadBalancer()
	if err != nil {
		return nil, err
	}
	options := cilium.CollectionOptions{MapReplacements: map[string]*cilium.Map{}}
	want.counters.Bind(spec, options.MapReplacements)
	if err := errors.Join(p.slot.Bind(spec, options.MapReplacements), spec.Variables[abi.BalancerVarFeatures].Set(want.features)); err != nil {
		return nil, fmt.Errorf("set the XDP program's constants: %w", err)
	}
	balancer := spec.Programs[abi.BalancerProgBalancer]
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
		p.slot.Close()
	}
}
