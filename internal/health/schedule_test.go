package health

import (
	"context"
	"net/netip"
	"slices"
	"sync"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"fairlead/internal/site"
)

// These tests run on a simulated clock, where times are exact, so a function stands in for the network.

var defaults = site.HealthCheck{Probe: site.ProbeTCP, Port: 80, Interval: 2 * time.Second, Timeout: time.Second, Rise: 2, Fall: 3}

func simulate(t *testing.T, answer func(*target) (result, error)) *Monitor {
	m := newMonitor(t)
	m.probe = func(t *target, _ context.Context, _ *tunnel) (result, error) { return answer(t) }
	return m
}

func manyBackends(n int) []netip.Addr {
	addresses := make([]netip.Addr, n)
	for i := range addresses {
		addresses[i] = netip.AddrFrom4([4]byte{127, 1, byte(i >> 8), byte(i)})
	}
	return addresses
}

func TestKilledBackendIsJudgedWithinFallIntervals(t *testing.T) {
	for _, silent := range []bool{false, true} {
		for lived := 10 * time.Second; lived < 12*time.Second; lived += 333 * time.Millisecond {
			synctest.Test(t, func(t *testing.T) {
				killed, failures := time.Now().Add(lived), 0
				m := simulate(t, func(t *target) (result, error) {
					if !time.Now().After(killed) {
						return result{state: site.Up}, nil
					}
					failures++
					if !silent {
						return judge("", syscall.ECONNREFUSED, t.Timeout)
					}
					time.Sleep(t.Timeout)
					return judge("", context.DeadlineExceeded, t.Timeout)
				})
				m.Set(services(service("web", defaults, loopback)))
				<-m.Changed()
				<-m.Changed()
				if verdict := m.Verdicts()[site.Membership{Service: "web", Backend: loopback}]; !verdict.Suspect || verdict.State != site.Up {
					t.Errorf("after one failure the verdict is %+v", verdict)
				}
				<-m.Changed()
				if took := time.Since(killed); took > 3*defaults.Interval || took < 2*defaults.Interval || failures != 3 {
					t.Errorf("silent %v: judged after %v and %d failures", silent, took, failures)
				}
			})
		}
	}
}

func TestProbesAreSharedAndSpreadOverTheInterval(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var (
			mu    sync.Mutex
			slots [10]int
		)
		start, backends := time.Now(), manyBackends(100)
		m := simulate(t, func(*target) (result, error) {
			mu.Lock()
			defer mu.Unlock()
			if since := time.Since(start) - defaults.Interval; since >= 0 && since < defaults.Interval {
				slots[since*10/defaults.Interval]++
			}
			return result{state: site.Up}, nil
		})
		m.Set(services(service("a", defaults, backends...), service("b", defaults, backends...)))
		time.Sleep(200 * time.Millisecond)
		if got := len(m.Verdicts()); got != 200 {
			t.Errorf("%d of 200 have a verdict a tenth of an interval after the start", got)
		}
		time.Sleep(3 * defaults.Interval)
		m.Close()
		if slices.Min(slots[:]) != 10 || slices.Max(slots[:]) != 10 {
			t.Errorf("the tenths of an interval had %v probes, want 10 each", slots)
		}
	})
}

func TestSetKeepsVerdictsAndStopsWhatIsGone(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		backends, probed := manyBackends(2), make(chan target, 100)
		m := simulate(t, func(t *target) (result, error) {
			probed <- *t
			return result{state: site.Dead}, nil
		})
		m.Set(services(service("web", defaults, backends...)))
		time.Sleep(time.Minute)
		synctest.Wait()
		before := verdictOf(m, backends[0])

		edited := defaults
		edited.Port++
		for len(probed) > 0 {
			<-probed
		}
		m.Set(services(service("web", edited, backends[0])))
		if after := m.Verdicts(); len(after) != 1 || before.State != site.Dead || verdictOf(m, backends[0]) != before {
			t.Errorf("%+v became %+v", before, after)
		}
		for range 5 {
			if got := <-probed; got.address != backends[0] || got.HealthCheck != edited {
				t.Errorf("still checking %+v", got)
			}
		}
	})
}

func TestLackOfDescriptorsIsNotTheBackendsFault(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		m := simulate(t, func(t *target) (result, error) { return judge("", syscall.EMFILE, t.Timeout) })
		m.Set(services(service("web", defaults, loopback)))
		time.Sleep(time.Minute)
		if got := m.Verdicts(); len(got) != 0 {
			t.Errorf("got %v", got)
		}
	})
}
