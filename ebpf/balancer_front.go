package ebpf

import (
	"fmt"
	"slices"

	cilium "github.com/cilium/ebpf"
	"github.com/cilium/ebpf/asm"
	"github.com/cilium/ebpf/btf"

	"fairlead/ebpf/internal/abi"
	"fairlead/ebpf/internal/image"
)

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
		f.capture.bind(replacements)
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
		if f.captured, exists = counters.Slots[image.Key{Service: b.capture.service}]; !exists {
			f.capture = nil
		}
	}
	return f
}
