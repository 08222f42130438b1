package decide

import (
	"fairlead/internal/site"
	"fairlead/internal/snapshot"
)

// witness is what a backend and the balancers have said of the backend's connections in one service.
type witness struct {
	agent, silent bool
	// buckets is nil without a report. It is valid for buckets that have not changed since snapshot settled.
	buckets map[int]uint32
	settled uint64
	entries uint64
}

func (in *Inputs) witness(service string, b *snapshot.Backend) witness {
	redirector, agent := in.Redirectors[b.Name]
	w := witness{agent: agent, silent: redirector.Silent, entries: in.Entries[site.Membership{Service: service, Backend: b.Address}]}
	if redirector.Usage != nil {
		w.buckets, w.settled = redirector.Usage.Services[service], redirector.Usage.Settled
	}
	return w
}

// connections returns the number that the backend is known to hold.
func (w *witness) connections() (n uint64) {
	for _, count := range w.buckets {
		n += uint64(count)
	}
	return max(n, w.entries)
}

// Connections returns the number that a backend is known to hold for a service.
func (in *Inputs) Connections(service string, b *snapshot.Backend) uint64 {
	w := in.witness(service, b)
	return w.connections()
}

// occupancy is what is known of a backend's connections in a bucket where it is previous.
type occupancy uint8

const (
	empty    occupancy = iota
	occupied           // or taken to be, since the backend is healthy but its agent is silent
	awaited            // a report is on its way
	unseen             // no report will come
	reported           // there is a report to look the bucket up in
)

// evidence returns what holds for all of a backend's buckets that last changed in the given snapshot.
func (s *step) evidence(backend int, changed uint64) occupancy {
	w := &s.witnesses[backend]
	switch {
	case s.svc.Backends[backend].Down && (!w.agent || w.silent):
		return empty
	case !w.agent || s.svc.Hash == site.HashSession:
		if !s.settled(changed) {
			return awaited
		}
		return unseen
	// An older report was made while some balancer could still send the backend new connections.
	case w.buckets != nil && w.settled >= changed:
		return reported
	case w.silent:
		return occupied
	}
	return awaited
}

func (s *step) occupancy(backend, bucket int, changed uint64) occupancy {
	if known := s.evidence(backend, changed); known != reported {
		return known
	}
	if _, inUse := s.witnesses[backend].buckets[bucket]; inUse {
		return occupied
	}
	return empty
}
