package decide

import (
	"math"
	"testing"

	"fairlead/internal/site"
)

func loadedSite(t *testing.T) *testSite {
	return newSite(t, site.Adaptive, "abcd", func(svc *site.Service) { svc.Buckets = 1024 })
}

// rounds runs rounds in which each backend's load is its buckets times its cost.
func (w *testSite) rounds(n int, costs map[string]float64) {
	w.t.Helper()
	for range n {
		w.in.Load = &Load{Values: map[string]float64{}, Floor: 10}
		for name, cost := range costs {
			w.in.Load.Values[name] = cost * float64(w.currents()[name])
		}
		w.converge()
	}
}

func TestLoadMovesSharesInBoundedSteps(t *testing.T) {
	w := loadedSite(t)
	costs := map[string]float64{"a": 4, "b": 1, "c": 1, "d": 1}
	if w.rounds(1, costs); w.currents()["a"] < 229 || w.currents()["a"] > 240 {
		t.Errorf("one round took a from 256 buckets to %d", w.currents()["a"])
	}
	if w.rounds(40, costs); math.Abs(float64(w.currents()["a"])-1024.0/13) > 4 {
		t.Errorf("a backend four times slower ends with %v", w.currents())
	}
}

func TestUnusableLoadFreezesTheShare(t *testing.T) {
	for name, costs := range map[string]map[string]float64{
		"missing":      {"b": 2, "c": 1, "d": 1},
		"NaN":          {"a": math.NaN(), "b": 2, "c": 1, "d": 1},
		"infinite":     {"a": math.Inf(1), "b": 2, "c": 1, "d": 1},
		"failing fast": {"a": 0.05, "b": 2, "c": 1, "d": 1},
	} {
		t.Run(name, func(t *testing.T) {
			w := loadedSite(t)
			w.rounds(20, costs)
			if got := w.currents(); got["a"] < 254 || got["a"] > 258 || got["b"] > 180 {
				t.Errorf("buckets are %v; want a's 256 untouched, and the rest balanced", got)
			}
		})
	}
}

func TestIdleServiceReturnsToItsWeights(t *testing.T) {
	w := loadedSite(t)
	w.rounds(10, map[string]float64{"a": 2, "b": 1, "c": 1, "d": 1})
	if w.rounds(10, map[string]float64{"a": 0.02, "b": 0.001, "c": 0.01, "d": 0}); w.currents()["a"] != 256 {
		t.Errorf("buckets are %v", w.currents())
	}
}

func TestFixedSharesIgnoreLoad(t *testing.T) {
	w := loadedSite(t)
	w.cfg().FixedShares = true
	if w.rounds(3, map[string]float64{"a": 4, "b": 1, "c": 1, "d": 1}); w.currents()["a"] != 256 {
		t.Errorf("buckets are %v", w.currents())
	}
}

func TestNewBackendWarmsUp(t *testing.T) {
	w := loadedSite(t)
	costs := map[string]float64{"a": 1.2, "b": 1, "c": 1, "d": 1, "e": 1}
	w.rounds(1, costs)
	w.add('e')
	if w.converge(); w.currents()["e"] > 120 {
		t.Errorf("the newcomer starts with %v", w.currents())
	}
	if w.rounds(25, costs); w.currents()["e"] < 200 {
		t.Errorf("the newcomer ends with %v", w.currents())
	}
}
