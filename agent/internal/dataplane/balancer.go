package dataplane

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"slices"
	"time"

	"fairlead/agent/internal/ipvsengine"
	"fairlead/ebpf"
	"fairlead/internal/config"
	"fairlead/internal/site"
	"fairlead/internal/snapshot"
)

var errNotAllowed = errors.New(`it is not among the agent's "engines"`)

// Balancer runs services on the two engines. It is not safe for concurrent use.
type Balancer struct {
	interfaces int
	// backend is the host's name if it is a backend too.
	backend string
	ipvs    *ipvsengine.Engine
	xdp     *ebpf.Balancer
	lacks   map[site.Engine]error

	applied   *Desired
	outcomes  map[string]Outcome
	failed    map[site.Engine]failures
	columns   columnCache
	ipvsStats ipvsengine.Stats
	// ipvsStale says that ipvsStats are not from the last pass.
	ipvsStale bool
	ipvsDrift map[string]uint64
	// filterProblems say why rules are not applied.
	filterProblems []string
}

func ipvsConfig(cfg *config.Agent, log *slog.Logger) ipvsengine.Config {
	engine := ipvsengine.Config{IPTables: string(cfg.Iptables), Sources: cfg.Addresses, Interfaces: cfg.Interfaces, StateDir: cfg.State, Logger: log}
	if slices.Contains(cfg.Roles, site.RoleBackend) && slices.Contains(cfg.Roles, site.RoleBalancer) {
		engine.DecapsulatedMark = decapsulatedMark
	}
	return engine
}

// NewBalancer finds out which engines the host has. It changes nothing in the kernel.
func NewBalancer(cfg *config.Agent, log *slog.Logger) (*Balancer, error) {
	b := &Balancer{
		interfaces: len(cfg.Interfaces),
		lacks:      map[site.Engine]error{site.IPVS: errNotAllowed, site.XDP: errNotAllowed},
		ipvsDrift:  map[string]uint64{},
	}
	if slices.Contains(cfg.Roles, site.RoleBackend) {
		b.backend = cfg.Name
	}
	if slices.Contains(cfg.Engines, site.IPVS) {
		b.ipvs, b.lacks[site.IPVS] = ipvsengine.New(ipvsConfig(cfg, log))
	}
	if slices.Contains(cfg.Engines, site.XDP) {
		b.xdp, b.lacks[site.XDP] = ebpf.NewBalancer(ebpf.BalancerConfig{
			Interfaces: cfg.Interfaces, Sources: cfg.Addresses, StateDir: cfg.State, Mode: ebpf.Mode(cfg.XDPMode), Logger: log,
			Program: cfg.XDPProgram,
		})
	}
	if err := place(&site.Frontend{Engine: site.IPVS}, b.lacks).Err; err != nil {
		return nil, err
	}
	return b, nil
}

// Apply makes the host forward want, and returns what became of each service by name. A service that changes
// engine runs on the new one before it leaves the old.
func (b *Balancer) Apply(ctx context.Context, want *Desired) map[string]Outcome {
	placed := make(map[string]Outcome, len(want.Services))
	for i := range want.Services {
		placed[want.Services[i].Name] = place(&want.Services[i].Frontend, b.lacks)
	}
	steady := want == b.applied && !b.ipvsStale && b.failed[site.IPVS].all == nil && len(b.failed[site.IPVS].byService) == 0

	failed := map[site.Engine]failures{}
	failed[site.IPVS] = b.applyIPVS(ctx, want, func(name string) bool {
		return placed[name].Engine == site.IPVS || b.outcomes[name].forwardsOn(site.IPVS)
	})
	failed[site.XDP] = b.applyXDP(ctx, want, func(name string) bool {
		return placed[name].Engine == site.XDP || (b.outcomes[name].forwardsOn(site.XDP) && failed[site.IPVS].of(name) != nil)
	})

	outcomes, leftIPVS := make(map[string]Outcome, len(placed)), false
	for name, p := range placed {
		outcomes[name] = settle(name, p, b.outcomes[name], failed)
		leftIPVS = leftIPVS || (b.outcomes[name].forwardsOn(site.IPVS) && outcomes[name].Engine != site.IPVS)
	}
	if leftIPVS {
		failed[site.IPVS] = b.applyIPVS(ctx, want, func(name string) bool { return outcomes[name].Engine == site.IPVS })
	}
	b.applied, b.outcomes, b.failed = want, outcomes, failed
	b.readIPVS(ctx, steady && !leftIPVS)
	return outcomes
}

