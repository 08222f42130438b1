package bfd

import (
	"encoding/binary"
	"errors"
	"fmt"
	"math/rand/v2"
	"runtime"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"fairlead/internal/wait"
)

// batch is the most packets that are read from a socket in one round, so that a flood cannot keep ours from leaving.
const batch = 512

var errFarAway = errors.New("the peer's packets have passed a router, or were not sent with a TTL of 255; use multihop at both ends or at neither")

// add opens what the session needs of the endpoint, and starts the thread for the first one.
func (e *Endpoint) add(s *Session) (err error) {
	e.mu.Lock()
	defer e.mu.Unlock()
	if e.find(s.listener, s.peer, 0) != nil {
		return fmt.Errorf("there is a session with %v already", s.peer.address)
	}
	fd, listening := e.listeners[s.listener]
	if !listening {
		if fd, err = s.listener.open(); err != nil {
			return err
		}
	}
	if len(e.sessions) == 0 {
		if e.bell, err = unix.Eventfd(0, unix.EFD_NONBLOCK|unix.EFD_CLOEXEC); err != nil {
			return errors.Join(fmt.Errorf("open an eventfd: %w", err), unix.Close(fd))
		}
		e.listeners = map[listener]int{}
		go e.run()
	}
	e.listeners[s.listener] = fd
	e.sessions = append(e.sessions, s)
	e.ring()
	return nil
}

func (e *Endpoint) ring() {
	_, _ = unix.Write(e.bell, binary.NativeEndian.AppendUint64(nil, 1)) // it fails only if it is ringing already
}

// run serves the sessions until there is none.
func (e *Endpoint) run() {
	// The thread stays locked, so that it ends with this goroutine and nothing else gets its priority.
	runtime.LockOSThread()
	const highest = -20
	_ = unix.Setpriority(unix.PRIO_PROCESS, unix.Gettid(), highest) // without the right to, BFD runs as the rest does
	var in inbox
	for {
		watched, wake := e.round(&in)
		if watched == nil {
			return
		}
		var timeout *unix.Timespec
		if !wake.IsZero() {
			timeout = new(unix.NsecToTimespec(max(0, time.Until(wake).Nanoseconds())))
		}
		_, _ = unix.Ppoll(watched, timeout, nil) // however it ends, the next round looks at everything
	}
}

// round does all that is due, and returns what to wait for.
func (e *Endpoint) round(in *inbox) (watched []unix.PollFd, wake time.Time) {
	e.mu.Lock()
	defer e.mu.Unlock()
	_, _ = unix.Read(e.bell, in.data[:8]) // it fails if nobody has rung
	// Packets are read after the time is, so that a stall of this host is not taken for the peer's silence.
	now := time.Now()
	for kind, fd := range e.listeners {
		for range batch {
			d, ok := in.read(fd)
			if !ok {
				break
			}
			e.deliver(kind, d)
		}
	}
	for _, s := range e.sessions {
		s.observe(func() { s.send(now) })
	}
	e.reap(now)
	if len(e.sessions) == 0 {
		_ = unix.Close(e.bell) // nothing is lost with it
		return nil, wake
	}
	watched = append(watched, unix.PollFd{Fd: int32(e.bell), Events: unix.POLLIN})
	for _, fd := range e.listeners {
		watched = append(watched, unix.PollFd{Fd: int32(fd), Events: unix.POLLIN})
	}
	for _, s := range e.sessions {
		wake = earliest(wake, s.machine.wake())
	}
	return watched, wake
}

func (e *Endpoint) deliver(kind listener, d datagram) {
	p, err := parse(d.data)
	if err == nil && !kind.multihop && d.ttl != fullTTL {
		err = errFarAway
	}
	s := e.find(kind, d.from, p.yours)
	if s == nil {
		return
	}
	s.refused = err
	if err == nil {
		s.observe(func() { s.machine.receive(p, time.Now()) })
	}
}

// observe calls f, and takes note of a change of state that it makes.
func (s *Session) observe(f func()) {
	m := s.machine
	before := m.state
	f()
	if m.state == before {
		return
	}
	if before == Up && m.state == Down && m.remote.state != AdminDown {
		s.failures++
	}
	wait.Wake(s.changed)
}

func (s *Session) send(now time.Time) {
	for {
		p, due := s.machine.step(now, rand.Float64())
		if !due {
			return
		}
		s.unsent = unix.Sendto(s.sender, p.appendTo(make([]byte, 0, packetSize)), 0, s.peer.at(s.listener.port()))
	}
}

// reap removes the sessions that have ended. Their ports are free by the time that Close returns.
func (e *Endpoint) reap(now time.Time) {
	var ended []*Session
	e.sessions = slices.DeleteFunc(e.sessions, func(s *Session) bool {
		left := s.machine.left(now)
		if left {
			ended = append(ended, s)
		}
		return left
	})
	for kind, fd := range e.listeners {
		if !slices.ContainsFunc(e.sessions, func(s *Session) bool { return s.listener == kind }) {
			_ = unix.Close(fd) // nothing was written
			delete(e.listeners, kind)
		}
	}
	for _, s := range ended {
		s.release()
	}
}

func (s *Session) release() {
	_ = unix.Close(s.sender) // datagrams leave when they are sent
	close(s.closed)
}
