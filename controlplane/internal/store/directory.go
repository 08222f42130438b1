package store

import (
	"context"
	"log/slog"
	"path/filepath"

	"fairlead/internal/statefile"
)

// Directory is a Store in a local directory.
type Directory struct {
	path string
	log  *slog.Logger
}

// NewDirectory returns the store in a state directory.
func NewDirectory(dir string, log *slog.Logger) *Directory {
	return &Directory{filepath.Join(dir, "conductor.json"), log}
}

// Lead implements Store. A directory has one conductor, which holds its lock.
func (d *Directory) Lead(ctx context.Context, _ string) (context.Context, func(), error) {
	active, resign := context.WithCancel(ctx)
	return active, resign, nil
}

// Leader implements Store.
func (d *Directory) Leader(context.Context) (string, error) { return "", nil }

// Load implements Store.
func (d *Directory) Load(context.Context) (*State, error) {
	return statefile.Read(d.path, Decode, d.log)
}

// Save implements Store.
func (d *Directory) Save(_ context.Context, state *State) error {
	data, err := Encode(state)
	if err != nil {
		return err
	}
	return statefile.Write(d.path, data)
}
