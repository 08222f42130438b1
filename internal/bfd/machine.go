package bfd

import "time"

const (
	// slowInterval is the least time between the packets of a session that is not up.
	slowInterval = time.Second
	// quietTime is the least time that a quiet session waits before it speaks for itself.
	quietTime = 10 * time.Second
	// goodbyeTime is how long a session that ends waits for the peer to acknowledge that.
	goodbyeTime = time.Second
)

// machine is one end of a session in asynchronous mode (RFC 5880, section 6.8). It does no I/O and reads no clock.
type machine struct {
	timers        Timers
	discriminator uint32
	state         State
	diagnostic    diagnostic

	// tx and rx are the intervals that we advertise. While polling, the peer has acknowledged only agreedTx and agreedRx.
	tx, rx, agreedTx, agreedRx time.Duration
	polling                    bool

	// remote is the peer's last packet, which came at heard. Its discriminator is 0 once it has fallen silent.
	remote packet
	heard  time.Time
	// lost is when the peer's silence last took the session down from Up.
	lost time.Time

	// sent is when the last periodic packet left, and jitter the part of an interval after which the next one does.
	sent   time.Time
	jitter float64
	// urgent asks for a packet at once, and owesFinal for the answer to a poll.
	urgent, owesFinal bool

	// quietUntil is set while nothing is sent; see Config.Quiet. If willing, any packet of the peer's ends that.
	quietUntil time.Time
	willing    bool
	// leaveBy is set once the session is ending.
	leaveBy time.Time
}

func newMachine(timers Timers, discriminator uint32, quiet bool, now time.Time) *machine {
	m := &machine{timers: timers, discriminator: discriminator, remote: packet{state: Down, rx: time.Microsecond}}
	m.enter(Down, noDiagnostic)
	if quiet {
		m.quietUntil = now.Add(max(quietTime, 2*timers.Interval))
	}
	return m
}

func (m *machine) enter(state State, why diagnostic) {
	m.state, m.diagnostic, m.urgent = state, why, true
	m.retime(m.timers)
}

// retime advertises the intervals that the timers and the state call for.
func (m *machine) retime(timers Timers) {
	m.timers = timers
	if m.state == Up {
		m.propose(timers.Interval, timers.Interval)
		return
	}
	m.tx, m.rx, m.polling = max(timers.Interval, slowInterval), timers.Interval, false
	if m.state != AdminDown { // that is repeated at the old pace, or one lost packet would make it a failure
		m.agreedTx, m.agreedRx = m.tx, m.rx
	}
}

func (m *machine) propose(tx, rx time.Duration) {
	if tx != m.tx || rx != m.rx {
		m.tx, m.rx, m.polling, m.urgent = tx, rx, true, true
	}
}

// receive takes a packet that came from the peer's address, or that has our discriminator.
func (m *machine) receive(p packet, now time.Time) {
	if !m.quietUntil.IsZero() {
		if p.state == Up {
			m.discriminator = p.yours
			m.enter(Up, noDiagnostic)
		} else if !m.willing {
			return
		}
		m.quietUntil = time.Time{}
	}
	if p.yours != 0 && p.yours != m.discriminator {
		return
	}
	m.remote, m.heard = p, now
	if p.final && m.polling {
		m.agreedTx, m.agreedRx, m.polling = m.tx, m.rx, false
	}
	if m.state == AdminDown {
		return
	}
	m.owesFinal = m.owesFinal || p.poll
	switch {
	case p.state == AdminDown && m.state != Down, p.state == Down && m.state == Up:
		m.enter(Down, neighbourIsDown)
	case p.state == Down && m.state == Down:
		m.enter(Init, m.diagnostic)
	case p.state == Init && m.state != Up, p.state == Up && m.state == Init:
		m.enter(Up, noDiagnostic)
	}
}

// detectionTime is how long the peer may be silent.
func (m *machine) detectionTime() time.Duration {
	return time.Duration(m.remote.multiplier) * max(m.rx, m.agreedRx, m.remote.tx)
}

