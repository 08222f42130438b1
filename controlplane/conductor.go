package controlplane

import (
	"context"
	"errors"
	"log/slog"
	"maps"
	"net/http"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"fairlead/controlplane/internal/page"
	"fairlead/controlplane/internal/store"
	"fairlead/controlplane/internal/traffic"
	"fairlead/internal/api"
	"fairlead/internal/api/server"
	"fairlead/internal/config"
	"fairlead/internal/decide"
	"fairlead/internal/envelope"
	"fairlead/internal/health"
	"fairlead/internal/history"
	"fairlead/internal/site"
	"fairlead/internal/snapshot"
	"fairlead/internal/view"
	"fairlead/internal/wait"
)

// historyLength is how many snapshots status lists.
const historyLength = 20

// conductor is the I/O around decide.State for one term as the active conductor. One goroutine, run, makes every
// change: it decides, stores and publishes. All others read the last outcome, or send it an edit.
type conductor struct {
	store   store.Store
	cfg     *atomic.Pointer[config.Conductor]
	log     *slog.Logger
	monitor *health.Monitor
	links   []*link
	// labels, if set, returns those of a Kubernetes node.
	labels func(node string) map[string]string
	// active ends with the term, and depose ends it.
	active context.Context
	depose func()

	edits chan edit
	wake  chan struct{}
	last  atomic.Pointer[outcome]
	// warnings holds those of the conductor's parts, as text by matter.
	warnings sync.Map
	// checked is what the monitor was last given. It belongs to run.
	checked struct {
		spec     *site.Spec
		snapshot *snapshot.Snapshot
	}

	describer server.Describer
	traffic   traffic.Meter
	// These count the reports that have come on a stream, and in a request of their own.
	streamed, posted atomic.Uint64

	// mu guards the roster, so that reports are taken in while a decision waits for the store.
	mu     sync.Mutex
	roster *decide.Roster
}

// outcome is that of a decision. It is never changed once it is published.
type outcome struct {
	decide.State
	decided time.Time
	// settledAtDecision is the number that the decision went by. Later reports may raise Settled, but a command that
	// waits for it must also see what the next decision makes of them.
	settledAtDecision uint64
	// snapshots are the last ones, newest first.
	snapshots []snapshot.Summary
	revisions history.Log
	// rounds are the last measures of load, oldest first.
	rounds []page.Round
	// unsaved says that the store may hold something else.
	unsaved bool
	// encoded has the agents' views of the snapshot, and encode returns it whole. replaced is closed when there is a newer one.
	encoded  *view.Encoded
	encode   func() ([]byte, error)
	replaced chan struct{}
}

// edit is a change to a copy of the last outcome, with which the next decision then starts.
type edit struct {
	ctx    context.Context
	change func(draft *outcome, now time.Time) error
	// lasting says that the change must not take effect unless it is stored.
	lasting bool
	done    chan error
}

// start carries on from the stored state, or begins with the services file.
func (c *conductor) start(term decide.Term) error {
	stored, err := c.store.Load(c.active)
	if err != nil {
		return err
	}
	first := &outcome{State: decide.State{Inputs: decide.Inputs{Term: term}}}
	c.last.Store(first)
	if stored == nil {
		c.roster = decide.NewRoster(nil, term.Started)
		return c.decide(edit{ctx: c.active, change: c.readFile})
	}
	c.roster, first.snapshots, first.revisions = decide.NewRoster(stored.Agents, term.Started), stored.History, stored.Revisions
	if err := first.Resume(&stored.Intent, stored.Snapshot, term.Started); err != nil {
		return err
	}
	first.Observe(c.roll(first, term.Started))
	return c.decide(edit{ctx: c.active, change: func(draft *outcome, now time.Time) error {
		draft.recordFound("as stored", now)
		c.readChangedFile(draft, now)
		return nil
	}})
}

// run decides whenever an input changes, and once a second for the sake of deadlines, until the term ends.
func (c *conductor) run() {
	tick := time.NewTicker(time.Second)
	defer tick.Stop()
	for {
		select {
		case <-c.active.Done():
			return
		case e := <-c.edits:
			e.done <- c.decide(e)
			continue
		case <-tick.C:
		case <-c.wake:
		case <-c.monitor.Changed():
		}
		start := time.Now()
		_ = c.decide(edit{ctx: c.active}) // a failure is in status, and is retried
		// Resting for as long lets the reports of a large site pile up into one decision.
		wait.Sleep(c.active, min(time.Since(start), 100*time.Millisecond))
	}
}

// submit has run make a change. If it fails, the change is not in force.
func (c *conductor) submit(e edit) error {
	e.done = make(chan error, 1)
	select {
	case c.edits <- e:
		return <-e.done
	case <-e.ctx.Done():
	case <-c.active.Done():
	}
	return api.Errorf(http.StatusServiceUnavailable, "nothing has changed: this conductor is no longer the active one, or the caller has given up")
}

