// Package store keeps a conductor's state.
package store

import (
	"context"
	"fmt"

	"fairlead/internal/config"
	"fairlead/internal/snapshot"
	"fairlead/internal/statefile"
)

// State is all that a conductor must not forget.
type State struct {
	// Config is the last accepted services file.
	Config   *config.Services   `json:"config"`
	Snapshot *snapshot.Snapshot `json:"snapshot"`
}

// Store is where a State is kept.
type Store interface {
	// Load returns the stored state, or nil if there is none.
	Load(ctx context.Context) (*State, error)
	// Save replaces the stored state, wholly or not at all.
	Save(ctx context.Context, state *State) error
}

var format = statefile.Format[State]{Kind: "conductor state", Version: 1}

func decode(data []byte) (*State, error) {
	state, err := format.Decode(data)
	if err != nil {
		return nil, err
	}
	if state.Config == nil || state.Snapshot == nil {
		return nil, fmt.Errorf("conductor state is %w: it lacks its config or its snapshot", statefile.ErrDamaged)
	}
	return state, state.Snapshot.Validate()
}
