package agent

import (
	"context"
	"errors"
	"io/fs"
	"log/slog"
	"os"
	"path/filepath"

	"fairlead/agent/internal/dataplane"
	"fairlead/internal/config"
	"fairlead/internal/snapshot"
	"fairlead/internal/statefile"
)

// Cleanup removes all that the agent with this state directory put into the kernel, and its stored snapshot.
// It refuses while that agent runs, and leaves a conductor's state alone.
func Cleanup(ctx context.Context, stateDir string) error {
	if _, err := os.Stat(stateDir); err == nil {
		unlock, err := statefile.Lock(stateDir, "agent")
		if err != nil {
			return err
		}
		defer unlock()
	}
	if err := dataplane.Cleanup(ctx, &config.Agent{State: stateDir}, slog.Default()); err != nil {
		return err
	}
	for _, name := range []string{snapshot.File, labelsFile} {
		if err := os.Remove(filepath.Join(stateDir, name)); err != nil && !errors.Is(err, fs.ErrNotExist) {
			return err
		}
	}
	return nil
}
