package ebpf

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strconv"
	"strings"

	cilium "github.com/cilium/ebpf"
	"github.com/cilium/ebpf/asm"
)

// An operator's program has a program array of this name, and tail-calls slot resumeSlot to go on to the balancer.
const (
	chainMapName = "fairlead_chain"
	resumeSlot   = 0
	operatorSlot = 1
)

// operatorProgram is the pinned program that runs between the drop filter and the balancer.
type operatorProgram struct {
	path    string
	program *cilium.Program
	id      cilium.ProgramID
	chain   *cilium.Map
}

// openOperator returns nil for an empty path.
func openOperator(path string) (_ *operatorProgram, err error) {
	if path == "" {
		return nil, nil
	}
	o := &operatorProgram{path: path}
	defer func() {
		if err != nil {
			o.close()
			err = fmt.Errorf("chained program %s: %w", path, err)
		}
	}()
	if o.program, err = cilium.LoadPinnedProgram(path, nil); err != nil {
		return nil, err
	}
	info, err := o.program.Info()
	if err != nil {
		return nil, err
	}
	if info.Type != cilium.XDP {
		return nil, fmt.Errorf("its type is %v, not XDP", info.Type)
	}
	o.id, _ = info.ID()
	ids, _ := info.MapIDs()
	for _, id := range ids {
		m, err := cilium.NewMapFromID(id)
		if err != nil {
			return nil, err
		}
		if info, err := m.Info(); err == nil && info.Name == chainMapName && m.Type() == cilium.ProgramArray && m.MaxEntries() > operatorSlot {
			o.chain = m
			return o, nil
		}
		_ = m.Close() // it was only read
	}
	return nil, fmt.Errorf("it uses no program array of 2 entries named %s, so it cannot hand packets back", chainMapName)
}

// call returns instructions that jump to the operator's program. Should its slot be empty, they go on to what follows.
func (o *operatorProgram) call() (asm.Instructions, error) {
	chain := asm.LoadMapPtr(asm.R2, 0)
	if err := chain.AssociateMap(o.chain); err != nil {
		return nil, err
	}
	return asm.Instructions{
		asm.Mov.Reg(asm.R6, asm.R1), chain, asm.Mov.Imm(asm.R3, operatorSlot), asm.FnTailCall.Call(), asm.Mov.Reg(asm.R1, asm.R6),
	}, nil
}

// linked reports whether the array is as link left it.
func (o *operatorProgram) linked(resume *cilium.Program) bool {
	info, err := resume.Info()
	if err != nil {
		return false
	}
	id, _ := info.ID()
	return o.holds(resumeSlot, id) && o.holds(operatorSlot, o.id)
}

func (o *operatorProgram) holds(slot uint32, want cilium.ProgramID) bool {
	var id uint32
	return o.chain.Lookup(slot, &id) == nil && cilium.ProgramID(id) == want
}

// link fills the array, and pins it beside the program: the kernel empties an array that has neither a pin nor an
// open descriptor.
func (o *operatorProgram) link(resume *cilium.Program) error {
	if err := errors.Join(o.pin(), o.chain.Put(uint32(resumeSlot), resume), o.chain.Put(uint32(operatorSlot), o.program)); err != nil {
		return fmt.Errorf("chained program %s: %w", o.path, err)
	}
	return nil
}

func (o *operatorProgram) pin() error {
	info, err := o.chain.Info()
	if err != nil {
		return err
	}
	// With its id in the name, the array of a program that is being replaced stays whole for as long as that runs.
	id, _ := info.ID()
	if err := o.chain.Pin(fmt.Sprintf("%s_%s_%d", o.path, chainMapName, id)); !errors.Is(err, fs.ErrExist) {
		return err
	}
	return nil
}

// unpinOthers removes the pins of the arrays of earlier programs at this path.
func (o *operatorProgram) unpinOthers() error {
	info, err := o.chain.Info()
	if err != nil {
		return err
	}
	id, _ := info.ID()
	entries, err := os.ReadDir(filepath.Dir(o.path))
	for _, entry := range entries {
		suffix, ours := strings.CutPrefix(entry.Name(), filepath.Base(o.path)+"_"+chainMapName+"_")
		if other, notNumber := strconv.ParseUint(suffix, 10, 32); ours && notNumber == nil && cilium.MapID(other) != id {
			err = errors.Join(err, os.Remove(filepath.Join(filepath.Dir(o.path), entry.Name())))
		}
	}
	return err
}

func (o *operatorProgram) close() {
	if o != nil {
		_, _ = o.program.Close(), o.chain.Close() // nothing is left to write
	}
}
