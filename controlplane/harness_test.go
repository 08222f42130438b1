package controlplane

import (
	"context"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"fairlead/internal/api"
	"fairlead/internal/config"
	"fairlead/internal/lab/labtest"
	"fairlead/internal/report"
	"fairlead/internal/site"
	"fairlead/internal/snapshot"
)

// lone is a conductor on a directory, with the test in the place of its agents.
type lone struct {
	*api.Client
	t      *testing.T
	dir    string
	inside bool
	reload chan struct{}
	stop   func()
}

// webWith returns a services file with an adaptive service whose backends are named by one letter.
func webWith(backends string, keys ...string) string {
	text := "services:\n- name: web\n  addresses: 192.0.2.10\n  ports: 80\n  engine: xdp\n  table: adaptive\n  buckets: 64\n  health: none\n"
	for _, key := range keys {
		text += "  " + key + "\n"
	}
	text += "  backends:\n"
	for _, b := range backends {
		text += fmt.Sprintf("  - {name: %c, address: 198.51.100.%d}\n", b, b)
	}
	return text
}

func startLone(t *testing.T, services string) *lone {
	t.Helper()
	t.Parallel()
	c := &lone{t: t, dir: t.TempDir(), reload: make(chan struct{})}
	c.write("services.yaml", services)
	c.write("conductor.yaml", "services: services.yaml\nstate: state\n")
	var err error
	c.Client, err = api.NewClient(filepath.Join(c.dir, "state", api.ConductorSocket), "", config.ClientTLS{})
	labtest.Must(t, err)
	c.start()
	t.Cleanup(func() { c.stop() })
	return c
}

func (c *lone) write(name, text string) {
	c.t.Helper()
	labtest.Must(c.t, os.WriteFile(filepath.Join(c.dir, name), []byte(text), 0o600))
}

func (c *lone) start() {
	c.t.Helper()
	ctx, cancel := context.WithCancel(context.Background())
	ready, ended := make(chan struct{}), make(chan error, 1)
	go func() {
		ended <- Run(ctx, Options{
			File: filepath.Join(c.dir, "conductor.yaml"), Inside: c.inside, Reload: c.reload, Ready: func() { close(ready) },
			Logger: slog.New(slog.NewTextHandler(c.t.Output(), nil)),
		})
	}()
	select {
	case <-ready:
	case err := <-ended:
		cancel()
		c.t.Fatalf("the conductor ended: %v", err)
	}
	c.stop = func() {
		cancel()
		if err := <-ended; err != nil {
			c.t.Error(err)
		}
		c.Close()
	}
}

func (c *lone) restart() {
	c.t.Helper()
	c.stop()
	c.start()
}

func (c *lone) snapshot() *snapshot.Snapshot {
	c.t.Helper()
	s, err := c.Snapshot(c.t.Context(), nil, false)
	labtest.Must(c.t, err)
	return s
}

func (c *lone) status() api.Status {
	c.t.Helper()
	status, err := c.Status(c.t.Context())
	labtest.Must(c.t, err)
	return status
}

func (c *lone) warned(text string) bool {
	return strings.Contains(strings.Join(c.status().Warnings, "\n"), text)
}

// serving spells the backends of the first service that take new connections.
func (c *lone) serving() (names string) {
	for _, b := range c.status().Services[0].Backends {
		if b.Share > 0 {
			names += b.Name
		}
	}
	return names
}

func (c *lone) apply(services string, force bool) api.Outcome {
	c.t.Helper()
	outcome, err := c.Apply(c.t.Context(), &api.Proposal{Name: "new.yaml", Content: []byte(services), Force: force})
	labtest.Must(c.t, err)
	return outcome
}

func (c *lone) drain(r api.DrainRequest) api.DrainResult {
	c.t.Helper()
	result, err := c.Drain(c.t.Context(), &r)
	labtest.Must(c.t, err)
	return result
}

// report reports an agent as up to date, and edits the report first.
func (c *lone) report(name string, role site.Role, edits ...func(*report.Report)) {
	c.t.Helper()
	r := &report.Report{Name: name, Roles: []site.Role{role}, Version: "test", Synced: true, Applied: c.snapshot().ID}
	for _, edit := range edits {
		edit(r)
	}
	_, err := c.Report(c.t.Context(), r)
	labtest.Must(c.t, err)
}

func announcing(r *report.Report) { r.Services = []report.Service{{Name: "web", Announced: true}} }
