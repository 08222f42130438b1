package health

import (
	"crypto/tls"
	"io"
	"net"
	"syscall"
)

// maxUnread is how much of an answer an orderly close reads and discards before it gives up.
const maxUnread = 1 << 20

// resetOnClose leaves no TIME_WAIT socket or conntrack entry behind. A large site would keep 300,000 of them.
func resetOnClose(_, _ string, raw syscall.RawConn) error {
	return raw.Control(func(fd uintptr) {
		_ = syscall.SetsockoptLinger(int(fd), syscall.SOL_SOCKET, syscall.SO_LINGER, &syscall.Linger{Onoff: 1}) // The probe works without.
	})
}

// awaitClose ends our half of a connection, and reads until the server has ended its own. Closing a socket any earlier
// would answer a banner, or the rest of a body, with a reset. Errors here say nothing about the server's health.
func awaitClose(conn net.Conn) {
	if secure, ok := conn.(*tls.Conn); ok {
		_ = secure.CloseWrite()
		conn = secure.NetConn()
	}
	if tcp, ok := conn.(*net.TCPConn); ok && tcp.CloseWrite() == nil {
		_, _ = io.CopyN(io.Discard, tcp, maxUnread)
	}
}
