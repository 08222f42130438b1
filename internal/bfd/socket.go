package bfd

import (
	"encoding/binary"
	"errors"
	"fmt"
	"hash/crc32"
	"net"
	"net/netip"

	"golang.org/x/sys/unix"
)

// The sockets are not the Go runtime's, whose poller would have to be scheduled before a packet is seen.

const (
	singleHopPort = 3784
	multihopPort  = 4784
	// Packets come from this port or a higher one.
	firstSourcePort = 49152
	// Packets leave with this TTL, so one that arrives with it has passed no router.
	fullTTL = 255
	// networkControl is DSCP CS6, which queues serve first.
	networkControl = 0xc0
)

// listener names a receiving socket. All sessions of one kind share it.
type listener struct {
	ipv6, multihop bool
}

func (l listener) port() int {
	if l.multihop {
		return multihopPort
	}
	return singleHopPort
}

func (l listener) wildcard() netip.Addr {
	if l.ipv6 {
		return netip.IPv6Unspecified()
	}
	return netip.IPv4Unspecified()
}

// option is a socket option, with its name in each family.
type option struct{ ipv4, ipv6, value int }

func (l listener) socket(options ...option) (int, error) {
	family, level := unix.AF_INET, unix.IPPROTO_IP
	if l.ipv6 {
		family, level = unix.AF_INET6, unix.IPPROTO_IPV6
	}
	fd, err := unix.Socket(family, unix.SOCK_DGRAM|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return -1, err
	}
	if l.ipv6 {
		err = unix.SetsockoptInt(fd, level, unix.IPV6_V6ONLY, 1)
	}
	for _, o := range options {
		name := o.ipv4
		if l.ipv6 {
			name = o.ipv6
		}
		err = errors.Join(err, unix.SetsockoptInt(fd, level, name, o.value))
	}
	if err != nil {
		return -1, errors.Join(err, unix.Close(fd))
	}
	return fd, nil
}

// open does not share the port: the kernel would give each packet to only one of two daemons.
func (l listener) open() (int, error) {
	fd, err := l.socket(option{unix.IP_RECVTTL, unix.IPV6_RECVHOPLIMIT, 1})
	if err != nil {
		return -1, fmt.Errorf("open a UDP socket: %w", err)
	}
	if err = unix.Bind(fd, place{address: l.wildcard()}.at(l.port())); err == nil {
		return fd, nil
	}
	_ = unix.Close(fd) // nothing was written
	if errors.Is(err, unix.EADDRINUSE) {
		return -1, fmt.Errorf("UDP port %d %w", l.port(), ErrPortTaken)
	}
	return -1, fmt.Errorf("listen on UDP port %d: %w", l.port(), err)
}

// openSender derives the source port from the peer, so that a session which is resumed keeps it.
func (l listener) openSender(local, peer place) (int, error) {
	fd, err := l.socket(option{unix.IP_TTL, unix.IPV6_UNICAST_HOPS, fullTTL}, option{unix.IP_TOS, unix.IPV6_TCLASS, networkControl})
	if err != nil {
		return -1, fmt.Errorf("open a UDP socket: %w", err)
	}
	const ports = 1<<16 - firstSourcePort
	first := int(crc32.ChecksumIEEE(peer.address.AsSlice()) % ports)
	for i := range ports {
		if err = unix.Bind(fd, local.at(firstSourcePort+(first+i)%ports)); !errors.Is(err, unix.EADDRINUSE) {
			break
		}
	}
	if err != nil {
		return -1, errors.Join(fmt.Errorf("send from %v: %w", local.address, err), unix.Close(fd))
	}
	return fd, nil
}

// place is an address as the kernel tells it: a link-local one has the index of its interface, and none has a zone.
type place struct {
	address netip.Addr
	link    uint32
}

func placeOf(address netip.Addr) (place, error) {
	p := place{address: address.WithZone("")}
	if zone := address.Zone(); zone != "" {
		device, err := net.InterfaceByName(zone)
		if err != nil {
			return p, fmt.Errorf("interface %s: %w", zone, err)
		}
		p.link = uint32(device.Index)
	}
	return p, nil
}

func (p place) at(port int) unix.Sockaddr {
	if p.address.Is4() {
		return &unix.SockaddrInet4{Addr: p.address.As4(), Port: port}
	}
	return &unix.SockaddrInet6{Addr: p.address.As16(), Port: port, ZoneId: p.link}
}

// datagram is what came in on a listener. Its data lasts until the next one is read.
type datagram struct {
	data []byte
	from place
	ttl  int
}

// inbox has room for a packet of the greatest length, and for its TTL.
type inbox struct {
	data    [255]byte
	control [64]byte
}

// read returns false if nothing is waiting.
func (b *inbox) read(fd int) (datagram, bool) {
	n, controlSize, _, from, err := unix.Recvmsg(fd, b.data[:], b.control[:], 0)
	if err != nil {
		return datagram{}, false
	}
	d := datagram{data: b.data[:n]}
	switch from := from.(type) {
	case *unix.SockaddrInet4:
		d.from = place{address: netip.AddrFrom4(from.Addr)}
	case *unix.SockaddrInet6:
		d.from = place{netip.AddrFrom16(from.Addr), from.ZoneId}
	}
	// The TTL is the only control message that the socket asks for.
	if controlSize >= unix.CmsgLen(4) {
		d.ttl = int(binary.NativeEndian.Uint32(b.control[unix.CmsgLen(0):]))
	}
	return d, true
}
