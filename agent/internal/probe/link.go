package probe

import (
	"errors"
	"fmt"
	"net/netip"

	"golang.org/x/sys/unix"
)

const (
	// bufferSize holds the probes that wait for dead neighbours, which would otherwise keep all others from being sent.
	bufferSize = 8 << 20
	// mostReplies bounds the work that a flood can cause in a tick.
	mostReplies = 4096
)

// link is the sockets of one family. They stay out of Go's poller, which would wake the process for every answer.
type link struct {
	// tunnel sends the probes and gets redirectors' answers. icmp gets the kernels' replies.
	tunnel, icmp int
}

func openLink(v6 bool, source netip.Addr) (*link, error) {
	family, icmp := unix.AF_INET, unix.IPPROTO_ICMP
	// Like other tunnel packets, probes and answers have no outer checksum.
	options := [][3]int{{unix.SOL_SOCKET, unix.SO_NO_CHECK, 1}}
	if v6 {
		family, icmp = unix.AF_INET6, unix.IPPROTO_ICMPV6
		options = [][3]int{{unix.IPPROTO_UDP, unix.UDP_NO_CHECK6_TX, 1}, {unix.IPPROTO_UDP, unix.UDP_NO_CHECK6_RX, 1}}
	}
	const flags = unix.SOCK_NONBLOCK | unix.SOCK_CLOEXEC
	var l link
	var errTunnel, errICMP error
	l.tunnel, errTunnel = unix.Socket(family, unix.SOCK_DGRAM|flags, 0)
	l.icmp, errICMP = unix.Socket(family, unix.SOCK_RAW|flags, icmp)
	err := errors.Join(errTunnel, errICMP)
	for _, option := range options {
		err = errors.Join(err, unix.SetsockoptInt(l.tunnel, option[0], option[1], option[2]))
	}
	if source.IsValid() {
		err = errors.Join(err, unix.Bind(l.tunnel, sockaddr(netip.AddrPortFrom(source, 0))))
	}
	if err != nil {
		l.close()
		return nil, fmt.Errorf("open the probes' sockets, which needs CAP_NET_RAW: %w", err)
	}
	// Only a user namespace refuses these, and the default sizes do for a small site.
	_ = unix.SetsockoptInt(l.tunnel, unix.SOL_SOCKET, unix.SO_SNDBUFFORCE, bufferSize)
	_ = unix.SetsockoptInt(l.tunnel, unix.SOL_SOCKET, unix.SO_RCVBUFFORCE, bufferSize)
	_ = unix.SetsockoptInt(l.icmp, unix.SOL_SOCKET, unix.SO_RCVBUFFORCE, bufferSize)
	return &l, nil
}

func sockaddr(a netip.AddrPort) unix.Sockaddr {
	if a.Addr().Is4() {
		return &unix.SockaddrInet4{Addr: a.Addr().As4(), Port: int(a.Port())}
	}
	return &unix.SockaddrInet6{Addr: a.Addr().As16(), Port: int(a.Port())}
}

func (l *link) send(to netip.AddrPort, payload []byte) error {
	return unix.Sendto(l.tunnel, payload, 0, sockaddr(to))
}

// receive calls visit for each packet that has come.
func (l *link) receive(visit func(from netip.Addr, packet []byte)) {
	var packet [512]byte
	for _, socket := range []int{l.tunnel, l.icmp} {
		for range mostReplies {
			n, from, err := unix.Recvfrom(socket, packet[:], 0)
			if err != nil {
				break
			}
			switch from := from.(type) {
			case *unix.SockaddrInet4:
				visit(netip.AddrFrom4(from.Addr), packet[:n])
			case *unix.SockaddrInet6:
				visit(netip.AddrFrom16(from.Addr), packet[:n])
			}
		}
	}
}

func (l *link) close() {
	// Nothing is left to write, and a socket that failed to open is -1.
	_, _ = unix.Close(l.tunnel), unix.Close(l.icmp)
}
