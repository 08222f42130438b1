package controlplane

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"os"
	"slices"
	"strings"
	"time"

	"fairlead/controlplane/internal/store"
	"fairlead/internal/api"
	"fairlead/internal/config"
	"fairlead/internal/decide"
	"fairlead/internal/envelope"
	"fairlead/internal/site"
)

// loadFile passes the services file through the guard. With ifChanged it leaves a file alone that the accepted
// configuration has already superseded, so that a restart does not undo an apply.
func (c *conductor) loadFile(ctx context.Context, ifChanged bool) error {
	cfg := c.config()
	file, modified := readFile(cfg)
	if known := c.current().state.File; ifChanged && (file.Checksum == known.Checksum || (file.Reader != known.Reader && modified.Before(known.Read))) {
		// The second case is a standby whose copy is merely old.
		return nil
	}
	services := &site.Spec{Tunnel: site.Tunnel{Ports: site.DefaultTunnelPorts()}}
	if cfg.Services != "" {
		var err error
		if services, err = config.LoadServices(cfg.Services); err != nil {
			return err
		}
	}
	outcome, err := c.accept(ctx, services, file, false)
	if err == nil && !outcome.Applied {
		return fmt.Errorf("%s: %s; if that is meant, run: fairlead apply --force %[1]s", cfg.Services, strings.Join(outcome.Refusals, "; "))
	}
	return err
}

// readFile describes the services file on disk. One that cannot be read counts as empty.
func readFile(cfg *config.Conductor) (file store.File, modified time.Time) {
	file = store.File{Reader: hostname() + ":" + cfg.State, Read: time.Now()}
	var data []byte
	if info, err := os.Stat(cfg.Services); err == nil && info.Mode().IsRegular() && info.Size() <= config.MaxFileSize {
		modified = info.ModTime()
		data, _ = os.ReadFile(cfg.Services)
	}
	file.Checksum = envelope.Checksum(data)
	return file, modified
}

func (c *conductor) noteReload(err error) {
	c.noteProblem("the configuration was refused and the last accepted one stays in force", err)
}

var errRefused = errors.New("refused by the guard")

// accept is the guard that every new configuration passes.
func (c *conductor) accept(ctx context.Context, services *site.Spec, file store.File, force bool) (outcome api.Outcome, err error) {
	if err := checkCatalog(c.config(), services); err != nil {
		return outcome, err
	}
	err = c.update(ctx, func(d *draft) error {
		if d.Config != nil {
			if outcome.Plan = c.current().foresee(services); len(outcome.Refusals) > 0 && !force {
				return errRefused
			}
		}
		if d.Config == nil || outcome.Changed {
			d.Config, d.dirty = services, true
		}
		if d.dirty || d.File.Checksum != file.Checksum {
			d.File, d.dirty = file, true
		}
		return nil
	})
	if s := c.current().state.Snapshot; s != nil {
		outcome.Sequence = s.Sequence
	}
	if outcome.Applied = err == nil; errors.Is(err, errRefused) {
		return outcome, nil
	}
	return outcome, err
}

func (v *view) foresee(services *site.Spec) decide.Plan {
	plan := decide.Foresee(v.state.Snapshot, v.inputs, merge(services, v.state.Contributions), time.Now())
	plan.Changed = !envelope.Same(v.state.Config, services)
	plan.Refusals = slices.Concat(decide.Losses(v.state.Config, services), plan.Refusals)
	return plan
}

func parseProposal(p *api.Proposal) (*site.Spec, error) {
	services, err := config.ParseServices(p.Name, p.Content)
	if err != nil {
		return nil, api.Errorf(http.StatusBadRequest, "%v", err)
	}
	return services, nil
}

func (c *conductor) plan(_ context.Context, p *api.Proposal) (api.Outcome, error) {
	services, err := parseProposal(p)
	if err == nil {
		err = checkCatalog(c.config(), services)
	}
	if err != nil {
		return api.Outcome{}, err
	}
	v := c.current()
	return api.Outcome{Plan: v.foresee(services), Sequence: v.state.Snapshot.Sequence}, nil
}

func (c *conductor) apply(ctx context.Context, p *api.Proposal) (api.Outcome, error) {
	services, err := parseProposal(p)
	if err != nil {
		return api.Outcome{}, err
	}
	file, _ := readFile(c.config())
	outcome, err := c.accept(ctx, services, file, p.Force)
	if outcome.Applied {
		c.noteReload(nil)
	}
	return outcome, err
}

func hostname() string {
	name, _ := os.Hostname() // cannot fail on Linux
	return name
}
