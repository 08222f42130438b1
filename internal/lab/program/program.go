// Package program builds fairlead for the tests that run it.
package program

import (
	"context"
	"fmt"
	"os/exec"
	"path/filepath"
)

// Variable names the environment variable that holds the path of a fairlead which is built already.
const Variable = "FAIRLEAD_PROGRAM"

// Build builds fairlead in dir, and returns its path. The working directory must be inside the module.
func Build(ctx context.Context, dir string) (string, error) {
	path := filepath.Join(dir, "fairlead")
	// Linking is quicker without debug information. Git may refuse to describe a checkout to root.
	cmd := exec.CommandContext(ctx, "go", "build", "-ldflags=-s", "-buildvcs=false", "-o", path, "fairlead/cmd/fairlead")
	if out, err := cmd.CombinedOutput(); err != nil {
		return "", fmt.Errorf("build fairlead: %w\n%s", err, out)
	}
	return path, nil
}
