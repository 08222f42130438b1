package nexthop

import (
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"
)

// These are from linux/rtnetlink.h and linux/nexthop.h.
const (
	rtaNexthopID      = 30
	sizeofNexthop     = 8 // struct nhmsg
	sizeofGroupMember = 8 // struct nexthop_grp
)

// fib asks the kernel's routing tables about tunnel packets.
type fib struct {
	sockets map[int]*nl.SocketHandle
}

// fibRoute is the kernel's answer about one destination.
type fibRoute struct {
	// refusal says why the kernel has no route. The other fields are then zero.
	refusal string
	kind    uint8
	source  netip.Addr
	mtu     int
	// object is the ID of the route's nexthop object, if it has one. Its hops may then be left out.
	object int
	hops   []fibHop
}

type fibHop struct {
	link int
	// gateway is invalid for a destination on the link. Its family need not be the destination's.
	gateway      netip.Addr
	weight       int
	dead         bool
	encapsulates bool
}

func openFIB() (fib, error) {
	socket, err := nl.Subscribe(unix.NETLINK_ROUTE)
	if err != nil {
		return fib{}, fmt.Errorf("open netlink: %w", err)
	}
	return fib{map[int]*nl.SocketHandle{unix.NETLINK_ROUTE: {Socket: socket}}}, nil
}

func (f fib) close() { f.sockets[unix.NETLINK_ROUTE].Close() }

// ask returns the kernel's answer, or its refusal. An error says nothing about routes, and asking again may work.
func (f fib) ask(kind uint16, parts ...nl.NetlinkRequestData) (answer []byte, refusal string, err error) {
	request := &nl.NetlinkRequest{NlMsghdr: unix.NlMsghdr{Type: kind, Flags: unix.NLM_F_REQUEST}, Data: parts, Sockets: f.sockets}
	answers, err := request.Execute(unix.NETLINK_ROUTE, 0)
	errno, isErrno := errors.AsType[unix.Errno](err)
	switch {
	case isErrno && !slices.Contains([]unix.Errno{unix.ENOMEM, unix.ENOBUFS, unix.EINTR}, errno):
		return nil, errno.Error(), nil
	case err != nil:
		return nil, "", err
	case len(answers) == 0:
		return nil, "", errShortMessage
	}
	return answers[0], "", nil
}

// match returns the whole route that a packet matches, with all its next hops. from may be invalid.
func (f fib) match(to, from netip.Addr) (fibRoute, error) {
	return f.get(to, from, unix.RTM_F_FIB_MATCH)
}

// pick returns the one next hop and the source that the kernel would give a packet. from may be invalid.
func (f fib) pick(to, from netip.Addr) (fibRoute, error) { return f.get(to, from, 0) }

func (f fib) get(to, from netip.Addr, flags uint32) (fibRoute, error) {
	header := &nl.RtMsg{RtMsg: unix.RtMsg{Family: unix.AF_INET6, Dst_len: uint8(to.BitLen()), Src_len: uint8(from.BitLen()), Flags: flags}}
	if to.Is4() {
		header.Family = unix.AF_INET
	}
	parts := []nl.NetlinkRequestData{header, nl.NewRtAttr(unix.RTA_DST, to.AsSlice()), nl.NewRtAttr(unix.RTA_IP_PROTO, []byte{unix.IPPROTO_UDP})}
	if from.IsValid() {
		parts = append(parts, nl.NewRtAttr(unix.RTA_SRC, from.AsSlice()))
	}
	answer, refusal, err := f.ask(unix.RTM_GETROUTE, parts...)
	route := fibRoute{refusal: refusal}
	if answer != nil {
		route, err = parseRoute(answer)
	}
	if err != nil {
		return fibRoute{}, fmt.Errorf("look up the route to %v: %w", to, err)
	}
	return route, nil
}

func parseRoute(message []byte) (fibRoute, error) {
	attrs, err := parseAttributes(message, unix.SizeofRtMsg)
	if err != nil {
		return fibRoute{}, err
	}
	metrics, err := parseAttributes(attrs.value(unix.RTA_METRICS), 0)
	if err != nil {
		return fibRoute{}, err
	}
	header := nl.DeserializeRtMsg(message)
	route := fibRoute{kind: header.Type, source: attrs.address(unix.RTA_PREFSRC), mtu: metrics.number(unix.RTAX_MTU), object: attrs.number(rtaNexthopID)}
	rest := attrs.value(unix.RTA_MULTIPATH)
	if rest == nil {
		route.hops = []fibHop{routeHop(attrs, attrs.number(unix.RTA_OIF), 1, header.Flags)}
	}
	for len(rest) >= unix.SizeofRtNexthop {
		hop := nl.DeserializeRtNexthop(rest).RtNexthop
		size := min(int(hop.Len), len(rest))
		attrs, err := parseAttributes(rest[:size], unix.SizeofRtNexthop)
		if err != nil {
			return fibRoute{}, err
		}
		route.hops, rest = append(route.hops, routeHop(attrs, int(hop.Ifindex), int(hop.Hops)+1, uint32(hop.Flags))), rest[size:]
	}
	return route, nil
}

func routeHop(attrs attributes, link, weight int, flags uint32) fibHop {
	hop := fibHop{
		link: link, gateway: attrs.address(unix.RTA_GATEWAY), weight: weight,
		dead: flags&unix.RTNH_F_DEAD != 0, encapsulates: attrs.value(unix.RTA_ENCAP_TYPE) != nil,
	}
	// A gateway of the other family comes after two bytes that name the family.
	if via := attrs.value(unix.RTA_VIA); len(via) > 2 {
		hop.gateway, _ = netip.AddrFromSlice(via[2:])
	}
	return hop
}

// nexthopHeader is a struct nhmsg that selects nothing.
type nexthopHeader struct{}

func (nexthopHeader) Len() int          { return sizeofNexthop }
func (nexthopHeader) Serialize() []byte { return make([]byte, sizeofNexthop) }

// object returns the next hops of a nexthop object or group. One that has just been deleted has none.
func (f fib) object(id, weight int) ([]fibHop, error) {
	answer, refusal, err := f.ask(unix.RTM_GETNEXTHOP, nexthopHeader{}, nl.NewRtAttr(unix.NHA_ID, nl.Uint32Attr(uint32(id))))
	if refusal != "" {
		return nil, nil // The deletion's event brings another look-up.
	}
	var attrs attributes
	if err == nil {
		attrs, err = parseAttributes(answer, sizeofNexthop)
	}
	if err != nil {
		return nil, fmt.Errorf("read nexthop object %d: %w", id, err)
	}
	group := attrs.value(unix.NHA_GROUP)
	if group == nil {
		return []fibHop{{
			link: attrs.number(unix.NHA_OIF), gateway: attrs.address(unix.NHA_GATEWAY), weight: weight,
			encapsulates: attrs.value(unix.NHA_ENCAP_TYPE) != nil,
		}}, nil
	}
	var hops []fibHop
	for ; len(group) >= sizeofGroupMember; group = group[sizeofGroupMember:] {
		// The weight is stored less one, low byte first. Groups do not nest.
		member, err := f.object(int(binary.NativeEndian.Uint32(group)), int(binary.LittleEndian.Uint16(group[4:]))+1)
		if err != nil {
			return nil, err
		}
		hops = append(hops, member...)
	}
	return hops, nil
}
