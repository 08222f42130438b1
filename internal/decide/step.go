package decide

import (
	"cmp"
	"net/netip"
	"slices"
	"time"

	"fairlead/internal/site"
	"fairlead/internal/snapshot"
)

// step takes one service from a snapshot to the next.
type step struct {
	in       *Inputs
	now      time.Time
	sequence uint64
	cfg      *site.Service
	// old is nil where the table starts afresh.
	old *snapshot.Service

	svc snapshot.Service
	// was and witnesses run parallel to svc.Backends. A new backend's entry in was is nil.
	was       []*snapshot.Backend
	witnesses []witness
	progress  Progress
}

func (s *step) run(aliases map[netip.Addr]netip.Addr) {
	s.svc.Frontend = frontend(s.cfg, s.in.Overrides.Stages)
	if s.old != nil && reshaped(&s.old.Frontend, &s.svc.Frontend) != "" {
		s.old = nil
	}
	s.listBackends(aliases)
	s.judgeHealth()
	if s.svc.Table == site.Adaptive {
		s.adaptive()
	} else {
		s.maglev()
	}
}

// settled reports whether every agent has that snapshot or a later one.
func (s *step) settled(sequence uint64) bool { return s.in.Settled >= sequence }

func (s *step) drainDeadline() time.Duration {
	return cmp.Or(s.cfg.DrainDeadline, site.DefaultDrainDeadline)
}

// secondHop reports whether a previous slot is of any use to the service. Without one, buckets move at once.
func (s *step) secondHop() bool {
	return !s.in.instant && hasFlows(&s.svc.Frontend) && slices.ContainsFunc(s.witnesses, func(w witness) bool { return w.agent })
}

// hasFlows reports whether a service's connections depend on their buckets.
func hasFlows(f *site.Frontend) bool { return f.UDP != site.Datagram && f.Hash != site.HashQUIC }

// reshaped names the key whose change gives flows other buckets, if there is one.
func reshaped(old, next *site.Frontend) string {
	switch {
	case old.Table != next.Table:
		return "table"
	case old.Hash != next.Hash:
		return "hash"
	case old.Session != next.Session:
		return "session"
	case old.Buckets != next.Buckets:
		return "buckets"
	case old.Protocol != next.Protocol:
		return "protocol"
	}
	return ""
}

// predecessors finds the service in prev that each configured one carries on from: that of the same name, or one
// that took some of the same packets under a name that is gone.
func predecessors(prev *snapshot.Snapshot, cfg *site.Spec) map[string]*snapshot.Service {
	found := make(map[string]*snapshot.Service, len(cfg.Services))
	for i := range cfg.Services {
		found[cfg.Services[i].Name] = prev.Service(cfg.Services[i].Name)
	}
	var orphans []*snapshot.Service
	for i := range prev.Services {
		if _, kept := found[prev.Services[i].Name]; !kept {
			orphans = append(orphans, &prev.Services[i])
		}
	}
	for i := range cfg.Services {
		svc := &cfg.Services[i]
		if found[svc.Name] != nil {
			continue
		}
		if j := slices.IndexFunc(orphans, func(old *snapshot.Service) bool { return old.Overlaps(&svc.Frontend) }); j >= 0 {
			found[svc.Name] = orphans[j]
			orphans = slices.Delete(orphans, j, j+1)
		}
	}
	return found
}
