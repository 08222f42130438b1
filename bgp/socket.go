package bgp

import (
	"fmt"
	"net/netip"
	"os"
	"strconv"

	"golang.org/x/sys/unix"
)

// hangUp ends this process's TCP connection between two addresses as the death
// of the process would. GoBGP does not give out its sockets, and every way that it
// has of ending a session sends a Cease, on which the router drops our routes.
func hangUp(local, remote netip.AddrPort) error {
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

func connects(fd int, local, remote netip.AddrPort) bool {
	from, err := unix.Getsockname(fd)
	if err != nil || !is(from, local) {
		return false
	}
	to, err := unix.Getpeername(fd)
	return err == nil && is(to, remote)
}

func is(socket unix.Sockaddr, want netip.AddrPort) bool {
	switch s := socket.(type) {
	case *unix.SockaddrInet4:
		return s.Port == int(want.Port()) && netip.AddrFrom4(s.Addr) == want.Addr()
	case *unix.SockaddrInet6:
		return s.Port == int(want.Port()) && netip.AddrFrom16(s.Addr) == want.Addr().WithZone("")
	default:
		return false
	}
}
