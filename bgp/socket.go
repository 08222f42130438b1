package bgp

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"strconv"
	"time"

	"golang.org/x/sys/unix"

	"fairlead/internal/host/rtnl"
)

// fullTTL is what TTL security sends with.
const fullTTL = 255

// hangUp ends a connection as the death of the process would. Every way that GoBGP
// has of ending a session sends a Cease, on which the router drops our routes.
func hangUp(fd int) {
	// Data that came after a shutdown for reading would reset the connection, and hide the router's answer.
	_ = unix.Shutdown(fd, unix.SHUT_WR) // it fails only if the connection is over already
}

// awaitClose waits a second at most for the router to close its end of a connection.
func awaitClose(fd int) {
	for deadline := time.Now().Add(time.Second); time.Now().Before(deadline); {
		watch := []unix.PollFd{{Fd: int32(fd), Events: unix.POLLRDHUP}}
		if _, err := unix.Poll(watch, max(0, int(time.Until(deadline).Milliseconds()))); !errors.Is(err, unix.EINTR) {
			return
		}
	}
}

// raiseTTLIfIgnored gives a connection a full TTL if the router took it and has acknowledged next to nothing since, and
// reports whether that is so. BIRD and FRR begin to check the TTL only once they have accepted a connection. Left as it
// is, not even its end would reach them, and BIRD would turn away every other for four minutes.
//
// Where we check the TTL, the router's acknowledgement may come before the check begins. Then only its OPEN is missing.
func raiseTTLIfIgnored(local netip.Addr, remote netip.AddrPort, weCheck bool) (ignored bool) {
	// A socket that cannot be found or changed is left to the hold timer.
	_ = withSocket(local, remote, func(fd int) {
		const synAndOpen, patienceMillis = 2, 2000
		info, err := unix.GetsockoptTCPInfo(fd, unix.IPPROTO_TCP, unix.TCP_INFO)
		if err != nil || info.Delivered > synAndOpen {
			return
		}
		if info.Retransmits < 2 && (!weCheck || info.Last_ack_recv < patienceMillis) {
			return
		}
		ignored = true
		if remote.Addr().Is4() {
			_ = unix.SetsockoptInt(fd, unix.IPPROTO_IP, unix.IP_TTL, fullTTL)
		} else {
			_ = unix.SetsockoptInt(fd, unix.IPPROTO_IPV6, unix.IPV6_UNICAST_HOPS, fullTTL)
		}
	})
	return ignored
}

// withSocket calls f with this process's connection between two addresses. The local one may be left out. GoBGP gives
// out neither its sockets nor their local ports, but a router takes one session per address.
func withSocket(local netip.Addr, remote netip.AddrPort, f func(fd int)) error {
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
			f(held)
		}
		_ = unix.Close(held)
	}
	return nil
}

func connects(fd int, local netip.Addr, remote netip.AddrPort) bool {
	from, err := unix.Getsockname(fd)
	if err != nil || local.IsValid() && rtnl.AddrPort(from).Addr() != local.WithZone("") {
		return false
	}
	to, err := unix.Getpeername(fd)
	return err == nil && rtnl.AddrPort(to) == netip.AddrPortFrom(remote.Addr().WithZone(""), remote.Port()) && inZone(to, remote.Addr().Zone())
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
