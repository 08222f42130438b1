package decide

import (
	"testing"
	"time"

	"fairlead/internal/site"
)

func forEachTable(t *testing.T, test func(t *testing.T, kind site.Table)) {
	for _, kind := range []site.Table{site.Maglev, site.Adaptive} {
		t.Run(string(kind), func(t *testing.T) { test(t, kind) })
	}
}

func TestAnySubsetOfDeadBackendsLeavesOnlyHealthyOnesCurrent(t *testing.T) {
	forEachTable(t, func(t *testing.T, kind site.Table) {
		for subset := range 1<<5 - 1 {
			w := newSite(t, kind, "abcd")
			w.add('e')
			w.converge()
			w.in.Settled = 0
			alive := ""
			for i, b := range "abcde" {
				if subset>>i&1 == 0 {
					alive += string(b)
					continue
				}
				w.judge(site.Dead, string(b))
				w.decide()
			}
			w.wantServing(alive)
		}
	})
}

func TestManySoftFailuresAreLeftIn(t *testing.T) {
	forEachTable(t, func(t *testing.T, kind site.Table) {
		w := newSite(t, kind, "abcdef")
		w.judge(site.Failing, "a")
		w.converge()
		w.now = w.now.Add(time.Hour)
		w.judge(site.Failing, "bc")
		w.converge()
		w.wantServing("def")
		w.judge(site.Failing, "d")
		w.converge()
		// a failed long before, and so not from the overload.
		w.wantServing("bcdef")

		w.judge(site.Up, "bc")
		if w.converge(); !w.svc().Overwhelmed {
			t.Error("the overload is over the moment that checks pass")
		}
		w.now = w.now.Add(calm)
		w.converge()
		w.wantServing("bcef")
	})
}

func TestServiceWithNoHealthyBackendIsDarkButKeepsATable(t *testing.T) {
	forEachTable(t, func(t *testing.T, kind site.Table) {
		w := newSite(t, kind, "ab")
		w.judge(site.Dead, "ab")
		if w.converge(); !w.svc().Dark {
			t.Error("the service is not dark")
		}
		w.wantServing("ab")
		w.judge(site.Up, "b")
		if w.decide(); w.svc().Dark {
			t.Error("the service stays dark")
		}
		w.wantServing("b")
	})
}

func TestNewBackendWaitsForItsFirstVerdict(t *testing.T) {
	forEachTable(t, func(t *testing.T, kind site.Table) {
		w := newSite(t, kind, "a")
		delete(w.in.Health, member("b"))
		w.add('b')
		w.converge()
		if w.wantServing("a"); w.progress.Arrived() {
			t.Error("the change counts as complete")
		}
		w.judge(site.Up, "b")
		w.converge()
		w.wantServing("ab")
	})
}

func TestRestartedConductorKeepsTheVerdicts(t *testing.T) {
	forEachTable(t, func(t *testing.T, kind site.Table) {
		w := newSite(t, kind, "abc")
		w.judge(site.Dead, "a")
		w.converge()
		w.in.Health = nil
		if w.decide() {
			t.Errorf("with no verdicts yet: %s", w.s.Reason)
		}
	})
}

func TestALameDuckKeepsItsConnectionsWhileItFailsItsCheck(t *testing.T) {
	w := newSite(t, site.Adaptive, "abc")
	w.cfg().Health.LameDuck = true
	w.cfg().Backends[0].Weight = 0
	w.judge(site.Failing, "ab")
	if w.decide(); w.backend("a").Down || !w.backend("b").Down {
		t.Errorf("of two that fail, only the one with a weight should be down: %+v", w.svc().Backends)
	}
	w.judge(site.Dead, "a")
	if w.decide(); !w.backend("a").Down {
		t.Error("a dead lame duck is not down")
	}
}
