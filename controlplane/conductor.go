package controlplane

import (
	"context"
	"crypto/rand"
	"errors"
	"log/slog"
	"net/http"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"fairlead/controlplane/internal/page"
	"fairlead/controlplane/internal/store"
	"fairlead/internal/api"
	"fairlead/internal/config"
	"fairlead/internal/decide"
	"fairlead/internal/health"
	"fairlead/internal/site"
	"fairlead/internal/snapshot"
)

// historyLength is how many snapshots status lists.
const historyLength = 20

// conductor gathers the inputs of decide.Advance, and stores and publishes what it returns. It lives for one term as
// the active conductor.
type conductor struct {
	store store.Store
	// inside says that it runs inside an agent.
	inside  bool
	log     *slog.Logger
	origin  string
	key     site.Key
	started time.Time
	monitor *health.Monitor
	// depose ends the term.
	depose func()
	wake   chan struct{}
	// decided is when the loop last made a decision.
	decided atomic.Pointer[time.Time]

	// adopting is held until inherited covers the snapshot that is adopted, so that an older one cannot follow it. It
	// comes before writing.
	adopting sync.Mutex
	// writing is held from reading the state to publishing the next, which may wait for the store. It comes before mu.
	writing sync.Mutex
	// checked is what the monitor was last given.
	checked checked
	retired bool

	mu  sync.Mutex
	cfg *config.Conductor
	// view is replaced whole, by the holder of writing.
	view   *view
	roster roster
	// inherited is the sequence number of the newest snapshot that an earlier term is known to have published.
	inherited uint64
	published *publication
	verdicts  map[string]map[site.Membership]site.Verdict
	// labels, if set, returns those of a Kubernetes node.
	labels func(node string) map[string]string
	// rounds is replaced whole, as view is.
	rounds []page.Round
	// problems are the warnings of the conductor's parts, by part.
	problems map[string]string
}

// view is the outcome of a decision, with all that went into it.
type view struct {
	state    store.State
	inputs   decide.Inputs
	progress map[string]decide.Progress
	// unsaved says that the store lacks this state.
	unsaved bool
	// replaced is closed when there is a view with another accepted services file.
	replaced chan struct{}
}

// publication is a snapshot as agents get it.
type publication struct {
	snapshot *snapshot.Snapshot
	encode   func() ([]byte, error)
	// replaced is closed when the next one is published.
	replaced chan struct{}
}

// draft is what the next decision starts from. An edit replaces what it changes, and never writes through a pointer,
// a slice or a map.
type draft struct {
	store.State
	overrides site.Overrides
	load      *decide.Load
	// dirty says that something other than the snapshot has changed and must be stored.
	dirty bool
}

// newConductor carries on from the stored state. Unless it fails, the caller must close the monitor.
func newConductor(ctx context.Context, cfg *config.Conductor, inside bool, s store.Store, depose func(), log *slog.Logger) (*conductor, error) {
	stored, err := s.Load(ctx)
	if err != nil {
		return nil, err
	}
	c := &conductor{
		store: s, inside: inside, log: log, origin: rand.Text()[:10], started: time.Now(), monitor: health.New(log), depose: depose,
		wake: make(chan struct{}, 1), cfg: cfg, view: &view{replaced: make(chan struct{})},
		roster:   roster{timeout: cfg.AgentTimeout, inside: inside, members: map[string]*member{}},
		verdicts: map[string]map[site.Membership]site.Verdict{}, problems: map[string]string{},
	}
	_, _ = rand.Read(c.key[:]) // never fails
	if stored == nil {
		err = c.loadFile(ctx, false)
	} else {
		c.view.state, c.inherited = *stored, stored.Snapshot.Sequence
		c.roster.restore(stored.Agents, c.started)
		if err = c.update(ctx, nil); err == nil {
			c.noteReload(c.loadFile(ctx, true))
		}
	}
	if err != nil {
		c.monitor.Close()
		return nil, err
	}
	return c, nil
}

// run decides whenever an input changes, and once a second for the sake of deadlines, until ctx ends.
func (c *conductor) run(ctx context.Context) {
	tick := time.NewTicker(time.Second)
	defer tick.Stop()
	for {
		select {
		case <-ctx.Done():
			return
		case <-tick.C:
		case <-c.wake:
		case <-c.monitor.Changed():
		}
		start := time.Now()
		c.decided.Store(&start)
		_ = c.update(ctx, nil) // a failure is in status, and is retried
		// Resting for as long lets the reports of a large site pile up into one decision.
		select {
		case <-ctx.Done():
		case <-time.After(min(time.Since(start), 100*time.Millisecond)):
		}
	}
}

