package dataplane

import (
	"fmt"

	"fairlead/internal/site"
)

func otherEngine(engine site.Engine) site.Engine {
	if engine == site.IPVS {
		return site.XDP
	}
	return site.IPVS
}

// place chooses the engine for a service, given why the host lacks each engine that it lacks.
func place(svc *site.Frontend, lacks map[site.Engine]error) Outcome {
	missing := lacks[svc.Engine]
	if missing == nil {
		return Outcome{Engine: svc.Engine}
	}
	other := otherEngine(svc.Engine)
	if other == site.IPVS && (svc.Table != site.Maglev || svc.Encap != site.FOU) {
		return Outcome{Err: fmt.Errorf("table %s with encap %s needs xdp, which this host lacks: %w", svc.Table, svc.Encap, missing)}
	}
	if lacks[other] != nil {
		return Outcome{Err: fmt.Errorf("this host has no engine: %s: %w; %s: %w", svc.Engine, missing, other, lacks[other])}
	}
	return Outcome{Engine: other, Note: fmt.Sprintf("runs on %s, since this host lacks %s: %v", other, svc.Engine, missing)}
}

// forwardsOn reports whether the outcome is that of a service which this engine forwards.
func (o Outcome) forwardsOn(engine site.Engine) bool { return o.Err == nil && o.Engine == engine }

// settle returns what became of a service, given where it was placed, what became of it in the pass before, and
// what failed in this one.
func settle(name string, placed, last Outcome, failed map[site.Engine]failures) Outcome {
	own := failed[placed.Engine]
	err := own.of(name)
	other := otherEngine(placed.Engine)
	// XDP sees packets first, so IPVS can stand in for it only while the program has no entry for the service.
	standsIn := last.forwardsOn(other) && failed[other].of(name) == nil && (other == site.XDP || own.byService[name] == nil)
	switch {
	case placed.Err != nil || err == nil:
	case last.forwardsOn(placed.Engine) && own.byService[name] == nil && !own.lost:
		// An engine that cannot be updated, say for a held lock, still forwards as it did.
		placed.Note = fmt.Sprintf("keeps its last table, since %s cannot be updated", placed.Engine)
	case standsIn:
		placed = Outcome{Engine: last.Engine, Note: fmt.Sprintf("stays on %s, since %s failed: %v", last.Engine, placed.Engine, err)}
	default:
		placed.Err = err
	}
	return placed
}
