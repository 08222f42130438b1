package engine

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"time"

	"fairlead/ebpf"
	"fairlead/internal/site"
)

// Option is a kind of engine, and either the open engine or the reason why the host lacks it.
type Option struct {
	Name    site.Engine
	Engine  Engine
	Missing error
}

// Balancer places services on a host's engines. Apart from StartCapture and Path, it is not safe for concurrent use.
type Balancer struct {
	// engines are those that the host has, in the order in which a packet meets them.
	engines []Option
	missing map[site.Engine]error
	// inspector is nil on a host where no engine is one.
	inspector Inspector

	filter   []site.Rule
	outcomes map[string]Outcome
	failed   map[site.Engine]Failures
}

// NewBalancer takes every kind of engine, in the order in which a packet meets them. It fails if the host has none.
func NewBalancer(options ...Option) (*Balancer, error) {
	b := &Balancer{missing: map[site.Engine]error{}, failed: map[site.Engine]Failures{}}
	var reasons []error
	for _, option := range options {
		if option.Missing != nil {
			b.missing[option.Name] = option.Missing
			reasons = append(reasons, fmt.Errorf("%s: %w", option.Name, option.Missing))
			continue
		}
		b.engines = append(b.engines, option)
		if inspector, ok := option.Engine.(Inspector); ok {
			b.inspector = inspector
		}
	}
	if len(b.engines) == 0 {
		return nil, fmt.Errorf("this host has no engine: %w", errors.Join(reasons...))
	}
	return b, nil
}

// Apply makes the host forward want, and returns what became of each service by name.
//
// A service that changes engine runs on the new one before it leaves the old. So each engine first takes its new
// services while it keeps those that it had, and only then lets go of those that another engine has taken. Both
// rounds go against the packets' direction, so that no engine passes packets to one that is not ready for them.
func (b *Balancer) Apply(ctx context.Context, want *Desired) map[string]Outcome {
	placed := make(map[string]Outcome, len(want.Services))
	for i := range want.Services {
		placed[want.Services[i].Name] = b.place(&want.Services[i].Frontend)
	}
	for _, e := range slices.Backward(b.engines) {
		b.failed[e.Name] = e.Engine.Apply(ctx, want, func(service string) bool {
			return placed[service].Engine == e.Name || b.outcomes[service].forwardsOn(e.Name)
		})
	}

	outcomes, left := make(map[string]Outcome, len(placed)), map[site.Engine]bool{}
	for service := range placed {
		last := b.outcomes[service]
		outcomes[service] = b.settle(service, placed[service], last)
		if last.Err == nil && last.Engine != outcomes[service].Engine {
			left[last.Engine] = true
		}
	}
	for _, e := range slices.Backward(b.engines) {
		if left[e.Name] {
			b.failed[e.Name] = e.Engine.Apply(ctx, want, func(service string) bool { return outcomes[service].Engine == e.Name })
		}
	}
	b.filter, b.outcomes = want.Filter, outcomes
	return outcomes
}

// Diverged says why an engine as a whole could not be given its tables in the last Apply.
func (b *Balancer) Diverged() (err error) {
	for _, e := range b.engines {
		if all := b.failed[e.Name].All; all != nil {
			err = errors.Join(err, fmt.Errorf("%s: %w", e.Name, all))
		}
	}
	return err
}

// Engines returns the names of those that the host has, in alphabetical order.
func (b *Balancer) Engines() (names []site.Engine) {
	for _, e := range b.engines {
		names = append(names, e.Name)
	}
	slices.Sort(names)
	return names
}

// Counters returns the sum of what the engines have counted.
func (b *Balancer) Counters() Counters {
	sum := NewCounters()
	for _, e := range b.engines {
		e.Engine.Count(&sum)
	}
	if b.inspector == nil && slices.ContainsFunc(b.filter, func(r site.Rule) bool { return !r.Expired(time.Now()) }) {
		sum.Problems = append(sum.Problems, fmt.Sprintf("filter: no rule applies, since %v", b.lacksInspector()))
	}
	return sum
}

// Path is Engine.Path of the first engine that has one.
func (b *Balancer) Path(backend netip.Addr) (ebpf.Path, bool) {
	for _, e := range b.engines {
		if path, own := e.Engine.Path(backend); own {
			return path, true
		}
	}
	return ebpf.Path{}, false
}

// StartCapture starts to copy the packets that the host forwards or drops.
func (b *Balancer) StartCapture(config ebpf.CaptureConfig) (*ebpf.Capture, error) {
	if b.inspector == nil {
		return nil, b.lacksInspector()
	}
	return b.inspector.StartCapture(config)
}

func (b *Balancer) lacksInspector() error {
	return fmt.Errorf("this host lacks XDP: %w", b.missing[site.XDP])
}

// Close releases the engines and leaves them forwarding.
func (b *Balancer) Close() (err error) {
	for _, e := range b.engines {
		err = errors.Join(err, e.Engine.Close())
	}
	return err
}

// Outcome is what became of a service on a balancer.
type Outcome struct {
	// Engine forwards the service, or would but for Err.
	Engine site.Engine
	// Err says why the service is not forwarded.
	Err error
	// Note says why Engine is not the one that the service names.
	Note string
}

func (o Outcome) forwardsOn(engine site.Engine) bool { return o.Err == nil && o.Engine == engine }

// position returns an engine's place on a packet's path, or -1 if the host lacks it.
func (b *Balancer) position(name site.Engine) int {
	return slices.IndexFunc(b.engines, func(e Option) bool { return e.Name == name })
}

// place chooses the engine that a service names or, if the host lacks that one, another that supports the service.
func (b *Balancer) place(svc *site.Frontend) Outcome {
	if b.position(svc.Engine) >= 0 {
		return Outcome{Engine: svc.Engine}
	}
	missing := b.missing[svc.Engine]
	for _, e := range b.engines {
		if e.Engine.Supports(svc) == nil {
			return Outcome{Engine: e.Name, Note: fmt.Sprintf("runs on %s, since this host lacks %s: %v", e.Name, svc.Engine, missing)}
		}
	}
	return Outcome{Err: fmt.Errorf("table %s with encap %s needs %s, which this host lacks: %w", svc.Table, svc.Encap, svc.Engine, missing)}
}

// settle returns what became of a service, given where it was placed, what became of it in the pass before, and
// what the engines failed to do in this one.
func (b *Balancer) settle(service string, placed, last Outcome) Outcome {
	failed := b.failed[placed.Engine]
	err, failedAlone := failed.of(service), failed.Services[service] != nil
	// An engine that failed for this service alone may still take its packets, and so hide it from a later engine.
	hidden := failedAlone && b.position(placed.Engine) < b.position(last.Engine)
	oldEngineWorks := last.Err == nil && b.position(last.Engine) >= 0 && b.failed[last.Engine].of(service) == nil
	switch {
	case placed.Err != nil || err == nil:
	case last.forwardsOn(placed.Engine) && !failedAlone && !failed.Lost:
		// An engine that cannot be updated, say for a held lock, still forwards as it did.
		placed.Note = fmt.Sprintf("keeps its last table, since %s cannot be updated", placed.Engine)
	case oldEngineWorks && !hidden:
		placed = Outcome{Engine: last.Engine, Note: fmt.Sprintf("stays on %s, since %s failed: %v", last.Engine, placed.Engine, err)}
	default:
		placed.Err = err
	}
	return placed
}
