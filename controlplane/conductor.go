package controlplane

import (
	"context"
	"crypto/rand"
	"log/slog"
	"sync"
	"time"

	"fairlead/controlplane/internal/store"
	"fairlead/internal/api"
	"fairlead/internal/config"
	"fairlead/internal/decide"
	"fairlead/internal/snapshot"
)

// conductor gathers the inputs of decide.Next, and stores and publishes what it returns.
type conductor struct {
	store   store.Store
	log     *slog.Logger
	origin  string
	started time.Time

	mu    sync.Mutex
	state store.State
	// inherited is the sequence number of the newest snapshot that an earlier run is known to have published.
	inherited uint64
	published *publication
	agents    map[string]api.AgentStatus
	reloadErr error
	saveErr   error
}

// publication is a snapshot as agents get it.
type publication struct {
	snapshot *snapshot.Snapshot
	encode   func() ([]byte, error)
	// replaced is closed when the next one is published.
	replaced chan struct{}
}

func newConductor(ctx context.Context, servicesFile string, s store.Store, log *slog.Logger) (*conductor, error) {
	c := &conductor{store: s, log: log, origin: rand.Text()[:10], started: time.Now(), agents: map[string]api.AgentStatus{}}
	stored, err := s.Load(ctx)
	if err != nil {
		return nil, err
	}
	if stored == nil {
		return c, c.loadServices(ctx, servicesFile)
	}
	c.state, c.inherited = *stored, stored.Snapshot.Sequence
	c.publish()
	c.noteReload(c.loadServices(ctx, servicesFile))
	return c, nil
}

// loadServices makes a services file the accepted config, if it is valid.
func (c *conductor) loadServices(ctx context.Context, path string) error {
	services, err := config.LoadServices(path)
	if err != nil {
		return err
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	c.state.Config = services
	c.state.Snapshot = c.decide()
	c.commit(ctx)
	return nil
}

func (c *conductor) noteReload(err error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.reloadErr = err; err != nil {
		c.log.Error("configuration refused; the last accepted one stays in force", "cause", err)
	}
}

func (c *conductor) tick(ctx context.Context) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.saveErr != nil {
		c.commit(ctx)
	}
}

func (c *conductor) decide() *snapshot.Snapshot {
	return decide.Next(c.state.Snapshot, decide.Inputs{Config: c.state.Config, Origin: c.origin}, time.Now())
}

// commit stores the state and publishes its snapshot. A full disk does not stop the site from changing: the write
// is retried, and should the conductor restart first, it adopts the snapshot from its agents.
func (c *conductor) commit(ctx context.Context) {
	err := c.store.Save(ctx, &c.state)
	if err != nil && c.saveErr == nil {
		c.log.Error("cannot store the state", "cause", err)
	}
	c.saveErr = err
	c.publish()
}

func (c *conductor) publish() {
	s, old := c.state.Snapshot, c.published
	if old != nil {
		if old.snapshot == s {
			return
		}
		close(old.replaced)
	}
	c.published = &publication{s, sync.OnceValues(s.Encode), make(chan struct{})}
	c.log.Info("snapshot published", "sequence", s.Sequence, "reason", s.Reason)
}