func (b *Balancer) applyIPVS(ctx context.Context, want *Desired, runs func(name string) bool) (f failures) {
	if b.ipvs == nil {
		return f
	}
	services := slices.DeleteFunc(slices.Clone(want.Services), func(s snapshot.Service) bool { return !runs(s.Name) })
	f.byService, f.all = b.ipvs.Apply(ctx, want.Tunnel, services)
	return f
}

func (b *Balancer) applyXDP(ctx context.Context, want *Desired, runs func(name string) bool) failures {
	var rules []ebpf.Rule
	rules, b.filterProblems = ebpfRules(want.Filter, time.Now())
	if b.xdp == nil {
		if len(rules) > 0 {
			b.filterProblems = []string{fmt.Sprintf("filter: no rule applies on this host, which lacks XDP: %v", b.lacks[site.XDP])}
		}
		return failures{}
	}
	var services []ebpf.Service
	columns := columnCache{}
	for i := range want.Services {
		if svc := &want.Services[i]; runs(svc.Name) {
			run := ebpfService(svc)
			run.Current, run.Previous = columns.columns(svc, b.columns)
			services = append(services, run)
		} else {
			passed := ebpfMatch(svc)
			passed.Pass = true
			services = append(services, passed)
		}
	}
	if b.columns = columns; len(columns) == 0 && len(rules) == 0 {
		services = nil
	}
	state := ebpfState(want, b.backend, services)
	state.Filter = rules
	f := splitFailures(b.xdp.Apply(ctx, state))
	if f.all != nil && len(columns) == 0 && len(rules) > 0 {
		// XDP was wanted for the filter alone, and every service is as the snapshot says.
		b.filterProblems, f.all = append(b.filterProblems, fmt.Sprintf("filter: the rules are not applied: %v", f.all)), nil
	}
	if f.all != nil {
		stats, err := b.xdp.Stats()
		f.lost = err != nil || len(stats.Interfaces) < b.interfaces
	}
	return f
}

// readIPVS refreshes the IPVS engine's counters. In a steady pass every write is a repair, except the
// removal of a generation that has emptied.
func (b *Balancer) readIPVS(ctx context.Context, steady bool) {
	if b.ipvs == nil {
		return
	}
	stats, err := b.ipvs.Stats(ctx)
	if b.ipvsStale = err != nil; b.ipvsStale {
		return
	}
	for driver, writes := range stats.Writes {
		expired := driver == "ipvs" && generations(stats) < generations(b.ipvsStats)
		if steady && writes > b.ipvsStats.Writes[driver] && !expired {
			b.ipvsDrift[driver]++
		}
	}
	b.ipvsStats = stats
}

func generations(stats ipvsengine.Stats) (n int) {
	for _, svc := range stats.Services {
		n += svc.Generations
	}
	return n
}

// Diverged says why an engine's tables, as read back in the last Apply, could not be made those that it was given.
func (b *Balancer) Diverged() (err error) {
	for _, engine := range []site.Engine{site.IPVS, site.XDP} {
		if all := b.failed[engine].all; all != nil {
			err = errors.Join(err, fmt.Errorf("%s: %w", engine, all))
		}
	}
	return err
}

// Engines returns those that the host has.
func (b *Balancer) Engines() []site.Engine {
	return slices.DeleteFunc([]site.Engine{site.IPVS, site.XDP}, func(e site.Engine) bool { return b.lacks[e] != nil })
}

// Counters returns what the engines have counted.
func (b *Balancer) Counters() Counters {
	c := newCounters()
	maps.Copy(c.Drift, b.ipvsDrift)
	c.Problems = slices.Clone(b.filterProblems)
	if b.xdp != nil {
		c.addEBPF(b.xdp.Stats())
	}
	if b.applied != nil {
		c.addIPVS(b.ipvsStats, b.applied.Services)
	}
	return c
}

// Close releases the engines and leaves them forwarding.
func (b *Balancer) Close() (err error) {
	if b.ipvs != nil {
		err = b.ipvs.Close()
	}
	if b.xdp != nil {
		err = errors.Join(err, b.xdp.Close())
	}
	return err
}
