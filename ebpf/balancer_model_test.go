package ebpf

import (
	"encoding/binary"
	"net/netip"
	"slices"

	"github.com/gopacket/gopacket"
	"github.com/gopacket/gopacket/layers"

	"fairlead/internal/site"
	"fairlead/internal/table"
)

// balancerModel says in plain Go what the program does on an xdpRig.
type balancerModel struct {
	state State
	mtu   int
}

// verdict is the fate of a frame. frame is unset for a drop, and its tunnel's source port and flow label are zero.
type verdict struct {
	action  xdpAction
	frame   []byte
	reason  string
	service string
	backend netip.Addr
	length  int
	// limits names the filter's rules with a rate that counted it.
	limits []string
}

func dropped(reason string) verdict { return verdict{action: actionDrop, reason: reason} }

// modelIP is what an IP header and its extensions say.
type modelIP struct {
	from, to          netip.Addr
	size, length      int
	protocol          Protocol
	fragment, isLater bool
}

func be16(b []byte) int { return int(binary.BigEndian.Uint16(b)) }

func readModelIP(p []byte, v6 bool, extensions int) (ip modelIP, ok bool) {
	if !v6 {
		if len(p) < 20 {
			return ip, false
		}
		ip = modelIP{netip.AddrFrom4([4]byte(p[12:])), netip.AddrFrom4([4]byte(p[16:])), int(p[0]&15) * 4, be16(p[2:]), Protocol(p[9]),
			be16(p[6:])&0x3fff != 0, be16(p[6:])&0x1fff != 0}
		return ip, p[0]>>4 == 4 && ip.size >= 20
	}
	if len(p) < 40 {
		return ip, false
	}
	ip = modelIP{from: netip.AddrFrom16([16]byte(p[8:])), to: netip.AddrFrom16([16]byte(p[24:])), size: 40, length: 40 + be16(p[4:]), protocol: Protocol(p[6])}
	for ; extensions > 0 && !ip.fragment && slices.Contains([]Protocol{0, 43, 44, 60}, ip.protocol); extensions-- {
		if len(p) < ip.size+8 {
			return ip, false
		}
		header := p[ip.size:]
		if ip.size += 8; ip.protocol == 44 {
			ip.fragment, ip.isLater = true, be16(header[2:])>>3 != 0
		} else {
			ip.size += 8 * int(header[1])
		}
		ip.protocol = Protocol(header[0])
	}
	return ip, p[0]>>4 == 6
}

type modelFlow struct {
	protocol    Protocol
	client, vip netip.AddrPort
	isError     bool
	payload     []byte
	// header runs from the ports to the end of the frame. A quote with an extension header has none.
	header []byte
}

// readModelFlow returns a flow, or the reason to drop the packet.
func readModelFlow(p []byte, ip modelIP) (modelFlow, string) {
	v6, whole := ip.to.Is6(), p[:min(len(p), ip.length)]
	if ip.protocol == TCP || ip.protocol == UDP {
		if len(whole) < ip.size+map[Protocol]int{TCP: 20, UDP: 8}[ip.protocol] {
			return modelFlow{}, "malformed"
		}
		ports := p[ip.size:]
		return modelFlow{ip.protocol, netip.AddrPortFrom(ip.from, uint16(be16(ports))), netip.AddrPortFrom(ip.to, uint16(be16(ports[2:]))), false, whole[ip.size+8:], ports}, ""
	}
	icmp, errorTypes := Protocol(1), []byte{3, 11, 12}
	if v6 {
		icmp, errorTypes = 58, []byte{1, 2, 3, 4}
	}
	switch {
	case ip.protocol != icmp || ip.fragment:
		return modelFlow{}, "no_service"
	case len(whole) < ip.size+8:
		return modelFlow{}, "malformed"
	case !slices.Contains(errorTypes, p[ip.size]):
		return modelFlow{}, "no_service"
	}
	quote, ok := readModelIP(p[ip.size+8:], v6, 1)
	switch at := ip.size + 8 + quote.size; {
	case !ok:
		return modelFlow{}, "malformed"
	case quote.from != ip.to || quote.isLater || (quote.protocol != TCP && quote.protocol != UDP):
		return modelFlow{}, "no_service"
	case len(whole) < at+4:
		return modelFlow{}, "malformed"
	default:
		flow := modelFlow{quote.protocol, netip.AddrPortFrom(quote.to, uint16(be16(p[at+2:]))), netip.AddrPortFrom(quote.from, uint16(be16(p[at:]))), true, nil, nil}
		if !v6 || quote.size == 40 {
			flow.header = p[at:]
		}
		return flow, ""
	}
}

