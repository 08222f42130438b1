// Package store keeps a conductor's state.
package store

import (
	"context"
	"errors"
	"fmt"
	"time"

	"fairlead/internal/envelope"
	"fairlead/internal/site"
	"fairlead/internal/snapshot"
)

// State is all that a conductor must not forget.
type State struct {
	// Config is the last accepted services file.
	Config   *site.Spec         `json:"config"`
	Snapshot *snapshot.Snapshot `json:"snapshot"`
	// File is the services file on disk as it was when Config was accepted.
	File File `json:"file,omitzero"`
	// Contributions are what each source of services last gave, by the source's name.
	Contributions map[string]Contribution `json:"contributions,omitempty"`
	// Agents are those that have reported, so that a new conductor waits for them.
	Agents []Agent `json:"agents,omitempty"`
	// History has the last snapshots, newest first.
	History []snapshot.Summary `json:"history,omitempty"`
}

// File tells a starting conductor whether its services file has changed.
type File struct {
	// Reader names the conductor that read it.
	Reader   string    `json:"reader"`
	Checksum string    `json:"checksum"`
	Read     time.Time `json:"read"`
}

// Contribution is what a source adds to the services file.
type Contribution struct {
	Services []site.Service `json:"services,omitempty"`
	// Backends replace those of the file's services, by service name.
	Backends map[string][]site.Backend `json:"backends,omitempty"`
}

// Agent is what is remembered of an agent.
type Agent struct {
	Name  string      `json:"name"`
	Roles []site.Role `json:"roles"`
	// Lost is when it was last heard, if it has been silent for longer than planned changes wait.
	Lost time.Time `json:"lost,omitzero"`
}

// Store is where a State is kept.
type Store interface {
	// Lead waits until this conductor is the active one, and tells others that url reaches it. The context that it
	// returns ends when that is no longer so. Load and Save are called only meanwhile; resign lets a standby take over.
	Lead(ctx context.Context, url string) (active context.Context, resign func(), err error)
	// Leader returns the URL of the active conductor, or "" while there is none.
	Leader(ctx context.Context) (string, error)
	// Load returns the stored state, or nil if there is none.
	Load(ctx context.Context) (*State, error)
	// Save replaces the stored state, wholly or not at all. Once another conductor may be active it fails with
	// ErrDeposed.
	Save(ctx context.Context, state *State) error
}

// ErrDeposed is the refusal of a write by a conductor that is no longer the active one.
var ErrDeposed = errors.New("another conductor has taken over")

var format = envelope.Format[State]{Kind: "conductor state", Version: 1}

// Encode returns the stored form of a state.
func Encode(state *State) ([]byte, error) { return format.Encode(state) }

// Decode reads what Encode wrote.
func Decode(data []byte) (*State, error) {
	state, err := format.Decode(data)
	if err != nil {
		return nil, err
	}
	return state, state.check()
}

func (state *State) check() error {
	if state.Config == nil || state.Snapshot == nil {
		return fmt.Errorf("conductor state is %w: it lacks its config or its snapshot", envelope.ErrDamaged)
	}
	return state.Snapshot.Validate()
}