// command makes a change that an operator is told has been made, and so must outlast a restart.
func (c *conductor) command(ctx context.Context, change func(draft *outcome, now time.Time) error) error {
	return c.submit(edit{ctx: ctx, change: change, lasting: true})
}

// roll takes the roll of the agents.
func (c *conductor) roll(v *outcome, now time.Time) decide.Roll {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.roster.Call(&v.State, now)
}

// current returns the last outcome, with the reports that have come in since.
func (c *conductor) current(now time.Time) *outcome {
	v := *c.last.Load()
	v.Observe(c.roll(&v, now))
	return &v
}

// decide is the only way in which the state changes.
func (c *conductor) decide(e edit) error {
	now, cfg, old := time.Now(), c.cfg.Load(), c.last.Load()
	draft := new(*old)
	draft.Site, draft.AgentTimeout, draft.decided = cfg.Site, cfg.AgentTimeout, now
	if e.change != nil {
		draft.Observe(c.roll(draft, now))
		if err := e.change(draft, now); err != nil {
			return err
		}
	}
	forgotten := draft.Forgotten
	c.gatherHealth(draft)
	draft.Observe(c.roll(draft, now))
	draft.Step(now)
	draft.settledAtDecision = draft.Settled
	if err := e.ctx.Err(); err != nil {
		return err
	}

	var err error
	if draft.encoded, err = view.Encode(draft.Views, old.encoded); err != nil {
		return err
	}
	if draft.Snapshot != old.Snapshot {
		draft.snapshots = slices.Concat([]snapshot.Summary{draft.Snapshot.Summary()}, old.snapshots[:min(len(old.snapshots), historyLength-1)])
	}
	if old.unsaved || draft.Snapshot != old.Snapshot || !envelope.Same(draft.Intent, old.Intent) || !draft.KnowsSame(&old.Fleet) {
		if err := c.save(draft, e.lasting); err != nil {
			kept := *old
			kept.unsaved, kept.decided = true, now
			c.last.Store(&kept)
			return err
		}
	}
	if forgotten != "" {
		c.mu.Lock()
		c.roster.Remove(forgotten)
		c.mu.Unlock()
	}
	c.logRevisions(draft.revisions, old.revisions.Last().Number)
	c.publish(draft, old)
	return nil
}

func (c *conductor) gatherHealth(draft *outcome) {
	if c.checked.spec != draft.Spec || c.checked.snapshot != draft.Snapshot {
		c.checked.spec, c.checked.snapshot = draft.Spec, draft.Snapshot
		c.monitor.Set(draft.Checked())
	}
	draft.Probers, draft.Health, draft.Catalog = c.monitor.Probers(), c.monitor.Verdicts(), map[site.Membership]site.Verdict{}
	for _, l := range c.links {
		if judged := l.verdicts.Load(); judged != nil {
			maps.Copy(draft.Catalog, *judged)
		}
	}
}

// save stores a draft. A full disk does not keep a lone conductor from taking a failed backend out: the write is
// retried, and should the conductor restart first, it adopts the snapshot from its agents. One of several may publish
// only what it has stored, since the write is what proves that it is still the active one.
func (c *conductor) save(draft *outcome, lasting bool) error {
	// The end of the term must not leave a write half-way.
	ctx, cancel := context.WithTimeout(context.WithoutCancel(c.active), api.PollTime)
	defer cancel()
	err := c.store.Save(ctx, &store.State{Intent: *draft.Intent, Snapshot: draft.Snapshot, Views: draft.encoded, Agents: draft.Known(), History: draft.snapshots, Revisions: draft.revisions})
	c.warn("the state is not stored", err)
	if errors.Is(err, store.ErrDeposed) {
		c.depose()
	}
	draft.unsaved = err != nil
	switch {
	case err == nil:
	case c.store.Shared():
		return api.Errorf(http.StatusServiceUnavailable, "the change is not in force, since the state cannot be stored: %v; if the write got through, the next conductor may yet make it", err)
	case lasting:
		return api.Errorf(http.StatusServiceUnavailable, "nothing has changed, since the state cannot be stored: %v", err)
	}
	return nil
}

func (c *conductor) publish(next, old *outcome) {
	if next.Snapshot == old.Snapshot && old.encode != nil {
		c.last.Store(next)
		return
	}
	next.encode, next.replaced = sync.OnceValues(next.Snapshot.Encode), make(chan struct{})
	c.last.Store(next)
	if old.replaced != nil {
		close(old.replaced)
	}
	c.log.Info("snapshot published", "sequence", next.Snapshot.Sequence, "reason", next.Snapshot.Reason)
	// With no agent to report it, the snapshot is settled already.
	wait.Wake(c.wake)
}

// warn sets the warning about one matter, or clears it if err is nil.
func (c *conductor) warn(matter string, err error) {
	if err == nil {
		c.warnings.Delete(matter)
	} else if before, _ := c.warnings.Swap(matter, err.Error()); before != err.Error() {
		c.log.Error(matter, "cause", err)
	}
}
