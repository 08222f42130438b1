// Package hook attaches programs to interfaces so that they outlive the process, and touches no program of anyone else's.
package hook

import (
	"crypto/sha256"
	"fmt"
	"path/filepath"
	"slices"

	cilium "github.com/cilium/ebpf"
	"github.com/vishvananda/netlink"

	"fairlead/internal/host/rtnl"
)

// ProgramName returns the name that marks a program as this state directory's. The kernel keeps 15 characters, which
// leaves three for kind.
func ProgramName(kind, stateDir string) string {
	if absolute, err := filepath.Abs(stateDir); err == nil {
		stateDir = absolute
	}
	sum := sha256.Sum256([]byte(stateDir))
	return fmt.Sprintf("fl_%s_%x", kind, sum[:4])
}

// ProgramID returns the number by which the kernel knows a program.
func ProgramID(program *cilium.Program) (cilium.ProgramID, error) {
	info, err := program.Info()
	if err != nil {
		return 0, fmt.Errorf("identify a BPF program: %w", err)
	}
	id, _ := info.ID()
	return id, nil
}

// otherLinks lists the namespace's interfaces, apart from those in except.
func otherLinks(h *netlink.Handle, except []netlink.Link) ([]netlink.Link, error) {
	links, err := rtnl.Links(h)
	return slices.DeleteFunc(links, func(link netlink.Link) bool {
		return slices.ContainsFunc(except, func(l netlink.Link) bool { return l.Attrs().Index == link.Attrs().Index })
	}), err
}
