package backend

import (
	"bytes"
	"encoding/binary"
	"errors"
	"io/fs"
	"net/netip"
	"os"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"fairlead/internal/site"
)

// heldStates are those of a socket with a peer. A connected UDP socket is "established".
const heldStates = 1<<netlink.TCP_ESTABLISHED | 1<<netlink.TCP_SYN_RECV | 1<<netlink.TCP_CLOSE_WAIT |
	1<<netlink.TCP_FIN_WAIT1 | 1<<netlink.TCP_FIN_WAIT2 | 1<<netlink.TCP_CLOSING | 1<<netlink.TCP_LAST_ACK

// The layouts of struct inet_diag_req_v2 and struct inet_diag_msg. The netlink library's own listing cannot choose
// states, and holds every socket in memory.
const (
	diagRequestSize = 56

	diagFamily     = 0
	diagState      = 1
	diagLocalPort  = 4
	diagRemotePort = 6
	diagLocal      = 8
	diagRemote     = 24
	diagUnacked    = 60
	diagInode      = 68
	diagSize       = 72
)

// sockets calls visit for each socket of the protocol that has a peer.
func sockets(protocol site.Protocol, visit func(connection)) error {
	number := byte(unix.IPPROTO_TCP)
	if protocol == site.UDP {
		number = unix.IPPROTO_UDP
	}
	return diagnose(number, heldStates, func(message []byte) { visit(parseSocket(protocol, message)) })
}

// diagnose calls visit with the inet_diag_msg of each socket that is in one of the states.
func diagnose(protocol byte, states uint32, visit func(message []byte)) error {
	for _, family := range []byte{unix.AF_INET, unix.AF_INET6} {
		body := make([]byte, diagRequestSize)
		body[0], body[1] = family, protocol
		binary.NativeEndian.PutUint32(body[4:], states)
		request := nl.NewNetlinkRequest(nl.SOCK_DIAG_BY_FAMILY, unix.NLM_F_DUMP)
		request.AddRawData(body)
		err := request.ExecuteIter(unix.NETLINK_INET_DIAG, nl.SOCK_DIAG_BY_FAMILY, func(message []byte) bool {
			if len(message) >= diagSize {
				visit(message)
			}
			return true
		})
		if err != nil {
			return err
		}
	}
	return nil
}

func parseSocket(protocol site.Protocol, m []byte) connection {
	end := func(address, port int) netip.AddrPort {
		// A dual-stack socket shows an IPv4 peer as a mapped address.
		a := netip.AddrFrom16([16]byte(m[address:])).Unmap()
		if m[diagFamily] == unix.AF_INET {
			a = netip.AddrFrom4([4]byte(m[address:]))
		}
		return netip.AddrPortFrom(a, binary.BigEndian.Uint16(m[port:]))
	}
	c := connection{Flow: site.Flow{Protocol: protocol, VIP: end(diagLocal, diagLocalPort), Client: end(diagRemote, diagRemotePort)}}
	switch m[diagState] {
	case netlink.TCP_FIN_WAIT1, netlink.TCP_FIN_WAIT2, netlink.TCP_CLOSING, netlink.TCP_LAST_ACK:
		// No process can read from it, and nothing but the FIN is left to send.
		c.closing = binary.NativeEndian.Uint32(m[diagInode:]) == 0 && binary.NativeEndian.Uint32(m[diagUnacked:]) <= 1
	}
	return c
}

// From linux/netfilter/nfnetlink_conntrack.h and nf_conntrack_common.h.
const (
	conntrackGet   = unix.NFNL_SUBSYS_CTNETLINK<<8 | nl.IPCTNL_MSG_CT_GET
	attrStatusMask = 26
	statusDNAT     = 1 << 5
)

// translated calls visit for each open conntrack entry whose destination is translated.
func translated(visit func(connection)) error {
	// Asking by netlink would load conntrack on a host that does without it.
	count, err := os.ReadFile("/proc/sys/net/netfilter/nf_conntrack_count")
	if errors.Is(err, fs.ErrNotExist) || string(bytes.TrimSpace(count)) == "0" {
		return nil
	}
	if err != nil {
		return err
	}
	// The kernel filters by status, and only when it is given a family.
	for _, family := range []uint8{unix.AF_INET, unix.AF_INET6} {
		request := nl.NewNetlinkRequest(conntrackGet, unix.NLM_F_DUMP)
		request.AddData(&nl.Nfgenmsg{NfgenFamily: family, Version: nl.NFNETLINK_V0})
		request.AddData(nl.NewRtAttr(nl.CTA_STATUS, nl.BEUint32Attr(statusDNAT)))
		request.AddData(nl.NewRtAttr(attrStatusMask, nl.BEUint32Attr(statusDNAT)))
		err := request.ExecuteIter(unix.NETLINK_NETFILTER, 0, func(message []byte) bool {
			if c, open := parseEntry(message[nl.SizeofNfgenmsg:]); open {
				visit(c)
			}
			return true
		})
		if err != nil {
			return err
		}
	}
	return nil
}

func parseEntry(entry attributes) (c connection, open bool) {
	original := entry.get(nl.CTA_TUPLE_ORIG)
	ip, transport := original.get(nl.CTA_TUPLE_IP), original.get(nl.CTA_TUPLE_PROTO)
	end := func(v4, v6, port uint16) netip.AddrPort {
		address, ok := netip.AddrFromSlice(ip.get(v4))
		if !ok {
			address, _ = netip.AddrFromSlice(ip.get(v6))
		}
		return netip.AddrPortFrom(address, uint16(transport.get(port).number()))
	}
	c.Client = end(nl.CTA_IP_V4_SRC, nl.CTA_IP_V6_SRC, nl.CTA_PROTO_SRC_PORT)
	c.VIP = end(nl.CTA_IP_V4_DST, nl.CTA_IP_V6_DST, nl.CTA_PROTO_DST_PORT)
	switch transport.get(nl.CTA_PROTO_NUM).number() {
	case unix.IPPROTO_UDP:
		c.Protocol = site.UDP
		return c, true
	case unix.IPPROTO_TCP:
		// Conntrack cannot tell a half-closed connection from one that is ending, so none counts as closing.
		c.Protocol = site.TCP
		state := entry.get(nl.CTA_PROTOINFO).get(nl.CTA_PROTOINFO_TCP).get(nl.CTA_PROTOINFO_TCP_STATE).number()
		return c, state != nl.TCP_CONNTRACK_TIME_WAIT && state != nl.TCP_CONNTRACK_CLOSE
	}
	return c, false
}

// attributes is a run of netlink attributes, or the value of one. Reading it in place allocates nothing, which counts
// with a million entries.
type attributes []byte

// get returns the value of the attribute of that kind, or nil.
func (a attributes) get(kind uint16) attributes {
	for len(a) >= unix.SizeofNlAttr {
		length := int(binary.NativeEndian.Uint16(a))
		if length < unix.SizeofNlAttr || length > len(a) {
			break
		}
		if binary.NativeEndian.Uint16(a[2:])&nl.NLA_TYPE_MASK == kind {
			return a[unix.SizeofNlAttr:length]
		}
		a = a[min(len(a), (length+unix.NLA_ALIGNTO-1)&^(unix.NLA_ALIGNTO-1)):]
	}
	return nil
}

// number reads a big-endian value.
func (a attributes) number() (n uint32) {
	for _, b := range a {
		n = n<<8 | uint32(b)
	}
	return n
}
