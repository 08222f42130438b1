// Package controlplane runs the conductor, which makes every decision for a site and publishes it as snapshots.
package controlplane

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"path/filepath"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"

	"fairlead/controlplane/internal/store"
	"fairlead/internal/api"
	"fairlead/internal/config"
	"fairlead/internal/site"
	"fairlead/internal/statefile"
)

// Options says how to run a conductor.
type Options struct {
	// File is the path of a conductor file.
	File string
	// Inside says that File is that of an agent which has a conductor inside it.
	Inside bool
	// Reload makes the conductor read its files again.
	Reload <-chan struct{}
	// Ready, if set, is called once the API answers.
	Ready  func()
	Logger *slog.Logger
}

func (o Options) load() (*config.Conductor, error) {
	if !o.Inside {
		return config.LoadConductor(o.File)
	}
	agent, err := config.LoadAgent(o.File)
	if err != nil {
		return nil, err
	}
	return &config.Conductor{Services: agent.Services, State: agent.State}, nil
}

// Run runs a conductor until ctx ends.
func Run(ctx context.Context, opts Options) error {
	log := opts.Logger
	if log == nil {
		log = slog.Default()
	}
	cfg, err := opts.load()
	if err != nil {
		return err
	}
	unlock, err := statefile.Lock(cfg.State, "conductor")
	if err != nil {
		return err
	}
	defer unlock()
	c, err := newConductor(ctx, cfg.Services, store.NewDirectory(cfg.State, log), log)
	if err != nil {
		return err
	}

	var current atomic.Pointer[config.Conductor]
	current.Store(cfg)
	socket, tcp, err := listen(cfg)
	if err != nil {
		return err
	}
	group, ctx := errgroup.WithContext(ctx)
	routes := c.routes()
	group.Go(func() error { return api.Serve(ctx, socket, routes, log) })
	if tcp != nil {
		guarded := api.RequireToken(func() site.Secret { return current.Load().Token }, routes)
		group.Go(func() error { return api.Serve(ctx, tcp, guarded, log) })
	}
	log.Info("conductor is ready", "state", cfg.State, "listen", cfg.Listen)
	if opts.Ready != nil {
		opts.Ready()
	}

	tick := time.NewTicker(time.Second)
	defer tick.Stop()
	for {
		select {
		case <-ctx.Done():
			return group.Wait()
		case <-tick.C:
			c.tick(ctx)
		case <-opts.Reload:
			next, err := opts.load()
			if err == nil {
				err = reloadable(cfg, next)
			}
			if err == nil {
				current.Store(next)
				err = c.loadServices(ctx, next.Services)
			}
			c.noteReload(err)
		}
	}
}

// reloadable refuses the changes to a conductor file that only a restart can make.
func reloadable(running, next *config.Conductor) error {
	if next.State != running.State || next.Listen != running.Listen || next.TLS != running.TLS {
		return errors.New("a change of state, listen or tls needs a restart")
	}
	return nil
}

func listen(cfg *config.Conductor) (socket, tcp net.Listener, err error) {
	if socket, err = api.ListenSocket(filepath.Join(cfg.State, api.ConductorSocket)); err != nil || cfg.Listen == "" {
		return socket, nil, err
	}
	if tcp, err = api.ListenTCP(cfg.Listen, cfg.TLS); err != nil {
		return nil, nil, errors.Join(fmt.Errorf("serve the API: %w", err), socket.Close())
	}
	return socket, tcp, nil
}
