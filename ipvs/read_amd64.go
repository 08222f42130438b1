package ipvs

import (
	"bytes"
	"cmp"
	"context"
	"encoding/binary"
	"net/netip"
	"slices"

	"github.com/mdlayher/netlink"
	"github.com/mqliang/libipvs"
	vnetlink "github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

// From linux/ip_vs.h. libipvs knows only the counters of 32 bits.
const destinationStats64, statsPacketsIn, statsBytesIn = 12, 2, 4

// reader dumps the services of the network namespace in which it was opened.
type reader struct {
	socket *netlink.Conn
	family netlink.HeaderType
}

func openReader() (reader, error) {
	family, err := vnetlink.GenlFamilyGet(libipvs.IPVS_GENL_NAME)
	if err != nil {
		return reader{}, err
	}
	socket, err := netlink.Dial(unix.NETLINK_GENERIC, nil)
	if err != nil {
		return reader{}, err
	}
	r := reader{socket, netlink.HeaderType(family.ID)}
	if _, err := r.dump(libipvs.IPVS_CMD_GET_SERVICE, nil); err != nil {
		_ = socket.Close()
		return reader{}, err
	}
	return r, nil
}

// attributes are those of one service or destination, by type.
type attributes map[uint16][]byte

// nested returns the attributes inside one. The kernel wrote them, so they are well formed.
func nested(data []byte) attributes {
	list, _ := netlink.UnmarshalAttributes(data)
	byType := make(attributes, len(list))
	for _, a := range list {
		byType[a.Type&^netlink.Nested] = a.Data
	}
	return byType
}

// number returns an attribute of up to 64 bits, or 0 if it is missing.
func (a attributes) number(kind uint16) uint64 {
	var padded [8]byte
	copy(padded[:], a[kind])
	return binary.LittleEndian.Uint64(padded[:])
}

// address returns an attribute that has room for an address of either family.
func (a attributes) address(kind uint16, ipv6 bool) netip.Addr {
	if ipv6 {
		return netip.AddrFrom16([16]byte(a[kind]))
	}
	return netip.AddrFrom4([4]byte(a[kind]))
}

// dump returns the one attribute of each answer: a service or a destination.
func (r reader) dump(command byte, about []byte) ([][]byte, error) {
	header := []byte{command, libipvs.IPVS_GENL_VERSION, 0, 0}
	answers, err := r.socket.Execute(netlink.Message{
		Header: netlink.Header{Type: r.family, Flags: netlink.Request | netlink.Dump}, Data: append(header, about...),
	})
	found := make([][]byte, len(answers))
	for i, answer := range answers {
		found[i] = answer.Data[len(header):]
	}
	return found, err
}

// services returns each service once.
//
// The kernel resumes a dump by its place in a table that all namespaces share. If another namespace changes its services
// meanwhile, the dump repeats one of ours or leaves one out, and does not say so. Three are unlikely to miss the same one.
func (r reader) services() (all [][]byte, err error) {
	type name struct {
		family uint64
		Foreign
	}
	seen := map[name]bool{}
	for range 3 {
		services, err := r.dump(libipvs.IPVS_CMD_GET_SERVICE, nil)
		if err != nil {
			return nil, err
		}
		for _, service := range services {
			s := nested(service[unix.NLA_HDRLEN:])
			if n := (name{s.number(libipvs.IPVS_SVC_ATTR_AF), decodeForeign(s)}); !seen[n] {
				all, seen[n] = append(all, service), true
			}
		}
	}
	return all, nil
}

func (r reader) list(ctx context.Context) (own []ServiceStats, foreign []Foreign, err error) {
	services, err := r.services()
	if err != nil {
		return nil, nil, err
	}
	for _, service := range services {
		s := nested(service[unix.NLA_HDRLEN:])
		if !owned(uint32(s.number(libipvs.IPVS_SVC_ATTR_FWMARK))) {
			foreign = append(foreign, decodeForeign(s))
			continue
		}
		if err := ctx.Err(); err != nil {
			return nil, nil, err
		}
		destinations, err := r.dump(libipvs.IPVS_CMD_GET_DEST, service)
		if err != nil {
			return nil, nil, err
		}
		own = append(own, decodeService(s, destinations))
	}
	slices.SortFunc(own, func(a, b ServiceStats) int { return cmp.Compare(a.Mark, b.Mark) })
	return own, foreign, nil
}

func decodeForeign(s attributes) Foreign {
	if mark := s.number(libipvs.IPVS_SVC_ATTR_FWMARK); mark != 0 {
		return Foreign{Mark: uint32(mark)}
	}
	address := s.address(libipvs.IPVS_SVC_ATTR_ADDR, s.number(libipvs.IPVS_SVC_ATTR_AF) == unix.AF_INET6)
	return Foreign{
		Address:  netip.AddrPortFrom(address, binary.BigEndian.Uint16(s[libipvs.IPVS_SVC_ATTR_PORT])),
		Protocol: libipvs.Protocol(s.number(libipvs.IPVS_SVC_ATTR_PROTOCOL)).String(),
	}
}

func decodeService(s attributes, destinations [][]byte) ServiceStats {
	flags, name := uint32(s.number(libipvs.IPVS_SVC_ATTR_FLAGS)), bytes.TrimRight(s[libipvs.IPVS_SVC_ATTR_SCHED_NAME], "\x00")
	stats := ServiceStats{
		Service: Service{
			Mark:      uint32(s.number(libipvs.IPVS_SVC_ATTR_FWMARK)),
			IPv6:      s.number(libipvs.IPVS_SVC_ATTR_AF) == unix.AF_INET6,
			HashPort:  flags&flagHashPort != 0,
			OnePacket: flags&libipvs.IP_VS_SVC_F_ONEPACKET != 0,
			Altered:   string(name) != scheduler || flags&^knownFlags != 0,
		},
		Counters: make(map[netip.Addr]Counters, len(destinations)),
	}
	// A dump lists the newest first.
	for _, destination := range slices.Backward(destinations) {
		d := nested(destination[unix.NLA_HDRLEN:])
		hasPort := d.number(libipvs.IPVS_DEST_ATTR_PORT) != 0
		if hasPort || d.number(libipvs.IPVS_DEST_ATTR_FWD_METHOD) != libipvs.IP_VS_CONN_F_DROUTE || d.number(libipvs.IPVS_DEST_ATTR_U_THRESH) != 0 {
			stats.Altered = true
		}
		if hasPort {
			continue
		}
		address, traffic := d.address(libipvs.IPVS_DEST_ATTR_ADDR, stats.IPv6), nested(d[destinationStats64])
		stats.Destinations = append(stats.Destinations, Destination{address, uint32(d.number(libipvs.IPVS_DEST_ATTR_WEIGHT))})
		stats.Counters[address] = Counters{
			Packets: traffic.number(statsPacketsIn), Bytes: traffic.number(statsBytesIn),
			Active: uint32(d.number(libipvs.IPVS_DEST_ATTR_ACTIVE_CONNS)), Inactive: uint32(d.number(libipvs.IPVS_DEST_ATTR_INACT_CONNS)),
		}
	}
	return stats
}
