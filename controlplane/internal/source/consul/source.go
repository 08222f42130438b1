package consul

import (
	"context"
	"errors"
	"maps"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"fairlead/controlplane/internal/source"
	"fairlead/internal/consul"
	"fairlead/internal/site"
	"fairlead/internal/wait"
)

const (
	// tickTime is how often the catalog's latest answers are weighed. It also gathers a burst of them into one change.
	tickTime  = 250 * time.Millisecond
	retryTime = time.Second
)

// Catalog is the source that gives services their backends from Consul's catalog.
type Catalog struct {
	client *consul.Client
	grace  time.Duration
}

// New returns the source for the catalog that a client reaches. Bad news counts once it has lasted for grace.
func New(client *consul.Client, grace time.Duration) *Catalog { return &Catalog{client, grace} }

// Run implements source.Source.
func (c *Catalog) Run(ctx context.Context, link source.Link) {
	f := &follower{Catalog: c, link: link, feeds: map[site.CatalogQuery]*feed{}}
	defer f.watchers.Wait()
	for alive := true; alive; alive = wait.Sleep(ctx, tickTime) {
		known := link.Site()
		f.subscribe(ctx, known)
		if len(f.feeds)+len(known.Given.Backends) > 0 {
			f.weigh(ctx, known)
		}
	}
}

// follower is the Catalog's memory for one term.
type follower struct {
	*Catalog
	link     source.Link
	feeds    map[site.CatalogQuery]*feed
	watchers sync.WaitGroup
	// verdicts are those that the conductor has.
	verdicts map[site.Membership]site.Verdict
}

// feed is one query of the catalog.
type feed struct {
	tracker *Tracker
	stop    context.CancelFunc
	latest  atomic.Pointer[catalogAnswer]
}

type catalogAnswer struct {
	instances []consul.Instance
	err       error
}

// subscribe makes the feeds those that the file names. A new one starts from the backends that its service had.
func (f *follower) subscribe(ctx context.Context, known source.Site) {
	wanted := map[site.CatalogQuery]bool{}
	for i := range known.File.Services {
		svc := &known.File.Services[i]
		wanted[svc.Consul] = true
		if !svc.FromCatalog() || f.feeds[svc.Consul] != nil {
			continue
		}
		had := known.Given.Backends[svc.Name]
		ctx, stop := context.WithCancel(ctx)
		fresh := &feed{tracker: NewTracker(f.grace, had), stop: stop}
		f.feeds[svc.Consul] = fresh
		f.watchers.Go(func() { fresh.watch(ctx, f.client.NewWatcher(svc.Consul)) })
	}
	for query, old := range f.feeds {
		if !wanted[query] {
			old.stop()
			delete(f.feeds, query)
		}
	}
}

func (f *feed) watch(ctx context.Context, watcher *consul.Watcher) {
	for ctx.Err() == nil {
		instances, err := watcher.Next(ctx)
		f.latest.Store(&catalogAnswer{instances, err})
		if err != nil {
			wait.Sleep(ctx, retryTime)
		}
	}
}

// weigh passes what has changed to the conductor.
func (f *follower) weigh(ctx context.Context, known source.Site) {
	var failures []string
	trackers := make(map[site.CatalogQuery]*Tracker, len(f.feeds))
	for query, feed := range f.feeds {
		trackers[query] = feed.tracker
		switch answer := feed.latest.Load(); {
		case answer == nil:
		case answer.err != nil:
			feed.tracker.Pause()
			failures = append(failures, answer.err.Error())
		default:
			feed.tracker.Observe(answer.instances, time.Now())
		}
	}
	result := Resolve(known.File, known.Snapshot, trackers)
	// Verdicts go first, so that a backend which is new and failing never looks healthy.
	if !maps.Equal(result.Verdicts, f.verdicts) {
		f.verdicts = result.Verdicts
		f.link.Judge(result.Verdicts)
	}
	if !maps.EqualFunc(result.Backends, known.Given.Backends, slices.Equal) {
		if err := f.link.Contribute(ctx, known.Given, site.Contribution{Backends: result.Backends}); err != nil {
			failures = append(failures, err.Error())
		}
	}
	slices.Sort(failures)
	f.link.Warn("backends from the catalog", firstFew(append(failures, result.Problems...)))
}

func firstFew(problems []string) error {
	const few = 5
	switch {
	case len(problems) == 0:
		return nil
	case len(problems) > few:
		problems = append(problems[:few], "and more")
	}
	return errors.New(strings.Join(problems, ". "))
}
