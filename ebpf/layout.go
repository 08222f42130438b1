package ebpf

import (
	"fmt"
	"maps"
	"net/netip"
	"slices"

	"golang.org/x/sys/unix"
)

// dropReasons are the keys of a Balancer's Stats.Drops, by counter slot.
var dropReasons = [balancerDropDROP_REASONS]string{
	balancerDropDROP_MALFORMED:          "malformed",
	balancerDropDROP_NO_SERVICE:         "no_service",
	balancerDropDROP_FRAGMENT:           "fragment",
	balancerDropDROP_CLIENT:             "client_not_allowed",
	balancerDropDROP_NO_BACKEND:         "no_backend",
	balancerDropDROP_UNREACHABLE:        "backend_unreachable",
	balancerDropDROP_TOO_BIG:            "too_big",
	balancerDropDROP_TOO_BIG_UNANSWERED: "too_big_unanswered",
	balancerDropDROP_NO_HEADROOM:        "no_headroom",
	balancerDropDROP_FILTER:             "filter",
}

// tally names one of a Balancer's counters by its only set field.
type tally struct {
	drop, service string
	backend       netip.Addr
}

func dropTallies() []tally {
	var tallies []tally
	for _, reason := range dropReasons {
		tallies = append(tallies, tally{drop: reason})
	}
	return tallies
}

// layout is all that follows from a State alone.
type layout struct {
	state    State
	services []*Service
	refused  []error
	// backends are those of all services, in ascending order. Tables hold indexes into it.
	backends []netip.Addr
	index    map[netip.Addr]uint16
	tallies  []tally
	features balancerFeature
}

func newLayout(want State) *layout {
	l := &layout{state: cloneState(want), index: map[netip.Addr]uint16{}, tallies: dropTallies()}
	l.services, l.refused = usableServices(&l.state)
	for _, s := range l.services {
		l.features |= s.features()
		if s.Pass {
			continue
		}
		l.tallies = append(l.tallies, tally{service: s.Name})
		for _, b := range s.Backends {
			l.index[b.Address] = 0
		}
	}
	l.backends = slices.SortedFunc(maps.Keys(l.index), netip.Addr.Compare)
	for i, address := range l.backends {
		l.index[address] = uint16(i)
		l.tallies = append(l.tallies, tally{backend: address})
	}
	return l
}

// idle reports whether there is nothing for a program to do.
func (l *layout) idle() bool { return len(l.state.Services) == 0 }

func (s *Service) features() (f balancerFeature) {
	need := func(feature balancerFeature, needed bool) {
		if needed {
			f |= feature
		}
	}
	for _, p := range s.Addresses {
		need(balancerFeatureFEATURE_VIP4, p.Addr().Is4())
		need(balancerFeatureFEATURE_VIP6, p.Addr().Is6())
	}
	need(balancerFeatureFEATURE_BACKEND6, slices.ContainsFunc(s.Backends, func(b Backend) bool { return b.Address.Is6() }))
	need(balancerFeatureFEATURE_CLIENTS, len(s.Clients) > 0)
	need(balancerFeatureFEATURE_SESSION, s.Hash == HashSession)
	need(balancerFeatureFEATURE_QUIC, s.Hash == HashQUIC)
	return f
}

var (
	headerSize  = len(encode(balancerHeader{}))
	backendSize = len(encode(balancerBackend{}))
)

// image returns the balancer's image, with the backends' records left for putBackends. lastSize is that of the image
// before, which this one's is likely to be near.
func (l *layout) image(slots map[tally]uint32, lastSize int) []byte {
	m := newImage(headerSize + len(l.backends)*backendSize)
	m.bytes = slices.Grow(m.bytes, lastSize+lastSize/16)
	records := make([]balancerService, len(l.services))
	for i, s := range l.services {
		index := make([]uint16, len(s.Backends))
		for j, b := range s.Backends {
			index[j] = l.index[b.Address]
		}
		records[i] = m.serviceRecord(s, index)
		if !s.Pass {
			records[i].Counter, records[i].Detail = uint16(slots[tally{service: s.Name}]), addDetail(m, s, index)
		}
	}
	ports := l.state.Ports
	header := balancerHeader{Key: words(l.state.Key), Fou4: bigEndian(ports.FOU4), Fou6: bigEndian(ports.FOU6), Gue: bigEndian(ports.GUE)}
	header.Vips4, header.Vips6 = m.addVIPs(l.services, records)
	m.put(0, encode(header))
	return m.bytes
}

func addDetail(m *image, s *Service, index []uint16) uint32 {
	var detail balancerDetail
	detail.Clients4, detail.Clients6 = m.addSet(s.Clients)
	switch s.Hash {
	case HashSession:
		detail.SessionOffset, detail.SessionLength = s.Session.Offset, uint16(s.Session.Length)
	case HashQUIC:
		var ids []leaf
		taken := map[[4]byte]bool{{}: true}
		for i, b := range s.Backends {
			if !taken[b.ServerID] {
				ids = append(ids, leaf{netip.PrefixFrom(netip.AddrFrom4(b.ServerID), 32), encode(uint32(index[i]))})
			}
			taken[b.ServerID] = true
		}
		detail.ServerIds, _ = m.addTries(ids)
	}
	if detail == (balancerDetail{}) {
		return 0
	}
	return m.add(encode(detail))
}

// putBackends writes the backends' records, given a path for each.
func (l *layout) putBackends(image []byte, paths []path, slots map[tally]uint32) {
	records := make([]balancerBackend, len(paths))
	for i, p := range paths {
		address, record := l.backends[i], &records[i]
		*record = balancerBackend{
			Address: addressWords(address), Source: addressWords(p.source), Macs: [12]byte(append(p.mac[:], p.egress.mac[:]...)),
			Interface: uint32(p.egress.link), Mtu: uint32(p.egress.mtu), Counter: slots[tally{backend: address}],
		}
		if p.egress.vlan != 0 {
			record.Vlan = uint32(bigEndian(unix.ETH_P_8021Q)) | uint32(bigEndian(p.egress.vlan))<<16
		}
		if address.Is6() {
			record.Flags |= uint32(balancerBackendFlagBACKEND_IP6)
		}
		if p.local {
			record.Flags |= uint32(balancerBackendFlagBACKEND_LOCAL)
		}
	}
	copy(image[headerSize:], encode(records))
}

// problems returns a *ServiceError for each service that was refused, or that has backends and a path to none.
func (l *layout) problems(paths []path) []error {
	problems := slices.Clone(l.refused)
	for _, s := range l.services {
		if s.Pass || len(s.Backends) == 0 || slices.ContainsFunc(s.Backends, func(b Backend) bool { return paths[l.index[b.Address]].unreachable == "" }) {
			continue
		}
		first := s.Backends[0].Address
		problems = append(problems, &ServiceError{s.Name, fmt.Errorf("no backend can be reached; %v: %s", first, paths[l.index[first]].unreachable)})
	}
	return problems
}
