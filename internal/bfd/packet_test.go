package bfd

import (
	"bytes"
	"errors"
	"slices"
	"testing"
	"time"
)

// upWithPoll is laid out by hand from the RFC's figure.
var upWithPoll = []byte{
	0x21, 0xe0, 3, 24,
	0, 0, 0, 7,
	0xff, 0, 0, 9,
	0, 0x01, 0x86, 0xa0,
	0, 0x04, 0x93, 0xe0,
	0, 0, 0xc3, 0x50,
}

func TestFieldsAreWhereTheRFCPutsThem(t *testing.T) {
	want := packet{
		diagnostic: detectionExpired, state: Up, poll: true, multiplier: 3, mine: 7, yours: 0xff000009,
		tx: 100 * time.Millisecond, rx: 300 * time.Millisecond, echoRx: 50 * time.Millisecond,
	}
	if got, err := parse(upWithPoll); got != want || err != nil {
		t.Errorf("got %+v, %v", got, err)
	}
	if got := want.appendTo(nil); !bytes.Equal(got, upWithPoll) {
		t.Errorf("got % x", got)
	}
}

func TestPacketsThatMustBeDiscardedAre(t *testing.T) {
	with := func(at int, values ...byte) []byte {
		data := slices.Clone(upWithPoll)
		copy(data[at:], values)
		return data
	}
	for name, c := range map[string]struct {
		data []byte
		want error
	}{
		"cut short":              {upWithPoll[:23], errMalformed},
		"version 0":              {with(0, 0x01), errVersion},
		"multipoint":             {with(1, 0xc1), errMalformed},
		"multiplier 0":           {with(2, 0), errMalformed},
		"length too small":       {with(3, 23), errMalformed},
		"length beyond the data": {with(3, 25), errMalformed},
		"no discriminator":       {with(4, 0, 0, 0, 0), errMalformed},
		"up with nobody":         {with(8, 0, 0, 0, 0), errMalformed},
		"a password":             {append(with(1, 0xc4, 3, 28), 1, 4, 1, 'x'), errAuthenticated},
	} {
		if _, err := parse(c.data); !errors.Is(err, c.want) {
			t.Errorf("%s: got %v, want %v", name, err, c.want)
		}
	}
}

// FuzzParse also gives what it reads to a session in each state, which must go on sending sound packets at a sane pace.
func FuzzParse(f *testing.F) {
	f.Add(upWithPoll)
	f.Add(packet{state: Down, multiplier: 255, mine: 1}.appendTo(nil))
	f.Add(packet{state: Init, demand: true, final: true, multiplier: 1, mine: 1, yours: 1, tx: time.Hour, rx: time.Hour}.appendTo(nil))
	f.Fuzz(func(t *testing.T, data []byte) {
		p, err := parse(data)
		if err != nil {
			return
		}
		if again, err := parse(p.appendTo(nil)); again != p || err != nil {
			t.Fatalf("%+v comes back as %+v, %v", p, again, err)
		}
		for _, state := range []State{AdminDown, Down, Init, Up} {
			m := newMachine(quick, max(p.yours, 1), false, epoch)
			m.enter(state, noDiagnostic)
			m.receive(p, epoch)
			for sent := 0; ; sent++ {
				answer, due := m.step(epoch, 0)
				if !due {
					break
				}
				if _, err := parse(answer.appendTo(nil)); err != nil || sent > 1 || answer.poll && answer.final {
					t.Fatalf("in state %v, answer %d to %+v is %+v: %v", state, sent, p, answer, err)
				}
			}
			if pause := m.wake().Sub(epoch); pause < quick.Interval/2 {
				t.Fatalf("in state %v, %+v leaves a pause of %v", state, p, pause)
			}
		}
	})
}