// retire waits for a request that is changing the state, and refuses later ones.
func (c *conductor) retire() {
	c.writing.Lock()
	defer c.writing.Unlock()
	c.retired = true
}

func (c *conductor) poke() {
	select {
	case c.wake <- struct{}{}:
	default:
	}
}

func (c *conductor) current() *view {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.view
}

func (c *conductor) config() *config.Conductor {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.cfg
}

// update is the only way in which the state changes: it runs edit, which may be nil, decides, stores and publishes.
// If it fails, nothing has changed.
func (c *conductor) update(ctx context.Context, edit func(*draft) error) error {
	c.writing.Lock()
	defer c.writing.Unlock()
	if c.retired {
		return api.Errorf(http.StatusServiceUnavailable, "this conductor is no longer the active one")
	}
	old := c.current()
	d := &draft{State: old.state, dirty: old.unsaved}
	if d.Snapshot != nil {
		d.overrides = d.Snapshot.Overrides
	}
	if edit != nil {
		if err := edit(d); err != nil {
			return err
		}
	}

	now, merged := time.Now(), old.inputs.Config
	if d.dirty || merged == nil {
		merged = merge(d.Config, d.Contributions)
	}
	c.check(merged, d.Snapshot)
	next := &view{inputs: c.inputs(d, merged, now), replaced: old.replaced}
	d.Snapshot, next.progress = decide.Advance(d.Snapshot, next.inputs, now)
	next.inputs.Load = nil
	if d.Snapshot != old.state.Snapshot {
		d.History, d.dirty = slices.Concat([]snapshot.Summary{d.Snapshot.Summary()}, d.History[:min(len(d.History), historyLength-1)]), true
	}
	next.state = d.State

	if d.dirty {
		var err error
		if next.unsaved, err = c.save(ctx, &next.state); err != nil {
			return err
		}
	}
	c.publish(next)
	return nil
}

func (c *conductor) inputs(d *draft, merged *site.Spec, now time.Time) decide.Inputs {
	in := decide.Inputs{
		Config: merged, Overrides: d.overrides, Origin: c.origin, Key: c.key, Load: d.load,
		Probers: c.monitor.Probers(), Health: c.monitor.Verdicts(),
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, verdicts := range c.verdicts {
		in.Health = worstOf(in.Health, verdicts)
	}
	if d.Snapshot != nil {
		c.roster.forget(d.Snapshot, now)
		in.Settled, _ = c.roster.settled(d.Snapshot.Sequence, now)
		in.Redirectors, in.Entries, in.OnXDP = c.roster.redirectors(now), c.roster.entries(now), c.roster.fallbacks(now)
	}
	if agents := c.roster.stored(now); !slices.EqualFunc(agents, d.Agents, sameAgent) {
		d.Agents, d.dirty = agents, true
	}
	return in
}

// save stores the state. A full disk does not stop a lone conductor: the write is retried, and should the conductor
// restart first, it adopts the snapshot from its agents. One of several may publish only what it has stored, since the
// write is what proves that it is still the active one.
func (c *conductor) save(ctx context.Context, state *store.State) (unsaved bool, err error) {
	// A caller that hangs up must not leave a write half-way.
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), api.PollTime)
	defer cancel()
	err = c.store.Save(ctx, state)
	c.noteProblem("the state is not stored", err)
	if errors.Is(err, store.ErrDeposed) {
		c.depose()
	}
	if _, alone := c.store.(*store.Directory); err == nil || alone {
		return err != nil, nil
	}
	return true, api.Errorf(http.StatusServiceUnavailable, "nothing has changed, since the state cannot be stored: %v", err)
}

func (c *conductor) publish(next *view) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if next.state.Config != c.view.state.Config {
		close(next.replaced)
		next.replaced = make(chan struct{})
	}
	c.view = next
	s, old := next.state.Snapshot, c.published
	if old != nil {
		if old.snapshot == s {
			return
		}
		close(old.replaced)
	}
	c.published = &publication{s, sync.OnceValues(s.Encode), make(chan struct{})}
	c.log.Info("snapshot published", "sequence", s.Sequence, "reason", s.Reason)
	// With no agent to report it, the snapshot is settled already.
	c.poke()
}

// noteProblem sets the warning about one part of the conductor, or clears it if err is nil.
func (c *conductor) noteProblem(what string, err error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if err == nil {
		delete(c.problems, what)
		return
	}
	if c.problems[what] != err.Error() {
		c.log.Error(what, "cause", err)
	}
	c.problems[what] = err.Error()
}
