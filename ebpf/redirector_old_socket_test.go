package ebpf

import (
	"context"
	"io"
	"net"
	"net/netip"
	"sync/atomic"
	"syscall"
	"testing"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"fairlead/internal/lab/labtest"
)

// lastFixedPort gives out client ports below the ephemeral range, each once.
var lastFixedPort atomic.Int32

func (s *hopSite) dialFrom(t *testing.T, v6 bool, port int) *net.TCPConn {
	t.Helper()
	dialer := &net.Dialer{LocalAddr: &net.TCPAddr{Port: port}, Timeout: labtest.Patience}
	dialer.ControlContext = func(_ context.Context, _, _ string, raw syscall.RawConn) (err error) {
		labtest.Must(t, raw.Control(func(fd uintptr) { err = unix.SetsockoptInt(int(fd), unix.SOL_SOCKET, unix.SO_REUSEADDR, 1) }))
		return err
	}
	c, err := s.edge.DialWith(t.Context(), dialer, "tcp", netip.AddrPortFrom(hopVIP.in(v6), 80).String())
	labtest.Must(t, err)
	t.Cleanup(func() { _ = c.Close() })
	labtest.Must(t, c.SetDeadline(patienceEnds()))
	return c.(*net.TCPConn)
}

// leaveSocket opens a connection to the listener on a, ends the client's side, and returns the client's port. Only for
// TIME_WAIT does a hear of that end.
func leaveSocket(t *testing.T, s *hopSite, kind tunnelKind, v6 bool, l net.Listener, state uint8) int {
	port := 4000 + int(lastFixedPort.Add(1))
	s.steer(t, kind, s.a)
	c := s.dialFrom(t, v6, port)
	server, err := l.Accept()
	labtest.Must(t, err)
	t.Cleanup(func() { _ = server.Close() })
	switch state {
	case netlink.TCP_TIME_WAIT, netlink.TCP_FIN_WAIT2:
		labtest.Must(t, server.Close())
		_, err = io.ReadAll(c)
	case netlink.TCP_CLOSE_WAIT:
		err = c.CloseWrite()
	}
	labtest.Must(t, err)
	if state != netlink.TCP_TIME_WAIT {
		labtest.Eventually(t, "the socket's state", func() bool { return s.a.hasSocket(t, state, port) })
		s.setBalancer(func([]byte) {})
		labtest.Must(t, c.SetLinger(0))
	}
	labtest.Must(t, c.Close())
	labtest.Eventually(t, "the client's port to be free", func() bool {
		client := &hopBackend{Namespace: s.edge}
		return s.a.hasSocket(t, state, port) && !client.hasSocket(t, netlink.TCP_LAST_ACK, 80)
	})
	return port
}

// oldSocketHidesNothing leaves a socket on a, connects from the same port to b, and then makes a the first hop again.
func oldSocketHidesNothing(t *testing.T, s *hopSite) {
	l, err := s.a.Listen("tcp", ":80")
	labtest.Must(t, err)
	defer l.Close()
	serveWeb(t, s.b)
	inEachTunnel(t, func(t *testing.T, kind tunnelKind, v6 bool) {
		for _, state := range []uint8{netlink.TCP_TIME_WAIT, netlink.TCP_FIN_WAIT2, netlink.TCP_ESTABLISHED, netlink.TCP_CLOSE_WAIT} {
			port := leaveSocket(t, s, kind, v6, l, state)
			s.steer(t, kind, s.b)
			c := s.dialFrom(t, v6, port)
			expectText(t, c, "b")
			if state == netlink.TCP_ESTABLISHED || state == netlink.TCP_CLOSE_WAIT {
				// Two hosts would start far apart, but these have one kernel's secret for their sequence numbers.
				expectUpload(t, c, modelSlack)
			}
			s.steer(t, kind, s.a, s.b)
			expectEcho(t, c)
			s.steerLists(t, kind, nil, bucket{s.a, s.c, s.b})
			expectEcho(t, c)
			s.steerLists(t, kind, nil, bucket{s.c, s.a, s.b})
			expectEcho(t, c)
			if !s.a.hasSocket(t, state, port) {
				t.Errorf("the socket in state %d did not last", state)
			}
			labtest.Must(t, c.SetLinger(0), c.Close())
		}
	})
}
