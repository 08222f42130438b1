package controlplane

import (
	"context"
	"log/slog"
	"net"
	"net/http"
	"sync"
	"sync/atomic"
	"time"

	"fairlead/controlplane/internal/store"
	"fairlead/internal/api"
	"fairlead/internal/config"
)

// retryTime is the pause after a failure to become the active conductor.
const retryTime = time.Second

// candidate is a conductor's process, which is active for some terms and a standby between them.
type candidate struct {
	log     *slog.Logger
	inside  bool
	store   store.Store
	sources []source
	cfg     atomic.Pointer[config.Conductor]
	// term is nil on a standby.
	term atomic.Pointer[term]
}

type term struct {
	*conductor
	ctx     context.Context
	handler http.Handler
}

// backing returns the store and the sources that a conductor file asks for.
func backing(cfg *config.Conductor, log *slog.Logger) (store.Store, []source, error) {
	s, cluster, err := kubernetes(cfg, log)
	sources := []source{followLoad, cluster}
	if err != nil || cfg.Consul.Address == "" {
		return s, sources, err
	}
	shared, catalog, err := consulBacking(cfg.Consul, log)
	return shared, append(sources, catalog), err
}

// campaign serves terms until ctx ends. It calls active at the start of each.
func (n *candidate) campaign(ctx context.Context, active func()) error {
	_, alone := n.store.(*store.Directory)
	for ctx.Err() == nil {
		err := n.serveTerm(ctx, active)
		if alone {
			return err
		}
		if err != nil && ctx.Err() == nil {
			n.log.Error("cannot be the active conductor", "cause", err)
			select {
			case <-ctx.Done():
			case <-time.After(retryTime):
			}
		}
	}
	return nil
}

func (n *candidate) serveTerm(ctx context.Context, active func()) error {
	ctx, resign, err := n.store.Lead(ctx, advertised(n.cfg.Load()))
	if err != nil {
		return err
	}
	defer resign()
	ctx, depose := context.WithCancel(ctx)
	defer depose()
	c, err := newConductor(ctx, n.cfg.Load(), n.inside, n.store, depose, n.log)
	if err != nil {
		return err
	}
	defer c.monitor.Close()

	n.term.Store(&term{c, ctx, c.routes()})
	n.log.Info("conductor is active")
	active()
	var sources sync.WaitGroup
	for _, run := range n.sources {
		sources.Go(func() { run(ctx, c) })
	}
	c.run(ctx)
	n.term.Store(nil)
	sources.Wait()
	c.retire()
	n.log.Info("conductor is no longer active")
	return nil
}

// advertised returns the URL by which others reach a conductor, or "" if only its socket does.
func advertised(cfg *config.Conductor) string {
	host, port, err := net.SplitHostPort(cfg.Listen)
	if cfg.Advertise != "" || err != nil {
		return cfg.Advertise
	}
	if ip := net.ParseIP(host); host == "" || ip.IsUnspecified() {
		host = hostname()
	}
	if cfg.TLS.Cert != "" {
		return "https://" + net.JoinHostPort(host, port)
	}
	return "http://" + net.JoinHostPort(host, port)
}

// relayedHeader marks a request that a standby has passed on, so that two cannot pass it back and forth.
const relayedHeader = "Fairlead-Relayed"

// ServeHTTP answers for the active conductor: itself, or by passing the request on.
func (n *candidate) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	if t := n.term.Load(); t != nil {
		// A long poll ends with the term, so that the agent asks the next conductor.
		ctx, cancel := context.WithCancel(r.Context())
		defer cancel()
		defer context.AfterFunc(t.ctx, cancel)()
		t.handler.ServeHTTP(w, r.WithContext(ctx))
		return
	}
	cfg := n.cfg.Load()
	leader, err := n.store.Leader(r.Context())
	if err != nil {
		api.WriteError(w, api.Errorf(http.StatusServiceUnavailable, "this conductor is a standby, and cannot find the active one: %v", err))
		return
	}
	if leader == "" || leader == advertised(cfg) || r.Header.Get(relayedHeader) != "" {
		api.WriteError(w, api.Errorf(http.StatusServiceUnavailable, "no conductor is active at the moment"))
		return
	}
	client, err := api.NewClient(leader, cfg.Token, config.ClientTLS{CA: cfg.TLS.ClientCA, Cert: cfg.TLS.Cert, Key: cfg.TLS.Key})
	if err != nil {
		api.WriteError(w, err)
		return
	}
	defer client.Close()
	r.Header.Set(relayedHeader, "true")
	client.Relay().ServeHTTP(w, r)
}
