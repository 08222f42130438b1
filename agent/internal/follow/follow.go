// Package follow keeps an agent in touch with its conductor: snapshots come in, directly or through Consul, and
// reports go out.
package follow

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"math/rand/v2"
	"path/filepath"
	"sync"
	"time"

	"fairlead/internal/api"
	"fairlead/internal/consul"
	"fairlead/internal/report"
	"fairlead/internal/snapshot"
	"fairlead/internal/statefile"
	"fairlead/internal/view"
	"fairlead/internal/wait"
)

const (
	retryTime = 500 * time.Millisecond
	// reportTime keeps a conductor that is paused from holding reports back from its successor.
	reportTime = 10 * time.Second
)

// View is what a Follower knows.
type View struct {
	// Snapshot is the newest one, stored or received. It is nil until there is one.
	Snapshot *snapshot.Snapshot
	// Synced says that a conductor has answered since the start.
	Synced bool
	// Err says why the conductor is out of reach, or why the snapshot is not stored.
	Err error
}

// Follower follows a conductor. It is safe for concurrent use.
type Follower struct {
	client func() *api.Client
	reader func() *consul.Reader
	// backend is the name of the host, if it needs only a backend's view.
	backend string
	path    string
	log     *slog.Logger
	changed chan struct{}
	unsent  chan struct{}

	// have is the view of View.Snapshot. It belongs to Run.
	have *view.View

	mu               sync.Mutex
	view             View
	pollErr, saveErr error
	report           *report.Report
	receipt          report.Receipt
	// heard is when the receipt came, or the follower was made.
	heard time.Time
}

// New returns a follower that starts from the snapshot in the state directory. It asks for the client anew for each
// request, so that the conductor's address and the credentials can change. Where reader gives one, snapshots come
// from Consul. With the name of a backend, they have only what that needs.
func New(client func() *api.Client, reader func() *consul.Reader, backend, stateDir string, log *slog.Logger) (*Follower, error) {
	f := &Follower{
		client: client, reader: reader, backend: backend, path: filepath.Join(stateDir, snapshot.File), log: log,
		changed: make(chan struct{}, 1), unsent: make(chan struct{}, 1), heard: time.Now(),
	}
	stored, err := statefile.Read(f.path, snapshot.Decode, log)
	// A host that has since got another name or role needs other services.
	if stored != nil && (stored.ViewOf == "" || stored.ViewOf == backend) {
		f.view.Snapshot, f.have = stored, view.Whole(stored)
	}
	return f, err
}

// View returns what the follower knows now.
func (f *Follower) View() View {
	f.mu.Lock()
	defer f.mu.Unlock()
	v := f.view
	v.Err = errors.Join(f.pollErr, f.saveErr)
	return v
}

// Changed fires when the view has a new snapshot or becomes synced.
func (f *Follower) Changed() <-chan struct{} { return f.changed }

// Report queues a report for the conductor, in place of any that has not gone out yet.
func (f *Follower) Report(report *report.Report) {
	f.mu.Lock()
	f.report = report
	f.mu.Unlock()
	wait.Wake(f.unsent)
}

// LastReport returns the last argument of Report, or nil.
func (f *Follower) LastReport() *report.Report {
	f.mu.Lock()
	defer f.mu.Unlock()
	return f.report
}

// Receipt returns the conductor's answer to the last report that reached it, and when that came.
func (f *Follower) Receipt() (report.Receipt, time.Time) {
	f.mu.Lock()
	defer f.mu.Unlock()
	return f.receipt, f.heard
}

// Run follows the conductor until ctx ends. It passes on each receipt, with the time at which its report was sent.
func (f *Follower) Run(ctx context.Context, answered func(*report.Receipt, time.Time)) {
	var wg sync.WaitGroup
	wg.Go(func() { f.sendReports(ctx, answered) })
	for inTouch := false; ctx.Err() == nil; {
		inTouch = f.poll(ctx, inTouch)
		if !inTouch {
			pause(ctx)
		}
	}
	wg.Wait()
}

// poll fetches a snapshot and reports whether the conductor answered. The first request after a silence does
// not wait for a change, since the answer itself is news.
func (f *Follower) poll(ctx context.Context, inTouch bool) bool {
	before := f.View()
	next, err := f.fetch(ctx, inTouch)
	s := next.Held()
	if ctx.Err() != nil {
		return false
	}
	f.mu.Lock()
	if err != nil && f.pollErr == nil {
		f.log.Warn("out of touch with the conductor; forwarding goes on", "cause", err)
	}
	f.pollErr = err
	if err == nil {
		f.have, f.view.Snapshot, f.view.Synced = next, s, true
	}
	unsaved := f.saveErr != nil
	f.mu.Unlock()
	if err != nil {
		return false
	}

	if !inTouch {
		f.log.Info("in touch with the conductor", "sequence", s.Sequence)
		wait.Wake(f.unsent)
	}
	if s != before.Snapshot || !before.Synced {
		wait.Wake(f.changed)
	}
	if s != before.Snapshot || unsaved {
		f.save(s)
	}
	return true
}

func (f *Follower) fetch(ctx context.Context, wait bool) (*view.View, error) {
	reader, own := f.reader(), f.backend != ""
	if reader == nil {
		return f.client().View(ctx, own, f.have, wait)
	}
	v, err := reader.View(ctx, f.backend, f.have, wait)
	if (f.have == nil && !own) || !errors.Is(err, consul.ErrBehind) {
		return v, err
	}
	// Consul has lost data, or has no view for a backend that has yet to report. The conductor settles which snapshot
	// stands, and adopts ours if it has lost its own.
	v, askErr := f.client().View(ctx, own, f.have, false)
	if askErr != nil {
		return nil, fmt.Errorf("%w; %w", err, askErr)
	}
	return v, nil
}

func (f *Follower) save(s *snapshot.Snapshot) {
	data, err := s.Encode()
	if err == nil {
		err = statefile.Write(f.path, data)
	}
	f.mu.Lock()
	defer f.mu.Unlock()
	if err != nil && f.saveErr == nil {
		f.log.Error("cannot store the snapshot", "cause", err)
	}
	f.saveErr = err
}

func (f *Follower) sendReports(ctx context.Context, answered func(*report.Receipt, time.Time)) {
	var reporter api.Reporter
	defer reporter.Close()
	for {
		select {
		case <-ctx.Done():
			return
		case <-f.unsent:
		}
		last, sent := f.LastReport(), time.Now()
		if last == nil {
			continue
		}
		attempt, cancel := context.WithTimeout(ctx, reportTime)
		receipt, err := reporter.Send(attempt, f.client(), last)
		cancel()
		if err != nil {
			pause(ctx)
			wait.Wake(f.unsent)
			continue
		}
		answered(&receipt, sent)
		f.mu.Lock()
		f.receipt, f.heard = receipt, time.Now()
		f.mu.Unlock()
	}
}

// pause waits before a retry, by a random amount so that a site's agents do not come back all at once.
func pause(ctx context.Context) {
	wait.Sleep(ctx, retryTime/2+rand.N(retryTime))
}
