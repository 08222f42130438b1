// Package bfd runs Bidirectional Forwarding Detection (RFC 5880) over IPv4 and IPv6, for one hop (RFC 5881) or several
// (RFC 5883). It has asynchronous mode alone: no echo function, and no authentication.
package bfd

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"math/rand/v2"
	"net/netip"
	"slices"
	"sync"
	"time"
)

// The limits of Timers.Interval.
const (
	MinInterval = 10 * time.Millisecond
	MaxInterval = time.Minute
)

// ErrPortTaken continues a sentence that names a port.
var ErrPortTaken = errors.New("is taken by another BFD daemon on this host")

// Timers are what one end asks for. A session runs at the longer interval of the two ends.
type Timers struct {
	// Interval is the time between packets, in each direction.
	Interval time.Duration
	// Multiplier is how many of our packets the peer may miss.
	Multiplier uint8
}

// Check says why timers cannot be used.
func (t Timers) Check() error {
	if t.Interval < MinInterval || t.Interval > MaxInterval || t.Multiplier == 0 {
		return fmt.Errorf("BFD at %v × %d: use an interval from %v to %v, and a multiplier above 0", t.Interval, t.Multiplier, MinInterval, MaxInterval)
	}
	return nil
}

// Config describes a session.
type Config struct {
	// Peer has a zone if it is link-local.
	Peer netip.Addr
	// Source is the address to send from. Left out, the kernel picks one.
	Source   netip.Addr
	Multihop bool
	Timers   Timers
	// Quiet keeps the session from sending until it hears of one that an earlier process left up, which it then resumes;
	// until the peer speaks after Session.Answer; or for ten seconds. A first packet would end that earlier session.
	Quiet bool
	// Changed, if set, is sent to without blocking when the session's state changes.
	Changed chan<- struct{}
}

// Status is the state of a session.
type Status struct {
	State State
	// DetectionTime is how long the peer may be silent. It is 0 unless the session is up.
	DetectionTime time.Duration
	// Lost is when the peer's silence last took the session down from Up, or zero.
	Lost time.Time
	// Failures counts the times that the session has gone down without either end having turned it off.
	Failures uint64
	// Problem says why the session is not up.
	Problem error
}

// Endpoint runs a host's sessions. Its zero value is ready for use, and it holds nothing while it has no session.
//
// A late packet costs a host its routes, so the sessions share one thread, which does nothing else, never waits for
// another part of the process, and has the highest ordinary priority that the process is allowed.
type Endpoint struct {
	mu        sync.Mutex
	sessions  []*Session
	listeners map[listener]int
	// bell is an eventfd that wakes the thread. It is open while there are sessions.
	bell int
}

// Session is a session with one peer.
type Session struct {
	endpoint *Endpoint
	listener listener
	peer     place
	sender   int
	changed  chan<- struct{}
	closed   chan struct{}

	// These are guarded by the endpoint's lock.
	machine  *machine
	failures uint64
	// refused says why the peer's last packet was dropped, and unsent why our last one did not leave.
	refused, unsent error
}

// Open starts a session. Its sockets belong to the network namespace of the calling thread.
func (e *Endpoint) Open(config Config) (*Session, error) {
	kind := listener{ipv6: config.Peer.Is6(), multihop: config.Multihop}
	peer, peerErr := placeOf(config.Peer)
	source, sourceErr := placeOf(cmp.Or(config.Source, kind.wildcard()))
	if err := cmp.Or(config.Timers.Check(), peerErr, sourceErr); err != nil {
		return nil, err
	}
	sender, err := kind.openSender(source, peer)
	if err != nil {
		return nil, err
	}
	s := &Session{
		endpoint: e, listener: kind, peer: peer, sender: sender, changed: config.Changed, closed: make(chan struct{}),
		machine: newMachine(config.Timers, 1+rand.Uint32N(math.MaxUint32), config.Quiet, time.Now()),
	}
	if err := e.add(s); err != nil {
		s.release()
		return nil, err
	}
	return s, nil
}

// find returns the session that a packet is for, or nil. Yours may be 0.
func (e *Endpoint) find(kind listener, from place, yours uint32) *Session {
	i := slices.IndexFunc(e.sessions, func(s *Session) bool { return s.listener == kind && s.machine.discriminator == yours })
	if i < 0 {
		i = slices.IndexFunc(e.sessions, func(s *Session) bool { return s.listener == kind && s.peer == from })
	}
	if i < 0 {
		return nil
	}
	return e.sessions[i]
}

// change alters a session that is still running, and has the thread act on that.
func (s *Session) change(f func(*machine)) {
	e := s.endpoint
	e.mu.Lock()
	defer e.mu.Unlock()
	if s.machine.leaveBy.IsZero() {
		f(s.machine)
		e.ring()
	}
}

// Answer lets a quiet session answer the peer's next packet, whatever that says.
func (s *Session) Answer() { s.change(func(m *machine) { m.willing = true }) }

// Retime changes the timers, which must pass their Check, without disturbing the session.
func (s *Session) Retime(timers Timers) { s.change(func(m *machine) { m.retime(timers) }) }

// Close ends the session, tells the peer that this is no failure, and waits a second at most for its answer. If another
// process is to take over, restart is how long that may take, and that process should set Config.Quiet.
func (s *Session) Close(restart time.Duration) {
	s.change(func(m *machine) { m.leave(restart, time.Now()) })
	<-s.closed
}

// Status returns the session's state.
func (s *Session) Status() Status {
	s.endpoint.mu.Lock()
	defer s.endpoint.mu.Unlock()
	m := s.machine
	status := Status{State: m.state, Lost: m.lost, Failures: s.failures}
	switch {
	case m.state == Up:
		status.DetectionTime = m.detectionTime()
	case s.unsent != nil:
		status.Problem = fmt.Errorf("cannot send: %w", s.unsent)
	case s.refused != nil:
		status.Problem = s.refused
	case m.remote.state == AdminDown:
		status.Problem = errors.New("the peer has turned it off")
	case m.remote.mine != 0:
		status.Problem = fmt.Errorf("the peer does not hear this host; check that nothing drops packets to its UDP port %d", s.listener.port())
	default:
		status.Problem = fmt.Errorf("the peer is silent; check that it has BFD on for this host, and that nothing drops packets to UDP port %d", s.listener.port())
	}
	return status
}
