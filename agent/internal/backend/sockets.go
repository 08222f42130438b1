package backend

import (
	"encoding/binary"
	"net/netip"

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
	for _, family := range []byte{unix.AF_INET, unix.AF_INET6} {
		body := make([]byte, diagRequestSize)
		body[0], body[1] = family, number
		binary.NativeEndian.PutUint32(body[4:], heldStates)
		request := nl.NewNetlinkRequest(nl.SOCK_DIAG_BY_FAMILY, unix.NLM_F_DUMP)
		request.AddRawData(body)
		err := request.ExecuteIter(unix.NETLINK_INET_DIAG, nl.SOCK_DIAG_BY_FAMILY, func(message []byte) bool {
			if len(message) >= diagSize {
				visit(parseSocket(protocol, message))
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
