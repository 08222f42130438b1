package e2e

import (
	"fmt"
	"slices"
	"syscall"
	"testing"
	"time"

	"fairlead/internal/lab"
	"fairlead/internal/lab/labtest"
	"fairlead/internal/report"
)

const (
	// calmBFD is an interval that outlasts the stalls of a busy machine. Benchmarks use fastBFD.
	calmBFD = 500 * time.Millisecond
	fastBFD = 100 * time.Millisecond
	// never is a hold time or a restart time that no wait outlasts, so that only BFD can take a route away.
	never = 10 * labtest.Patience
)

// eachRouter runs a parallel subtest for each of routers.
func eachRouter(t *testing.T, test func(t *testing.T, router string)) {
	t.Helper()
	for _, router := range routers {
		t.Run(router, func(t *testing.T) {
			t.Parallel()
			test(t, router)
		})
	}
}

// newBFDSite returns a running site of two balancers with BFD and graceful restart, which also takes a packetStream.
func newBFDSite(tb testing.TB, router string, interval time.Duration) (s *testSite, balancers []*lab.Host) {
	tb.Helper()
	s = newSite(tb, lab.Options{NewSpeaker: speaker(tb, router), BFD: interval, HoldTime: never})
	balancers = s.addBalancers("lb1", "lb2")
	s.addBackends("a", "b")
	for _, h := range balancers {
		h.BGP = lab.Keys{"graceful_restart": never.String()}
	}
	s.start(lab.Service{Name: "web"}, streamService(lab.Keys{}))
	s.awaitBFD(balancers...)
	return s, balancers
}

// awaitBFD waits until each of these balancers has BFD up with every peer, and has sent each its routes.
func (s *testSite) awaitBFD(balancers ...*lab.Host) {
	s.t.Helper()
	for _, h := range balancers {
		s.awaitReport(h, func(r report.Report) error {
			if len(r.Peers) == 0 || slices.ContainsFunc(r.Peers, func(p report.Peer) bool { return p.BFD != report.BFDUp || p.Advertised == 0 }) {
				return fmt.Errorf("the peers of %s are %+v", h, r.Peers)
			}
			return nil
		})
	}
}

// timeUntil returns how long it takes from the start of event until done, to within about two milliseconds.
func (s *testSite) timeUntil(event func(), done func() bool) time.Duration {
	s.t.Helper()
	began := time.Now()
	for event(); !done(); time.Sleep(2 * time.Millisecond) {
		if time.Since(began) > labtest.Patience {
			s.t.Fatalf("nothing has changed after %s", labtest.Patience)
		}
	}
	return time.Since(began)
}

// hang stops a balancer's agent and its packets, as a kernel that locks up does, and returns how long the router goes on
// using it. The router's interface, which is a bridge, stays up. Then it waits for traffic to recover, and wakes the host.
func (s *testSite) hang(h *lab.Host, traffic *lab.Traffic) time.Duration {
	s.t.Helper()
	took := s.timeUntil(func() { s.must(h.Signal(syscall.SIGSTOP), h.Cut()) }, func() bool { return s.dropped(h) })
	s.must(traffic.Check().Err(), h.Mend(), h.Signal(syscall.SIGCONT))
	s.ready()
	s.awaitBFD(h)
	return took
}

// restartSlowly stops a balancer's agent for longer than BFD's detection time, and starts another.
func (s *testSite) restartSlowly(h *lab.Host) {
	s.t.Helper()
	s.must(h.Stop(s.ctx()))
	time.Sleep(4 * s.Options.BFD)
	s.must(h.Start(s.ctx()))
	s.ready()
	s.awaitBFD(h)
}

func TestBFDKeepsAnUpgradedBalancerAndDropsAHungOne(t *testing.T) {
	t.Parallel()
	eachRouter(t, func(t *testing.T, router string) {
		s, balancers := newBFDSite(t, router, calmBFD)
		if peer := s.report(balancers[1]).Peers[0]; peer.BFDFailures > 0 {
			t.Errorf("BFD has failed while the session came up: %+v", peer)
		}
		traffic := s.traffic(lab.Load{Busy: 20, Interval: 250 * time.Millisecond, NewPerSecond: 10})
		routes, stream := s.watchRoutes(), s.packetStream()
		s.restartSlowly(balancers[0])
		stream.finish()
		s.must(routes.Quiet(s.ctx(), bothVIPs...))

		if took := s.hang(balancers[0], traffic); took > 3*calmBFD+slack {
			t.Errorf("the router used the hung balancer for %s", took)
		}
		s.must(traffic.Finish().Err(), contains("status", s.run(0, "status").Stdout, "1 of 1 (BFD 1 of 1)"))
		if peer := s.report(balancers[0]).Peers[0]; peer.BFDFailures != 1 {
			t.Errorf("after one failure the peer is %+v", peer)
		}
	})
}

func TestServiceCountsAsAnnouncedOnlyOnceARouterHasItsRoute(t *testing.T) {
	t.Parallel()
	s := newSite(t, lab.Options{})
	lb := s.addBalancers("lb1")[0]
	s.addBackends("a")
	lb.Peer = lab.Keys{"asn": "64999"}
	s.must(s.WriteServices(lab.Service{Name: "web"}), s.Start(s.ctx()))
	s.awaitReport(lb, func(r report.Report) error {
		if len(r.Services) == 0 || len(r.Peers) == 0 {
			return fmt.Errorf("the report is %+v", r)
		}
		if r.Services[0].Announced {
			t.Fatalf("the service counts as announced, with the peer %+v", r.Peers[0])
		}
		return contains("the peer's problem", r.Peers[0].Problem, "65000")
	})

	lb.Peer = lab.Keys{"asn": "external"}
	s.must(lb.Reload())
	s.awaitServing()
	if r := s.report(lb); !r.Services[0].Announced {
		t.Errorf("the router has the route, yet the report is %+v", r)
	}
}
