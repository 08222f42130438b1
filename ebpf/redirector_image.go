package ebpf

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
)

//go:generate bpf/compile redirector -type drop -type peer_flag -type header -type peer

// redirectorDrops names the reasons of enum drop in bpf/redirector.h.
var redirectorDrops = [redirectorDropDROP_REASONS]string{
	redirectorDropDROP_UNKNOWN_SENDER:  "tunnel_unknown_sender",
	redirectorDropDROP_MALFORMED:       "tunnel_malformed",
	redirectorDropDROP_OUTER_FRAGMENT:  "tunnel_fragment",
	redirectorDropDROP_COALESCED:       "tunnel_coalesced",
	redirectorDropDROP_NO_SERVICE:      "tunnel_no_service",
	redirectorDropDROP_UNKNOWN_HOP:     "hop_unknown",
	redirectorDropDROP_HOP_UNREACHABLE: "hop_unreachable",
	redirectorDropDROP_HOP_TOO_BIG:     "hop_too_big",
	redirectorDropDROP_REWRITE_FAILED:  "tunnel_rewrite_failed",
}

// tallyKey names one of a Redirector's counters.
type tallyKey struct {
	kind tallyKind
	name string
}

type tallyKind uint8

const (
	tallyDropped tallyKind = iota
	tallyUnwrapped
	tallySentOn
)

// peerPath is the way to a backend. The zero value says that there is none.
type peerPath struct {
	self   bool
	link   int
	source netip.Addr
}

// redirectorPlan is all that a Redirector's image is made from.
type redirectorPlan struct {
	want     *State
	services []*Service
	// peers are the backends and this host, in ascending order, and paths the way to each.
	peers []netip.Addr
	paths []peerPath
	// Packets that this host tunnels to itself are received anew on this link.
	link int
	mac  net.HardwareAddr
}

// planRedirector returns a plan without its paths and link, and a *ServiceError for each service that it leaves out.
func planRedirector(want State) (*redirectorPlan, []error, error) {
	if want.Self.IsValid() && !plainAddress(want.Self) {
		return nil, nil, fmt.Errorf("this host's address %q is not a plain IPv4 or IPv6 address", want.Self)
	}
	for _, p := range want.TunnelSources {
		if !p.IsValid() || !plainAddress(p.Addr()) {
			return nil, nil, fmt.Errorf("tunnel source %q is not a plain IPv4 or IPv6 prefix", p)
		}
	}
	ports := slices.DeleteFunc([]uint16{want.Ports.FOU4, want.Ports.FOU6, want.Ports.GUE}, func(port uint16) bool { return port == 0 })
	if slices.Sort(ports); len(slices.Compact(ports)) < len(ports) {
		return nil, nil, errors.New("the tunnel ports must differ, since the port says what a packet holds")
	}

	want.Services = slices.Clone(want.Services)
	for i := range want.Services {
		s := &want.Services[i]
		s.Pass = false
		if !s.hopsByTable() {
			s.Current, s.Previous = nil, nil
		}
	}
	services, refused := usableServices(&want)
	p := &redirectorPlan{want: &want, services: services}
	known := map[netip.Addr]bool{{}: true}
	add := func(a netip.Addr) {
		if !known[a] {
			known[a], p.peers = true, append(p.peers, a)
		}
	}
	add(want.Self)
	for _, s := range services {
		for _, b := range s.Backends {
			add(b.Address)
		}
	}
	if len(p.peers) >= NoBackend {
		return nil, nil, fmt.Errorf("the services have %d backends, and the limit is %d", len(p.peers), NoBackend-1)
	}
	slices.SortFunc(p.peers, netip.Addr.Compare)
	return p, refused, nil
}

// hopsByTable reports whether FOU packets of the service may need a second hop that their addresses lead to. IPVS sends
// FOU for any Maglev service, whatever its Encap.
func (s *Service) hopsByTable() bool {
	return len(s.Previous) > 0 && !s.Datagram && (s.Encap == FOU || s.Table == Maglev) && s.Hash <= HashSource
}

// dropKeys are the counters with fixed slots.
func dropKeys() []tallyKey {
	var keys []tallyKey
	for _, reason := range redirectorDrops {
		keys = append(keys, tallyKey{tallyDropped, reason})
	}
	return keys
}

func (p *redirectorPlan) counterKeys() []tallyKey {
	keys := dropKeys()
	for _, s := range p.services {
		keys = append(keys, tallyKey{tallyUnwrapped, s.Name}, tallyKey{tallySentOn, s.Name})
	}
	return keys
}

func (p *redirectorPlan) senders() []netip.Prefix {
	if len(p.want.TunnelSources) == 0 {
		return []netip.Prefix{netip.PrefixFrom(netip.IPv4Unspecified(), 0), netip.PrefixFrom(netip.IPv6Unspecified(), 0)}
	}
	senders := slices.Clone(p.want.TunnelSources)
	for _, peer := range p.peers {
		senders = append(senders, netip.PrefixFrom(peer, peer.BitLen()))
	}
	return senders
}

// image lays the plan out as bpf/redirector.h describes.
func (p *redirectorPlan) image(counters map[tallyKey]uint32) []byte {
	header := redirectorHeader{
		Key: words(p.want.Key), Interface: uint32(p.link),
		Fou4: bigEndian(p.want.Ports.FOU4), Fou6: bigEndian(p.want.Ports.FOU6), Gue: bigEndian(p.want.Ports.GUE),
	}
	copy(header.Mac[:], p.mac)

	peers, leaves := make([]redirectorPeer, len(p.peers)), make([]leaf, len(p.peers))
	numbers := make(map[netip.Addr]uint16, len(p.peers))
	for i, address := range p.peers {
		peers[i] = peerRecord(address, p.paths[i])
		leaves[i] = leaf{netip.PrefixFrom(address, address.BitLen()), encode(uint32(i))}
		numbers[address] = uint16(i)
	}
	start := append(encode(header), encode(peers)...)
	m := newImage(len(start))
	m.put(0, start)

	records := make([]balancerService, len(p.services))
	for i, s := range p.services {
		var index []uint16
		if len(s.Current) > 0 {
			for _, b := range s.Backends {
				index = append(index, numbers[b.Address])
			}
		}
		records[i] = m.serviceRecord(s, index)
		records[i].Counter, records[i].Detail = uint16(counters[tallyKey{tallyUnwrapped, s.Name}]), counters[tallyKey{tallySentOn, s.Name}]
	}
	header.Vips4, header.Vips6 = m.addVIPs(p.services, records)
	header.Senders4, header.Senders6 = m.addSet(p.senders())
	header.Peers4, header.Peers6 = m.addTries(leaves)
	m.put(0, encode(header))
	return m.bytes
}

func peerRecord(address netip.Addr, path peerPath) redirectorPeer {
	record := redirectorPeer{Address: addressWords(address), Source: addressWords(path.source), Interface: uint32(path.link)}
	if address.Is6() {
		record.Flags |= uint32(redirectorPeerFlagPEER_IP6)
	}
	if path.self {
		record.Flags |= uint32(redirectorPeerFlagPEER_SELF)
	}
	return record
}
