package engine

import (
	"fmt"
	"slices"

	"fairlead/internal/site"
)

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