func anyHolds(prefixes []netip.Prefix, a netip.Addr) bool {
	return slices.ContainsFunc(prefixes, func(p netip.Prefix) bool { return p.Contains(a) })
}

// isPlainFrame reports whether a frame is one for the straight path.
func isPlainFrame(frame []byte) bool {
	ip, ok := readModelIP(frame[14:], false, 0)
	return ok && be16(frame[12:]) == 0x0800 && ip.size == 20 && !ip.fragment && (ip.protocol == TCP || ip.protocol == UDP) &&
		ip.length >= 40 && ip.length <= len(frame)-14
}

// judge expects that no rule's rate is reached.
func (m *balancerModel) judge(frame []byte) verdict {
	p, v6 := frame[14:], be16(frame[12:]) == 0x86dd
	ip, ok := readModelIP(p, v6, 4)
	services := slices.DeleteFunc(slices.Clone(m.state.Services), func(s Service) bool { return !anyHolds(s.Addresses, ip.to) })
	if len(services) == 0 || (!v6 && be16(frame[12:]) != 0x0800) {
		return verdict{action: actionPass, frame: frame}
	}
	view := viewForFilter(map[bool]int{false: 4, true: 6}[v6], p)
	drops, limits := view.matching(m.state.Filter)
	v := dropped("malformed")
	switch {
	case view.unreadable && len(m.state.Filter) > 0:
		return v
	case len(drops) > 0:
		return dropped("filter")
	case ok:
		v = m.balance(frame, ip, services)
	}
	v.limits = limits
	return v
}

// balance judges a frame that the filter has kept, given the services of its VIP.
func (m *balancerModel) balance(frame []byte, ip modelIP, services []Service) verdict {
	p, passed := frame[14:], verdict{action: actionPass, frame: frame}
	switch {
	case ip.isLater && slices.ContainsFunc(services, func(s Service) bool { return s.Pass && s.Protocol == ip.protocol }):
		return passed
	case ip.isLater && (ip.protocol != UDP || ip.length == 0 || ip.length > 9216 ||
		!slices.ContainsFunc(services, func(s Service) bool { return s.Protocol == UDP })):
		return dropped("fragment")
	case ip.isLater && ip.length > len(p):
		return dropped("malformed")
	case ip.isLater:
		return verdict{action: actionDrop} // The driver has it.
	}
	flow, reason := readModelFlow(p, ip)
	if reason != "" {
		return dropped(reason)
	}
	i := slices.IndexFunc(services, func(s Service) bool {
		return s.Protocol == flow.protocol && slices.ContainsFunc(s.Ports, func(r PortRange) bool { return r.First <= flow.vip.Port() && flow.vip.Port() <= r.Last })
	})
	switch {
	case ip.length > len(p):
		return dropped("malformed")
	case i < 0:
		return dropped("no_service")
	case services[i].Pass:
		return passed
	case ip.fragment && ip.protocol != UDP:
		return dropped("fragment")
	case len(services[i].Clients) > 0 && !anyHolds(services[i].Clients, flow.client.Addr()):
		return dropped("client_not_allowed")
	}
	to, hop := m.choose(&services[i], flow)
	if !to.IsValid() {
		return dropped("no_backend")
	}
	return m.send(frame, ip, flow, &services[i], to, hop)
}

func modelServerID(payload []byte) (id [4]byte) {
	if len(payload) >= 11 && payload[0]&0x80 != 0 && payload[5] >= 5 {
		payload = payload[5:]
	} else if len(payload) < 6 || payload[0]&0x80 != 0 {
		return id
	}
	if payload[1]>>5 == 7 {
		return id
	}
	return [4]byte(payload[2:])
}

