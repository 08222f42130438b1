package engine

import (
	"context"
	"errors"
	"fmt"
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

// Balancer places services on a host's engines. Apart from StartCapture, it is not safe for concurrent use.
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
		sum.add(e.Engine.Counters())
	}
	if b.inspector == nil && slices.ContainsFunc(b.filter, func(r site.Rule) bool { return !r.Expired(time.Now()) }) {
		sum.Problems = append(sum.Problems, fmt.Sprintf("filter: no rule applies, since %v", b.lacksInspector()))
	}
	return sum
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
