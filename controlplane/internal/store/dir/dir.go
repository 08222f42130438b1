// Package dir keeps a lone conductor's state in its state directory.
package dir

import (
	"context"
	"log/slog"
	"path/filepath"
	"sync/atomic"

	"fairlead/controlplane/internal/store"
	"fairlead/internal/statefile"
)

// Store is a store.Store in a local directory.
type Store struct {
	path string
	log  *slog.Logger
	// leading is false between terms.
	leading atomic.Bool
}

// New returns the store in a state directory.
func New(dir string, log *slog.Logger) *Store {
	return &Store{path: filepath.Join(dir, "conductor.json"), log: log}
}

// Shared implements store.Store.
func (*Store) Shared() bool { return false }

// Lead implements store.Store. A directory has one conductor, which holds its lock.
func (d *Store) Lead(ctx context.Context, _ string) (context.Context, func(), error) {
	active, end := context.WithCancel(ctx)
	d.leading.Store(true)
	return active, func() { d.leading.Store(false); end() }, nil
}

// Leader implements store.Store.
func (d *Store) Leader(context.Context) (string, error) { return "", nil }

// Load implements store.Store.
func (d *Store) Load(context.Context) (*store.State, error) {
	return statefile.Read(d.path, func(data []byte) (*store.State, error) { return store.Decode(data, nil) }, d.log)
}

// Save implements store.Store.
func (d *Store) Save(_ context.Context, state *store.State) error {
	if !d.leading.Load() {
		return store.ErrDeposed
	}
	data, err := store.Encode(state)
	if err != nil {
		return err
	}
	return statefile.Write(d.path, data)
}
