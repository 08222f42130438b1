package ebpf

import (
	"errors"
	"fmt"
	"maps"
	"slices"

	cilium "github.com/cilium/ebpf"
	"github.com/cilium/ebpf/asm"
	"github.com/cilium/ebpf/btf"

	"fairlead/ebpf/internal/abi"
	"fairlead/ebpf/internal/hook"
	"fairlead/ebpf/internal/image"
)

// program is a loaded XDP chain.
type program struct {
	programSpec
	// entry goes on the interfaces.
	entry *cilium.Program
	id    cilium.ProgramID
	// resume is the balancer alone, to which an operator's program hands packets back. It is nil without one.
	resume *cilium.Program
	slot   *image.Slot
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
	p := &program{programSpec: want}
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
		if p.resume, err = p.load(front{}, nil); err != nil {
			return nil, err
		}
		if first, err = want.operator.Call(); err != nil {
			return nil, err
		}
	}
	if p.entry, err = p.load(want.front, first); err != nil {
		return nil, err
	}
	p.id, err = hook.ProgramID(p.entry)
	return p, err
}

// load loads the balancer with other instructions in front. One program costs less than a tail call, and needs no
// program array, which the kernel would empty when the process ends.
func (p *program) load(front front, first asm.Instructions) (*cilium.Program, error) {
	spec, err := abi.LoadBalancer()
	if err != nil {
		return nil, err
	}
	options, err := image.Bind(spec, p.slot, p.counters)
	if err := errors.Join(err, spec.Variables[abi.BalancerVarFeatures].Set(p.features)); err != nil {
		return nil, fmt.Errorf("set the XDP program's constants: %w", err)
	}
	balancer := spec.Programs[abi.BalancerProgBalancer]
	balancer.Name = p.name
	if balancer.Instructions, err = front.link(spec, p.name, first, options.MapReplacements); err != nil {
		return nil, err
	}
	var loaded struct {
		Balancer *cilium.Program `ebpf:"balancer"`
	}
	if err := spec.LoadAndAssign(&loaded, options); err != nil {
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

// front is what runs around the balancer, as bpf/front.h describes. Its zero value adds no instruction.
type front struct {
	filter  *filterVersion
	capture *Capture
	// captured is the counter of the one service to capture, or 0 for all.
	captured uint32
}

// link returns a program's instructions: those of first, the balancer's, and the front's around them.
func (f front) link(spec *cilium.CollectionSpec, name string, first asm.Instructions, replacements map[string]*cilium.Map) (asm.Instructions, error) {
	const next = "chain_next"
	chain := slices.Clone(spec.Programs[abi.BalancerProgBalancer].Instructions)
	signature := btf.FuncMetadata(&chain[0]).Type
	chain[0] = btf.WithFuncMetadata(chain[0], nil)
	chain = slices.Concat(first, chain)
	if f.filter != nil {
		const kept = "filter_kept"
		_, gate := cutFunction(f.filter.link(spec, abi.BalancerProgFilterGate, replacements), next)
		gate, called := cutFunction(gate, abi.BalancerProgFilterGate)
		for i := range gate {
			if gate[i].Reference() == next {
				gate[i] = asm.Ja.Label(kept)
			}
		}
		chain[0] = chain[0].WithSymbol(kept)
		chain = slices.Concat(gate, chain, called)
	}
	if f.capture != nil {
		if err := spec.Variables[abi.BalancerVarCaptureService].Set(f.captured); err != nil {
			return nil, fmt.Errorf("set the capture's service: %w", err)
		}
		maps.Copy(replacements, f.capture.buffers.Maps)
		chain[0] = startFunction(chain[0].WithSymbol(next), next, signature)
		_, wrapper := cutFunction(spec.Programs[abi.BalancerProgCapturePacket].Instructions, next)
		chain = slices.Concat(wrapper, chain)
	}
	// A program with function records is listed under its first function's name, which must mark it as ours.
	chain[0] = startFunction(chain[0], name, signature)
	return chain, nil
}

func startFunction(first asm.Instruction, name string, signature btf.Type) asm.Instruction {
	return btf.WithFuncMetadata(first.WithSource(asm.Comment(name)), &btf.Func{Name: name, Type: signature, Linkage: btf.GlobalFunc})
}

// cutFunction returns one function of a program, and a copy of the rest.
func cutFunction(code asm.Instructions, name string) (function, rest asm.Instructions) {
	inside := false
	for i := range code {
		if start := btf.FuncMetadata(&code[i]); start != nil {
			inside = start.Name == name
		}
		if inside {
			function = append(function, code[i])
		} else {
			rest = append(rest, code[i])
		}
	}
	return function, rest
}

// wantedFront returns the front for a program with these counters.
func (b *Balancer) wantedFront(counters *image.Counters) front {
	f := front{filter: b.filter.latest, capture: b.capture}
	if b.capture != nil && b.capture.service != "" {
		var exists bool
		f.captured, exists = counters.Slots[image.Key{Service: b.capture.service}]
		if !exists {
			f.capture = nil
		}
	}
	return f
}
