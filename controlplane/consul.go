package controlplane

import (
	"context"
	"errors"
	"log/slog"
	"maps"
	"net/http"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"fairlead/controlplane/internal/catalog"
	"fairlead/controlplane/internal/store"
	"fairlead/internal/api"
	"fairlead/internal/config"
	"fairlead/internal/consul"
	"fairlead/internal/site"
)

const (
	catalogSource = "consul"
	// catalogTick is how often the catalog's latest answers are weighed. It also gathers a burst of them into one change.
	catalogTick = 250 * time.Millisecond
)

// consulBacking returns the store in Consul, and the source that follows its catalog.
func consulBacking(cfg config.Consul, log *slog.Logger) (store.Store, source, error) {
	client, err := consul.NewClient(cfg)
	if err != nil {
		return nil, nil, err
	}
	return store.NewConsul(client, log), func(ctx context.Context, c *conductor) {
		f := &catalogFollower{conductor: c, client: client, grace: cfg.CatalogGrace, feeds: map[site.CatalogQuery]*feed{}}
		f.run(ctx)
	}, nil
}

// checkCatalog refuses services whose backends this conductor could never learn.
func checkCatalog(cfg *config.Conductor, services *site.Spec) error {
	i := slices.IndexFunc(services.Services, func(s site.Service) bool { return s.FromCatalog() })
	if i < 0 || cfg.Consul.Address != "" {
		return nil
	}
	return api.Errorf(http.StatusBadRequest, `service %q takes its backends from Consul, and the conductor has none; set "consul" in a conductor file`,
		services.Services[i].Name)
}

// catalogFollower gives services their backends from Consul's catalog, for one term.
type catalogFollower struct {
	conductor *conductor
	client    *consul.Client
	grace     time.Duration
	feeds     map[site.CatalogQuery]*feed
	watchers  sync.WaitGroup
	// given is what the conductor has. Its Backends are nil before the first contribution.
	given catalog.Result
}

// feed is one query of the catalog.
type feed struct {
	tracker *catalog.Tracker
	stop    context.CancelFunc
	latest  atomic.Pointer[catalogAnswer]
}

type catalogAnswer struct {
	instances []consul.Instance
	err       error
}

func (f *catalogFollower) run(ctx context.Context) {
	defer f.watchers.Wait()
	for ctx.Err() == nil {
		file, replaced := f.conductor.accepted()
		f.subscribe(ctx, file)
		var tick <-chan time.Time
		if err := f.weigh(ctx, file); err != nil || len(f.feeds) > 0 {
			tick = time.After(catalogTick)
		}
		select {
		case <-ctx.Done():
		case <-replaced:
		case <-tick:
		}
	}
}

// subscribe makes the feeds those that the file names. A new one starts from the backends that its service had.
func (f *catalogFollower) subscribe(ctx context.Context, file *site.Spec) {
	wanted := map[site.CatalogQuery]bool{}
	for i := range file.Services {
		svc := &file.Services[i]
		if wanted[svc.Consul] = true; !svc.FromCatalog() || f.feeds[svc.Consul] != nil {
			continue
		}
		had := f.conductor.current().state.Contributions[catalogSource].Backends[svc.Name]
		ctx, stop := context.WithCancel(ctx)
		fresh := &feed{tracker: catalog.NewTracker(f.grace, had), stop: stop}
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
		if f.latest.Store(&catalogAnswer{instances, err}); err != nil {
			select {
			case <-ctx.Done():
			case <-time.After(retryTime):
			}
		}
	}
}

// weigh passes what has changed to the conductor.
func (f *catalogFollower) weigh(ctx context.Context, file *site.Spec) error {
	var failures []string
	trackers := make(map[site.CatalogQuery]*catalog.Tracker, len(f.feeds))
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
	c := f.conductor
	result := catalog.Resolve(file, c.current().state.Snapshot, trackers)
	slices.Sort(failures)
	c.noteProblem("backends from the catalog", firstFew(append(failures, result.Problems...)))

	// Verdicts go first, so that a backend which is new and failing never looks healthy.
	if !maps.Equal(result.Verdicts, f.given.Verdicts) {
		f.given.Verdicts = result.Verdicts
		c.judge(catalogSource, result.Verdicts)
	}
	if f.given.Backends != nil && maps.EqualFunc(result.Backends, f.given.Backends, slices.Equal) {
		return nil
	}
	err := c.contribute(ctx, catalogSource, store.Contribution{Backends: result.Backends})
	if err == nil {
		f.given.Backends = result.Backends
	}
	return err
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
