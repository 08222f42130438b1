package store

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"sync/atomic"

	"fairlead/internal/consul"
	"fairlead/internal/envelope"
)

// Consul is a Store that several conductors share.
type Consul struct {
	client    *consul.Client
	candidate *consul.Candidate
	log       *slog.Logger
	term      atomic.Pointer[consul.Term]
}

// NewConsul returns the store that a client reaches.
func NewConsul(client *consul.Client, log *slog.Logger) *Consul {
	return &Consul{client: client, candidate: client.NewCandidate(log), log: log}
}

// Lead implements Store.
func (c *Consul) Lead(ctx context.Context, url string) (context.Context, func(), error) {
	term, err := c.candidate.Lead(ctx, url)
	if err != nil {
		return nil, nil, err
	}
	c.term.Store(term)
	return term.Active, term.Resign, nil
}

// Leader implements Store.
func (c *Consul) Leader(ctx context.Context) (string, error) { return c.client.Leader(ctx) }

// Load implements Store. Damaged state counts as none, since the agents have the snapshot.
func (c *Consul) Load(ctx context.Context) (*State, error) {
	state, err := c.load(ctx)
	if errors.Is(err, envelope.ErrDamaged) {
		c.log.Error("starting without the stored state", "cause", err)
		return nil, nil
	}
	return state, deposed(err)
}

func (c *Consul) load(ctx context.Context) (*State, error) {
	s, rest, err := c.term.Load().Load(ctx)
	if err != nil || s == nil {
		return nil, err
	}
	state, err := format.Decode(rest)
	if err != nil {
		return nil, err
	}
	state.Snapshot = s
	return state, state.check()
}

// Save implements Store. The snapshot is kept apart from the rest, which agents do not read.
func (c *Consul) Save(ctx context.Context, state *State) error {
	rest := *state
	rest.Snapshot = nil
	data, err := format.Encode(&rest)
	if err != nil {
		return err
	}
	return deposed(c.term.Load().Save(ctx, state.Snapshot, data))
}

func deposed(err error) error {
	if errors.Is(err, consul.ErrDeposed) {
		return fmt.Errorf("%w, or may: %w", ErrDeposed, err)
	}
	return err
}
