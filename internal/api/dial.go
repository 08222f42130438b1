package api

import (
	"context"
	"errors"
	"net"
	"sync"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

const (
	dialTime = 3 * time.Second
	// attemptTime is how long an attempt to connect may go unanswered before another starts beside it.
	attemptTime = 300 * time.Millisecond
	// lookupTime is how long DNS may take for a name that has been resolved before.
	lookupTime = 500 * time.Millisecond
	// silenceTime ends a connection whose other end acknowledges nothing. Its kernel answers, so a busy server is safe.
	silenceTime = 5 * time.Second
)

// dialer makes TCP connections that the loss of another host holds up for seconds at most. In a cluster, that host may
// have had the DNS server, the conductor at the other end, or one of the endpoints behind the address.
type dialer struct {
	mu sync.Mutex
	// resolved has the last addresses of each name.
	resolved map[string][]string
}

func (d *dialer) dial(ctx context.Context, network, address string) (net.Conn, error) {
	ctx, cancel := context.WithTimeout(ctx, dialTime)
	defer cancel()
	host, port, err := net.SplitHostPort(address)
	if err != nil {
		return nil, err
	}
	addresses, err := d.resolve(ctx, host)
	if err != nil {
		return nil, &net.OpError{Op: "dial", Net: network, Err: err}
	}
	return race(ctx, network, addresses, port)
}

// resolve falls back on a name's last addresses while DNS is slow or out of reach.
func (d *dialer) resolve(ctx context.Context, host string) ([]string, error) {
	d.mu.Lock()
	last := d.resolved[host]
	d.mu.Unlock()
	if last == nil {
		return d.lookUp(ctx, host)
	}
	var addresses []string
	done := make(chan error, 1)
	go func() {
		// A late answer still serves the next connection.
		ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), dialTime)
		defer cancel()
		var err error
		addresses, err = d.lookUp(ctx, host)
		done <- err
	}()
	select {
	case err := <-done:
		if failure, failed := errors.AsType[*net.DNSError](err); !failed || failure.IsNotFound {
			return addresses, err
		}
	case <-time.After(lookupTime):
	}
	return last, nil
}

func (d *dialer) lookUp(ctx context.Context, host string) ([]string, error) {
	addresses, err := net.DefaultResolver.LookupHost(ctx, host)
	if err == nil {
		d.mu.Lock()
		d.resolved[host] = addresses
		d.mu.Unlock()
	}
	return addresses, err
}

// race tries the addresses in turn, round and round, and returns the first connection. TCP's own retries would keep the
// source port, and with it the dead endpoint that a proxy has chosen. It gives up once each address has failed.
func race(ctx context.Context, network string, addresses []string, port string) (net.Conn, error) {
	type result struct {
		conn net.Conn
		err  error
	}
	results, over := make(chan result), make(chan struct{})
	defer close(over)
	for started, failed := 0, 0; ; started++ {
		address := net.JoinHostPort(addresses[started%len(addresses)], port)
		go func() {
			conn, err := watchful.DialContext(ctx, network, address)
			select {
			case results <- result{conn, err}:
			case <-over:
				if err == nil {
					_ = conn.Close() // nothing was written
				}
			}
		}()
		select {
		case r := <-results:
			failed++
			if r.err == nil || ctx.Err() != nil || failed >= len(addresses) {
				return r.conn, r.err
			}
		case <-time.After(attemptTime):
		}
	}
}

// watchful makes connections that end after silenceTime, whether they wait for an answer or for an acknowledgement.
var watchful = net.Dialer{
	// The first probe comes later than an idle backend's next report, so that its stream needs none.
	KeepAliveConfig: net.KeepAliveConfig{Enable: true, Idle: 3 * time.Second, Interval: time.Second},
	Control: func(_, _ string, raw syscall.RawConn) (err error) {
		controlErr := raw.Control(func(fd uintptr) {
			err = unix.SetsockoptInt(int(fd), unix.IPPROTO_TCP, unix.TCP_USER_TIMEOUT, int(silenceTime.Milliseconds()))
		})
		return errors.Join(controlErr, err)
	},
}
