// Package testlab adds to a lab what only tests need: BIRD as the router, pods, control of the router's routes, and
// logs for the report of a failure. The fairlead program does not link it.
package testlab

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"fairlead/internal/lab"
)

// Logs returns the end of what each process has printed.
func Logs(l *lab.Lab) string {
	const keep = 4 << 10
	paths, _ := filepath.Glob(filepath.Join(l.Dir, "*.log")) // the pattern is valid
	var all string
	for _, path := range paths {
		log, _ := os.ReadFile(path) // an unreadable log is shown as empty
		all += fmt.Sprintf("── %s ──\n%s", filepath.Base(path), log[max(0, len(log)-keep):])
	}
	return all
}

// CopyFiles copies the logs and configuration files to a directory that outlasts the lab.
func CopyFiles(l *lab.Lab, dir string) error {
	entries, err := os.ReadDir(l.Dir)
	errs := []error{err, os.MkdirAll(dir, 0o755)}
	for _, entry := range entries {
		if entry.Type().IsRegular() {
			data, err := os.ReadFile(filepath.Join(l.Dir, entry.Name()))
			errs = append(errs, err, os.WriteFile(filepath.Join(dir, entry.Name()), data, 0o600))
		}
	}
	return errors.Join(errs...)
}
