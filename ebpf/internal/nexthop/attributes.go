package nexthop

import (
	"encoding/binary"
	"errors"
	"net/netip"
	"syscall"

	"github.com/vishvananda/netlink/nl"
)

var errShortMessage = errors.New("a netlink message is cut short")

// attributes are those of a netlink message. The netlink library's own types leave out nexthop objects, and most kinds
// of encapsulation.
type attributes []syscall.NetlinkRouteAttr

// parseAttributes returns the attributes that follow a header of this size.
func parseAttributes(message []byte, header int) (attributes, error) {
	if len(message) < header {
		return nil, errShortMessage
	}
	return nl.ParseRouteAttr(message[header:])
}

// value returns nil for an attribute that is absent.
func (a attributes) value(kind uint16) []byte {
	for _, attr := range a {
		if attr.Attr.Type&nl.NLA_TYPE_MASK == kind {
			return attr.Value
		}
	}
	return nil
}

func (a attributes) number(kind uint16) int {
	if value := a.value(kind); len(value) == 4 {
		return int(binary.NativeEndian.Uint32(value))
	}
	return 0
}

func (a attributes) address(kind uint16) netip.Addr {
	address, _ := netip.AddrFromSlice(a.value(kind))
	return address
}