// expiry is when the peer will have been silent for too long, or zero if it has been already.
func (m *machine) expiry() time.Time {
	if m.remote.mine == 0 {
		return time.Time{}
	}
	return m.heard.Add(m.detectionTime())
}

// nextPeriodic is when a packet is due though nothing has changed, or zero if the peer wants none.
func (m *machine) nextPeriodic() time.Time {
	if m.remote.rx == 0 || m.remote.demand && m.state == Up && m.remote.state == Up && !m.polling {
		return time.Time{}
	}
	interval := max(min(m.tx, m.agreedTx), m.remote.rx)
	return m.sent.Add(time.Duration(float64(interval) * m.jitter))
}

func reached(deadline, now time.Time) bool { return !deadline.IsZero() && !now.Before(deadline) }

// step acts on the time, and returns a packet if one is due. Call it until none is. Chance is from 0 to 1.
func (m *machine) step(now time.Time, chance float64) (packet, bool) {
	if !m.quietUntil.IsZero() && now.Before(m.quietUntil) {
		return packet{}, false
	}
	m.quietUntil = time.Time{}
	if reached(m.expiry(), now) {
		m.expire(now)
	}
	p := packet{
		diagnostic: m.diagnostic, state: m.state, multiplier: m.timers.Multiplier,
		mine: m.discriminator, yours: m.remote.mine, tx: m.tx, rx: m.rx,
	}
	switch {
	case m.urgent || reached(m.nextPeriodic(), now):
		// RFC 5880 asks for 75% to 100% of the interval, and for at most 90% with a multiplier of 1. This suits both.
		m.sent, m.jitter, m.urgent = now, 0.75+0.15*chance, false
		p.poll = m.polling
	case m.owesFinal:
		m.owesFinal, p.final = false, true
	default:
		return packet{}, false
	}
	return p, true
}

func (m *machine) expire(now time.Time) {
	m.remote = packet{state: Down, rx: time.Microsecond}
	if m.state == Up {
		m.lost = now
	}
	if m.state == Up || m.state == Init {
		m.enter(Down, detectionExpired)
	}
}

// wake is when step next has work, or zero if only a packet can give it some.
func (m *machine) wake() time.Time {
	if !m.quietUntil.IsZero() {
		return m.quietUntil
	}
	return earliest(m.expiry(), m.nextPeriodic(), m.leaveBy)
}

// earliest ignores times that are zero.
func earliest(times ...time.Time) (first time.Time) {
	for _, t := range times {
		if !t.IsZero() && (first.IsZero() || t.Before(first)) {
			first = t
		}
	}
	return first
}

// leave begins to end the session in a way that the peer should not take for a failure. A restart time above 0 says that
// another process is expected to take over within it.
//
// The standard way is AdminDown (RFC 5882, section 3.2). BIRD 2.0 takes that for a failure and drops every route, so a
// peer that may be BIRD is instead asked for a detection time that covers the restart (section 4.3.2.2), and the next
// process resumes the session. BIRD has no echo function, so a peer that offers one is something else.
func (m *machine) leave(restart time.Duration, now time.Time) {
	m.leaveBy = now.Add(goodbyeTime)
	switch {
	case restart > 0 && !m.quietUntil.IsZero():
		m.leaveBy = now // an earlier process's session may still be up, and is left as it is
	case restart > 0 && m.state == Up && m.remote.echoRx == 0:
		m.propose(max(m.tx, restart/time.Duration(m.timers.Multiplier)), m.rx)
	default:
		m.quietUntil = time.Time{}
		m.enter(AdminDown, turnedOff)
	}
}

// left reports whether a session that is ending has nothing more to say.
func (m *machine) left(now time.Time) bool {
	if m.leaveBy.IsZero() {
		return false
	}
	acknowledged := !m.polling
	if m.state == AdminDown {
		acknowledged = m.remote.state == Down || m.remote.state == AdminDown
	}
	return acknowledged || reached(m.leaveBy, now)
}
