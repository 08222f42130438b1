package backend

import (
	"fmt"
	"net/netip"
	"slices"

	"fairlead/internal/site"
	"fairlead/internal/snapshot"
)

// connection is a flow that this host holds: a TCP socket, a connected UDP socket, or a conntrack entry that translates
// a VIP. TIME_WAIT is left out: both sides have closed and all data is acknowledged, so the worst that losing the bucket
// can do is to answer a repeated FIN with a reset, and that is not worth holding every drain for a minute or two.
type connection struct {
	site.Flow
	// closing says that no more data can be delivered on it.
	closing bool
}

// listConnections returns site.Usage.Services for the services that list the backend, from the calling thread's network
// namespace. It leaves out those whose flows no socket shows: datagram, quic and session services.
func listConnections(s *snapshot.Snapshot, backend string) (map[string]map[int]uint32, error) {
	t := newTally(s, backend)
	for _, protocol := range t.protocols {
		if err := sockets(protocol, t.add); err != nil {
			return nil, fmt.Errorf("list %s sockets: %w", protocol, err)
		}
	}
	if len(t.protocols) > 0 {
		if err := translated(t.add); err != nil {
			return nil, fmt.Errorf("list conntrack entries: %w", err)
		}
	}
	return t.buckets, nil
}

// tally sorts connections into buckets. The cost of each depends on the number of prefix lengths, not of services.
type tally struct {
	key       site.Key
	protocols []site.Protocol
	lengths   []int
	services  map[netip.Prefix][]*snapshot.Service
	buckets   map[string]map[int]uint32
}

func newTally(s *snapshot.Snapshot, backend string) *tally {
	t := &tally{key: s.Key, services: map[netip.Prefix][]*snapshot.Service{}, buckets: map[string]map[int]uint32{}}
	for i := range s.Services {
		svc := &s.Services[i]
		if !visible(svc) || !Serves(svc, backend) {
			continue
		}
		t.buckets[svc.Name] = map[int]uint32{}
		t.protocols = include(t.protocols, svc.Protocol)
		for _, vip := range svc.Addresses {
			t.lengths = include(t.lengths, vip.Bits())
			t.services[vip.Masked()] = append(t.services[vip.Masked()], svc)
		}
	}
	return t
}

func visible(svc *snapshot.Service) bool {
	return svc.UDP != site.Datagram && svc.Hash != site.HashQUIC && svc.Hash != site.HashSession
}

func include[T comparable](set []T, v T) []T {
	if slices.Contains(set, v) {
		return set
	}
	return append(set, v)
}

func (t *tally) add(c connection) {
	svc := t.find(c.Flow)
	if svc == nil {
		return
	}
	var open uint32
	if !c.closing {
		open = 1
	}
	t.buckets[svc.Name][svc.Bucket(t.key, c.Client)] += open
}

func (t *tally) find(flow site.Flow) *snapshot.Service {
	hasPort := func(r site.PortRange) bool { return r.Contains(flow.VIP.Port()) }
	for _, length := range t.lengths {
		// A length that is too long for the family gives the zero prefix, which has no service.
		vip, _ := flow.VIP.Addr().Prefix(length)
		for _, svc := range t.services[vip] {
			if svc.Protocol == flow.Protocol && slices.ContainsFunc(svc.Ports, hasPort) {
				return svc
			}
		}
	}
	return nil
}
