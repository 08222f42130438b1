package dataplane

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net/netip"
	"slices"

	"fairlead/ebpf"
	"fairlead/internal/config"
	"fairlead/internal/host/localvip"
	"fairlead/internal/site"
	"fairlead/internal/snapshot"
)

// Backend receives the tunnel packets of the services that list this host. It is not safe for concurrent use.
type Backend struct {
	name       string
	redirector *ebpf.Redirector
	vips       *localvip.Keeper

	applied  *Desired
	columns  columnCache
	err      error
	vipDrift uint64
}

// NewBackend returns the backend role. It changes nothing in the kernel.
func NewBackend(cfg *config.Agent, log *slog.Logger) (*Backend, error) {
	redirector, err := ebpf.NewRedirector(ebpf.RedirectorConfig{
		Interfaces: cfg.Interfaces, StateDir: cfg.State, Mark: ipvsConfig(cfg, log).DecapsulatedMark, NoSecondHop: !cfg.SecondHop, Logger: log,
	})
	if err != nil {
		return nil, err
	}
	vips, err := localvip.New(localvip.Backend, cfg.State)
	if err != nil {
		return nil, errors.Join(err, redirector.Close())
	}
	return &Backend{name: cfg.Name, redirector: redirector, vips: vips}, nil
}

// Apply makes the host take the packets of its services among want.
func (b *Backend) Apply(ctx context.Context, want *Desired) {
	var services []ebpf.Service
	var vips []netip.Prefix
	columns := columnCache{}
	for i := range want.Services {
		svc := &want.Services[i]
		if slices.ContainsFunc(svc.Backends, func(backend snapshot.Backend) bool { return backend.Name == b.name }) {
			received := ebpfService(svc)
			// GUE names the second hop, so the table is of use only with FOU, which IPVS sends for any maglev service.
			if len(svc.Previous) > 0 || (svc.Slots != nil && svc.Encap == site.FOU) {
				received.Current, received.Previous = columns.columns(svc, b.columns)
			}
			services = append(services, received)
			vips = append(vips, svc.Addresses...)
		}
	}
	steady, writes := want == b.applied && b.err == nil, b.vips.Writes()
	// VIPs first: a decapsulated packet for an address that is not local would be routed back to a balancer.
	b.err = errors.Join(b.vips.Apply(ctx, vips), b.redirector.Apply(ctx, ebpfState(want, b.name, services)))
	if steady && b.vips.Writes() > writes {
		b.vipDrift++
	}
	b.applied, b.columns = want, columns
}

// Diverged says why the last Apply could not make the host take all that it was given.
func (b *Backend) Diverged() error {
	if b.err != nil {
		return fmt.Errorf("backend: %w", b.err)
	}
	return nil
}

// Counters returns what the redirector has counted.
func (b *Backend) Counters() Counters {
	c := newCounters()
	c.addEBPF(b.redirector.Stats())
	c.Writes["localvip"], c.Drift["localvip"] = b.vips.Writes(), b.vipDrift
	return c
}

// Close releases the drivers and leaves them receiving.
func (b *Backend) Close() error { return errors.Join(b.redirector.Close(), b.vips.Close()) }
