// Package consul is the source that turns what Consul's catalog says over time into backends and verdicts on their health.
package consul

import (
	"fmt"
	"net/netip"
	"time"

	"fairlead/internal/config"
	"fairlead/internal/consul"
	"fairlead/internal/site"
)

// confirmTime is how long a critical check must last. Checks that all fail together do not arrive together, and
// this gives the rest time to show that the fault is not one backend's.
const confirmTime = time.Second

// Tracker follows one service of the catalog. It believes good news at once, and bad news only when it has lasted
// longer than the restart of a Consul agent, or a fault of Consul's own, would explain.
type Tracker struct {
	grace   time.Duration
	members map[netip.Addr]*member
	// unusable holds the instances whose addresses cannot be a backend's, with the reasons.
	unusable []string
	empty    bool
}

type member struct {
	node   string
	weight uint32
	health site.Verdict
	// doubted is since when it has not been passing, and critical since when it has failed while others pass.
	doubted, critical time.Time
}

// NewTracker starts from the backends that the service had, with no verdicts.
func NewTracker(grace time.Duration, backends []site.Backend) *Tracker {
	t := &Tracker{grace: grace, members: map[netip.Addr]*member{}}
	for _, b := range backends {
		t.members[b.Address] = &member{node: b.Name, weight: b.Weight}
	}
	return t
}

// Pause says that the catalog gives no answer, which is no news of any backend.
func (t *Tracker) Pause() {
	for _, m := range t.members {
		m.doubted, m.critical = time.Time{}, time.Time{}
	}
}

// Observe takes the catalog's latest answer. It must be repeated as time passes.
func (t *Tracker) Observe(instances []consul.Instance, now time.Time) {
	listed, anyPassing := t.byAddress(instances)
	// A token that has lost its rights gets an empty list too, so that one is never believed.
	if t.empty = len(listed) == 0; t.empty {
		t.Pause()
		return
	}
	for address, m := range t.members {
		if _, ok := listed[address]; !ok && lasted(&m.doubted, now, t.grace) {
			delete(t.members, address)
		}
	}
	for address, i := range listed {
		m, known := t.members[address]
		if !known {
			m = &member{}
			t.members[address] = m
		}
		m.node, m.weight = i.Node, min(i.Weight, maxWeight)
		alone := i.Condition == consul.Critical && anyPassing
		if !alone {
			m.critical = time.Time{}
		}
		switch {
		case i.Condition == consul.Passing:
			m.doubted = time.Time{}
			m.set(site.Up, "", now)
		case lasted(&m.doubted, now, t.grace), alone && lasted(&m.critical, now, confirmTime), !known:
			m.set(site.Failing, i.Cause, now)
		}
	}
}

// maxWeight is the most that Consul itself accepts.
const maxWeight = 65535

// byAddress keeps the best instance at each address, since a backend has no port.
func (t *Tracker) byAddress(instances []consul.Instance) (listed map[netip.Addr]consul.Instance, anyPassing bool) {
	listed, t.unusable = make(map[netip.Addr]consul.Instance, len(instances)), nil
	for _, i := range instances {
		address, err := config.ParseBackendAddress(i.Address)
		if err != nil {
			t.unusable = append(t.unusable, fmt.Sprintf("node %q is left out: its address %q %v", i.Node, i.Address, err))
			continue
		}
		other, ok := listed[address]
		if !ok || i.Condition < other.Condition || (i.Condition == other.Condition && i.Weight > other.Weight) {
			listed[address] = i
		}
		anyPassing = anyPassing || i.Condition == consul.Passing
	}
	return listed, anyPassing
}

// lasted starts a clock unless it runs, and reports whether it has run for d.
func lasted(since *time.Time, now time.Time, d time.Duration) bool {
	if since.IsZero() {
		*since = now
	}
	return now.Sub(*since) >= d
}

func (m *member) set(state site.HealthState, cause string, now time.Time) {
	if first := m.health.State == ""; m.health.State != state && (!first || state != site.Up) {
		m.health.Since = now
	}
	m.health.State, m.health.Cause = state, cause
}
