package bfd

import (
	"math/rand/v2"
	"testing"
	"time"
)

var (
	quick = Timers{Interval: 100 * time.Millisecond, Multiplier: 3}
	epoch = time.Unix(1e9, 0)
)

// link joins two machines in simulated time. Either may be nil while its process is gone.
type link struct {
	t           *testing.T
	now         time.Time
	host, other *machine
	// lose, if set, says whether a packet is lost.
	lose func(from *machine, p packet) bool
	// echoRx is what the other end offers of the echo function.
	echoRx time.Duration
	sent   []time.Time // by the host
}

func newLink(t *testing.T, host, other Timers) *link {
	l := &link{t: t, now: epoch, host: newMachine(host, 1, false, epoch), other: newMachine(other, 2, false, epoch)}
	l.run(2 * time.Second)
	l.want(Up, Up)
	return l
}

// run steps each machine only when it asks to be woken or gets a packet, as the thread does.
func (l *link) run(d time.Duration) {
	for end := l.now.Add(d); ; {
		if l.flush(l.host, l.other) || l.flush(l.other, l.host) {
			continue
		}
		if l.host != nil && l.host.left(l.now) {
			l.host = nil
		}
		if !l.now.Before(end) {
			return
		}
		next := earliest(end, l.other.wake())
		if l.host != nil {
			next = earliest(next, l.host.wake())
		}
		l.now = next
	}
}

func (l *link) flush(from, to *machine) bool {
	if from == nil {
		return false
	}
	p, due := from.step(l.now, rand.Float64())
	if from == l.other {
		p.echoRx = l.echoRx
	} else if due {
		l.sent = append(l.sent, l.now)
	}
	if due && to != nil && (l.lose == nil || !l.lose(from, p)) {
		to.receive(p, l.now)
	}
	return due
}

func (l *link) want(host, other State) {
	l.t.Helper()
	if l.host.state != host || l.other.state != other {
		l.t.Fatalf("the ends are %v and %v, want %v and %v", l.host.state, l.other.state, host, other)
	}
}

func (l *link) wantNoLoss() {
	l.t.Helper()
	if !l.other.lost.IsZero() || l.host != nil && !l.host.lost.IsZero() {
		l.t.Fatal("an end has found the other silent")
	}
}

func TestSilenceIsNoticedAfterTheDetectionTimeAndNoSooner(t *testing.T) {
	l := newLink(t, quick, Timers{Interval: 200 * time.Millisecond, Multiplier: 5})
	l.sent = nil
	l.run(time.Minute)
	l.wantNoLoss()
	for i := 1; i < len(l.sent); i++ {
		if gap := l.sent[i].Sub(l.sent[i-1]); gap < 150*time.Millisecond || gap > 200*time.Millisecond {
			t.Fatalf("packets are %v apart, though the peer asks for 200 ms", gap)
		}
	}

	l.lose = func(from *machine, _ packet) bool { return from == l.host }
	heard := l.other.heard
	l.run(3 * time.Second)
	if took := l.other.lost.Sub(heard); took != 3*200*time.Millisecond {
		t.Errorf("the silence was noticed after %v", took)
	}
	l.want(Init, Down)
	l.lose = nil
	l.run(2 * time.Second)
	l.want(Up, Up)
}

func TestTimersChangeWithoutALossThoughPollsGoUnanswered(t *testing.T) {
	l := newLink(t, quick, quick)
	for _, timers := range []Timers{{5 * time.Second, 3}, {10 * time.Millisecond, 2}, quick} {
		// With its polls lost, the peer goes on by the old timers, and so must the host.
		l.host.retime(timers)
		polls := 0
		l.lose = func(_ *machine, p packet) bool {
			if p.poll {
				polls++
			}
			return p.poll && polls == 1 || p.final && polls < 4
		}
		l.run(time.Minute)
		l.wantNoLoss()
		if got, want := l.other.detectionTime(), time.Duration(timers.Multiplier)*max(timers.Interval, quick.Interval); got != want || l.host.polling {
			t.Errorf("with %+v the peer waits for %v, want %v", timers, got, want)
		}
	}
}

func TestAdminDownArrivesInTimeThoughItsFirstPacketIsLost(t *testing.T) {
	for name, c := range map[string]struct{ restart, echoRx time.Duration }{"a stop": {}, "a restart": {time.Minute, time.Second}} {
		l := newLink(t, quick, quick)
		l.echoRx = c.echoRx
		l.run(time.Second)
		l.host.leave(c.restart, l.now)
		left := l.now
		l.lose = func(*machine, packet) bool { return l.now.Equal(left) }
		l.run(quick.Interval)
		if l.wantNoLoss(); l.host != nil || l.other.state != Down || l.other.remote.state != AdminDown {
			t.Errorf("%s: the host is %+v, and the peer %+v", name, l.host, l.other)
		}
	}
}

func TestSessionOutlastsARestartAndNoMore(t *testing.T) {
	const restart = 30 * time.Second
	l := newLink(t, quick, quick)
	l.host.leave(restart, l.now)
	l.run(restart - time.Second)
	// This process ends before it has heard anything.
	l.host = newMachine(quick, 3, true, l.now)
	l.host.leave(restart, l.now)
	l.run(0)
	l.host = newMachine(quick, 4, true, l.now)
	l.run(time.Minute)
	l.want(Up, Up)
	l.wantNoLoss()
	if l.other.diagnostic != noDiagnostic || l.host.discriminator != 1 || l.other.detectionTime() != 3*quick.Interval {
		t.Fatalf("the session was not resumed: the host is %+v, and the peer %+v", l.host, l.other)
	}

	l.host.leave(restart, l.now)
	left := l.now
	l.run(2 * restart)
	if took := l.other.lost.Sub(left); took != restart {
		t.Errorf("a host that never came back was dropped after %v", took)
	}
	l.host = newMachine(quick, 5, true, l.now)
	l.run(2 * time.Second)
	l.want(Down, Down)
	l.host.willing = true
	l.run(2 * time.Second)
	l.want(Up, Up)
}

func TestSessionWithNothingToResumeSpeaksFirstInTheEnd(t *testing.T) {
	m := newMachine(quick, 1, true, epoch)
	if _, due := m.step(epoch, 0); due {
		t.Error("it spoke at once")
	}
	if p, due := m.step(m.wake(), 0); !due || p.state != Down || p.tx < time.Second {
		t.Errorf("got %+v, %v", p, due)
	}
}
