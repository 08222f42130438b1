package ebpf

import (
	"crypto/sha256"
	"fmt"
	"path/filepath"
)

// ownedName returns the name that marks a program as this state directory's. The kernel keeps 15 characters, which
// leaves three for kind.
func ownedName(kind, stateDir string) string {
	if absolute, err := filepath.Abs(stateDir); err == nil {
		stateDir = absolute
	}
	sum := sha256.Sum256([]byte(stateDir))
	return fmt.Sprintf("fl_%s_%x", kind, sum[:4])
}
