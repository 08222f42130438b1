package ebpf

import (
	"errors"
	"net"
	"net/netip"
	"testing"
	"time"

	"fairlead/internal/lab/labtest"
	"fairlead/internal/site"
	"fairlead/internal/tunnelprobe"
)

func TestRedirectorsTrustRunsOutByItself(t *testing.T) {
	t.Parallel()
	s := newHopSite(t)
	serveWeb(t, s.a)
	r, kind := s.a.redirector, tunnelKind{}
	keeps := func() bool {
		action, _ := s.a.runOn(t, strayFrame(kind, false, s.a))
		return action == tcContinue
	}
	labtest.Must(t, r.Apply(t.Context(), listState(kind, s.a, bucket{s.a})))
	if keeps() {
		t.Error("a new driver starts with trust")
	}

	// An Apply holds this lock.
	r.mu.Lock()
	err := r.Trust(time.Hour)
	r.mu.Unlock()
	labtest.Must(t, err)
	large, program := listState(kind, s.a, bucket{s.a}), r.running.id
	large.Services[1].Backends = rigBackends(100)
	large.Services[1].Holders.Tables = []HolderTable{{Table: Adaptive, Columns: [][]uint16{randomColumn(1, 1<<20, 100), randomColumn(2, 1<<20, 100)}}}
	labtest.Must(t, r.Apply(t.Context(), large))
	if !keeps() || r.running.id == program {
		t.Error("trust did not carry over to a new program")
	}

	labtest.Must(t, r.Trust(50*time.Millisecond))
	labtest.Eventually(t, "trust to run out", func() bool { return !keeps() })
	labtest.Must(t, r.Close())
	if err := r.Trust(time.Hour); !errors.Is(err, net.ErrClosed) {
		t.Errorf("got %v from a closed driver", err)
	}
}

func TestRedirectorAnswersProbesAndTrustsNoLongerThanTheyPromise(t *testing.T) {
	t.Parallel()
	s := newHopSite(t)
	serveWeb(t, s.a)
	for name, kind := range tunnelKinds {
		s.a.restart(t)
		r, self, balancer := s.a.redirector, s.a.address.in(kind.outer6), hopNear.in(kind.outer6)
		encap, port := site.FOU, map[bool]uint16{false: rigPorts.FOU4, true: rigPorts.FOU6}[kind.outer6]
		if kind.encap == GUE {
			encap, port = site.GUE, rigPorts.GUE
		}
		probe := func(promise time.Duration, want [128]byte) {
			t.Helper()
			echo, err := tunnelprobe.Echo(balancer, self, encap, tunnelprobe.Nonce{1}, promise)
			labtest.Must(t, err)
			frame, err := tunnelprobe.Frame([6]byte{2, 1}, [6]byte{2, 2}, 0, netip.AddrPortFrom(balancer, 50000), netip.AddrPortFrom(self, port), echo)
			labtest.Must(t, err)
			action, reply := s.a.runOn(t, frame)
			if answer, _ := tunnelprobe.ReadEcho(reply, tunnelprobe.Nonce{1}); action != tcRedirect || answer == nil || *answer != want || reply[1] != 1 {
				t.Fatalf("%s: got action %d and the frame %x", name, action, reply)
			}
		}
		resets := func() bool {
			labtest.Must(t, r.Trust(time.Hour))
			action, _ := s.a.runOn(t, strayFrame(kind, false, s.a))
			return action == tcContinue
		}
		labtest.Must(t, r.Apply(t.Context(), listState(kind, s.a, bucket{s.a})))
		probe(time.Millisecond, [128]byte{})
		labtest.Eventually(t, "the promise to run out", func() bool { return !resets() })
		labtest.Must(t, r.Answer(time.Hour, [128]byte{7, 127: 9}))
		probe(time.Minute, [128]byte{7, 127: 9})
		if !resets() {
			t.Errorf("%s: a new promise has brought no trust", name)
		}
		labtest.Must(t, r.Answer(0, [128]byte{7}))
		probe(0, [128]byte{})
		probe(time.Minute, [128]byte{})
		if resets() {
			t.Errorf("%s: a balancer's warning has not ended the trust", name)
		}
	}
}
