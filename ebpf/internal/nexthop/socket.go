package nexthop

import (
	"errors"
	"syscall"

	"golang.org/x/sys/unix"
)

// queueBytes is room for about 10,000 events.
const queueBytes = 4 << 20

// eventSocket receives routing netlink's events. It stays out of Go's poller, which would wake a thread for each event
// even while the reader pauses, and so double the cost of a flood.
type eventSocket struct {
	fd int
	// interrupted is an eventfd that ends await.
	interrupted int
	buffer      []byte
}

func openEventSocket() (*eventSocket, error) {
	fd, err := unix.Socket(unix.AF_NETLINK, unix.SOCK_RAW|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, unix.NETLINK_ROUTE)
	if err != nil {
		return nil, err
	}
	if unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_RCVBUFFORCE, queueBytes) != nil {
		_ = unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_RCVBUF, queueBytes) // A short queue only overflows sooner.
	}
	s := &eventSocket{fd: fd, buffer: make([]byte, 64<<10)}
	err = unix.Bind(fd, &unix.SockaddrNetlink{Family: unix.AF_NETLINK})
	if err == nil {
		s.interrupted, err = unix.Eventfd(0, unix.EFD_CLOEXEC)
	}
	if err != nil {
		return nil, errors.Join(err, unix.Close(fd))
	}
	return s, nil
}

// subscribe joins the groups, or leaves them.
func (s *eventSocket) subscribe(groups []int, on bool) error {
	option := unix.NETLINK_DROP_MEMBERSHIP
	if on {
		option = unix.NETLINK_ADD_MEMBERSHIP
	}
	for _, group := range groups {
		if err := unix.SetsockoptInt(s.fd, unix.SOL_NETLINK, option, group); err != nil {
			return err
		}
	}
	return nil
}

// await returns when there is something to receive, after interrupt, and now and then for no reason.
func (s *eventSocket) await() {
	_, _ = unix.Poll([]unix.PollFd{{Fd: int32(s.fd), Events: unix.POLLIN}, {Fd: int32(s.interrupted), Events: unix.POLLIN}}, -1)
}

// receive returns events that are valid until the next call, or EAGAIN. Any other error means that events were lost.
func (s *eventSocket) receive() ([]syscall.NetlinkMessage, error) {
	n, err := unix.Read(s.fd, s.buffer)
	if err != nil {
		return nil, err
	}
	return syscall.ParseNetlinkMessage(s.buffer[:n])
}

func (s *eventSocket) interrupt() {
	_, _ = unix.Write(s.interrupted, []byte{1, 0, 0, 0, 0, 0, 0, 0}) // Only a full counter refuses.
}

// close must not run beside another method.
func (s *eventSocket) close() {
	_, _ = unix.Close(s.fd), unix.Close(s.interrupted) // Nothing is left to write.
}
