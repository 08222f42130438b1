package bgp

import (
	"fmt"
	"net"
	"net/netip"
	"os"
	"strconv"

	"golang.org/x/sys/unix"
)

// hangUp ends this process's TCP connection between two addresses as the death
// of the process would. GoBGP does not give out its sockets, and every way that it
// has of ending a session sends a Cease, on which the router drops our routes.
// Nor does it tell the local port, but a router takes one session per address.
func hangUp(local netip.Addr, remote netip.AddrPort) error {
	entries, err := os.ReadDir("/proc/self/fd")
	if err != nil {
		return fmt.Errorf("find the session's socket: %w", err)
	}
	for _, entry := range entries {
		fd, err := strconv.Atoi(entry.Name())
		if err != nil || !connects(fd, local, remote) {
			continue
		}
		// Its owner may close fd, and the number be reused, at any time; not so a copy.
		held, err := unix.FcntlInt(uintptr(fd), unix.F_DUPFD_CLOEXEC, 0)
		if err != nil {
			continue
		}
		if connects(held, local, remote) {
			_ = unix.Shutdown(held, unix.SHUT_RDWR) // it fails only if the connection is over already
		}
		_ = unix.Close(held)
	}
	return nil
}

func connects(fd int, local netip.Addr, remote netip.AddrPort) bool {
	from, err := unix.Getsockname(fd)
	if err != nil || endpoint(from).Addr() != local.WithZone("") {
		return false
	}
	to, err := unix.Getpeername(fd)
	return err == nil && endpoint(to) == netip.AddrPortFrom(remote.Addr().WithZone(""), remote.Port()) && inZone(to, remote.Addr().Zone())
}

func endpoint(socket unix.Sockaddr) netip.AddrPort {
	switch s := socket.(type) {
	case *unix.SockaddrInet4:
		return netip.AddrPortFrom(netip.AddrFrom4(s.Addr), uint16(s.Port))
	case *unix.SockaddrInet6:
		return netip.AddrPortFrom(netip.AddrFrom16(s.Addr), uint16(s.Port))
	default:
		return netip.AddrPort{}
	}
}

// inZone tells apart routers that have the same link-local address on different links.
func inZone(socket unix.Sockaddr, zone string) bool {
	s, ok := socket.(*unix.SockaddrInet6)
	if !ok || zone == "" {
		return true
	}
	device, err := net.InterfaceByName(zone)
	return err == nil && device.Index == int(s.ZoneId)
}