func (m *balancerModel) choose(s *Service, flow modelFlow) (to, hop netip.Addr) {
	if id := modelServerID(flow.payload); s.Hash == HashQUIC && id != [4]byte{} {
		if i := slices.IndexFunc(s.Backends, func(b Backend) bool { return b.ServerID == id }); i >= 0 {
			return s.Backends[i].Address, hop
		}
	}
	if len(s.Current) == 0 {
		return to, hop
	}
	hash := site.HashFlow
	if s.Hash == HashSource {
		hash = site.HashSource
	}
	bucket := table.Slot(flow.client, hash)
	if end := int(s.Session.Offset) + int(s.Session.Length); s.Hash == HashSession && len(flow.payload) >= end {
		bucket = int(table.Keyed(m.state.Key, flow.payload[s.Session.Offset:end]) % uint64(len(s.Current)))
	} else if s.Table == Adaptive {
		bucket = table.KeyedSlot(m.state.Key, flow.client, hash, len(s.Current))
	}
	if s.Current[bucket] == NoBackend {
		return to, hop
	}
	to = s.Backends[s.Current[bucket]].Address
	if s.Encap == FOU || s.Datagram || len(s.Previous) == 0 || s.Previous[bucket] == NoBackend || s.Previous[bucket] == s.Current[bucket] {
		return to, hop
	}
	previous := s.Backends[s.Previous[bucket]].Address
	if s.Protocol == TCP {
		return to, previous
	}
	if m.reaches(previous) {
		return previous, to
	}
	return to, hop
}

func (m *balancerModel) isLocal(a netip.Addr) bool {
	return a == rigHost4 || a == rigHost6 || a == m.state.Self
}

func (m *balancerModel) reaches(a netip.Addr) bool {
	return m.isLocal(a) || netip.MustParsePrefix("10.0.0.0/8").Contains(a) || netip.MustParsePrefix("2001:db8:b::/48").Contains(a)
}

func (m *balancerModel) send(frame []byte, ip modelIP, flow modelFlow, s *Service, to, hop netip.Addr) verdict {
	if !m.reaches(to) {
		return dropped("backend_unreachable")
	}
	if ip.fragment {
		return verdict{action: actionDrop, service: s.Name, backend: to, length: ip.length}
	}
	p := frame[14:]
	port, innerProtocol, class := m.state.Ports.FOU4, byte(4), p[1]
	if ip.to.Is6() {
		port, innerProtocol, class = m.state.Ports.FOU6, 41, byte(be16(p)>>4)
	}
	var gue []byte
	if s.Encap == GUE {
		port, gue = m.state.Ports.GUE, append([]byte{byte(1 + hop.BitLen()/32), innerProtocol, 0, 0, 0, byte(hop.BitLen() / 128), 0, byte(min(hop.BitLen(), 1))}, hop.AsSlice()...)
	}
	room := m.mtu - 28 - len(gue)
	if to.Is6() || hop.Is6() {
		room -= 20
	}
	if ip.length > room {
		return refuseSize(frame, ip, flow, room)
	}

	v := verdict{action: actionTX, service: s.Name, backend: to, length: ip.length}
	from, macs := rigHost4, slices.Concat(rigRouterMAC, rigHostMAC)
	if to.Is6() {
		from = rigHost6
	}
	if m.isLocal(to) {
		v.action, from, macs = actionPass, to, frame[:12]
	}
	outer := networkLayer(from, to, layers.IPProtocolUDP)
	switch outer := outer.(type) {
	case *layers.IPv4:
		outer.TTL, outer.TOS = 64, class
	case *layers.IPv6:
		outer.HopLimit, outer.TrafficClass = 64, class
	}
	udp := binary.BigEndian.AppendUint64(nil, uint64(port)<<32|uint64(8+len(gue)+ip.length)<<16)
	packet := serializeLayers(outer, gopacket.Payload(slices.Concat(udp, gue, p[:ip.length])))
	v.frame = append(etherFrame(macs[:6], macs[6:], packet), p[ip.length:]...)
	return v
}

func refuseSize(frame []byte, ip modelIP, flow modelFlow, room int) verdict {
	first := ip.from.AsSlice()[0]
	if flow.isError || (ip.from.Is4() && (first == 0 || first == 127 || first >= 224 || frame[14+6]&0x40 == 0)) ||
		(ip.from.Is6() && (first == 0xff || ip.from.IsUnspecified())) {
		return dropped("too_big_unanswered")
	}
	reply := tooBigPacket(ip.to, ip.from, room, frame[14:14+128])
	return verdict{action: actionTX, reason: "too_big", frame: etherFrame(frame[6:12], frame[:6], reply)}
}
