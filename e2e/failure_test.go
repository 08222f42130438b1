package e2e

import (
	"context"
	"fmt"
	"slices"
	"testing"
	"time"

	"fairlead/internal/lab"
	"fairlead/internal/site"
)

func TestKilledBackendCostsOnlyItsOwnConnections(t *testing.T) {
	t.Parallel()
	s := newSite(t, lab.Options{})
	s.addBalancers("lb1", "lb2")
	backends := s.addBackends("a", "b", "c", "d")
	keys := adaptive()
	keys["health"] = quickHealth
	s.start(lab.Service{Name: "web", Keys: keys})
	traffic := s.traffic(lab.Load{Busy: 50, Idle: 350})
	// So that the victim is also the first hop of connections that live elsewhere.
	s.drainBackend(backends[3])

	began := time.Now()
	s.must(backends[0].Crash())
	s.awaitOut(backends[0])
	took := time.Since(began)
	t.Logf("out of every table after %s; its checks take up to %s", took, fallTime)
	if took > fallTime+time.Second+slack {
		t.Errorf("the killed backend got new connections for %s", took)
	}
	s.sample(200) // one that went to the killed backend would never open

	// Renewing a connection proves it alive, and spares the wait for those that cannot be.
	survivors := 0
	traffic.Renew(func(conn lab.ConnReport) bool {
		if conn.Backend != "a" {
			survivors++
		}
		return conn.Backend != "a"
	})
	report := traffic.Report()
	s.must(atLeast("connections on other backends", survivors, 200))
	if report.Renewed != survivors {
		t.Errorf("%d of the %d connections on other backends still worked: %v", report.Renewed, survivors, report.Err())
	}
}

func TestLastHealthyBackendGetsEveryBucket(t *testing.T) {
	t.Parallel()
	eachTable(t, func(t *testing.T, keys lab.Keys) {
		s := newSite(t, lab.Options{})
		s.addBalancers("lb1")
		backends := s.addBackends("a", "b", "c", "d")
		keys["health"] = quickHealth
		s.start(lab.Service{Name: "web", Keys: keys})
		// The first round kills three at once, and the second one after another.
		for round, survivor := range backends[:2] {
			dead := slices.Delete(slices.Clone(backends), round, round+1)
			for _, h := range dead {
				if h.Server.Stop(); round > 0 {
					s.awaitOut(h)
				}
			}
			s.awaitOut(dead...)
			web := s.snapshot().Service("web")
			current, _ := web.Columns()
			for bucket, i := range current {
				if int(i) >= len(web.Backends) || web.Backends[i].Name != survivor.Name {
					t.Fatalf("bucket %d is not %s's", bucket, survivor)
				}
			}
			if served := s.sample(50); served[survivor.Name] != 50 {
				t.Errorf("new connections went to %v", served)
			}
			for _, h := range dead {
				s.must(h.Server.Start())
			}
			s.awaitServing()
		}
	})
}

func TestUDPFlowThatNeverPausesLeavesADeadBackend(t *testing.T) {
	t.Parallel()
	eachTable(t, func(t *testing.T, keys lab.Keys) {
		s := newSite(t, lab.Options{})
		s.addBalancers("lb1")
		s.addBackends("a", "b", "c")
		keys["health"] = quickHealth
		s.start(lab.Service{Name: "game", Protocol: site.UDP, Keys: keys})
		conn := s.dial(site.UDP, lab.VIP4, 0)
		s.must(conn.Exchange(s.ctx(), 100))
		victim := s.Host(conn.Answer.Backend)

		began := time.Now()
		s.must(victim.Crash())
		s.await(func() error {
			ctx, cancel := context.WithTimeout(t.Context(), 100*time.Millisecond)
			defer cancel()
			if err := conn.Exchange(ctx, 100); err != nil || conn.Answer.Backend == victim.Name {
				return fmt.Errorf("the flow is not delivered elsewhere: %w", err)
			}
			return nil
		})
		if took := time.Since(began); took > fallTime+time.Second+slack {
			t.Errorf("delivery resumed after %s", took)
		}
	})
}
