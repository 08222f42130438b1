package decide

import (
	"testing"
	"time"

	"fairlead/internal/site"
)

func TestNewcomerIsPreparedAndSwappedOnlyWhenSettled(t *testing.T) {
	w := newTable(t, "a", "a- a-")
	w.add('b')
	w.decide()
	w.wantBuckets("ab a-")
	if w.decide() || w.progress.Moving != 1 {
		t.Fatalf("before the snapshot settled: %s, %+v", w.s.Reason, w.progress)
	}
	w.settle()
	w.decide()
	w.wantBuckets("ba a-")
}

func TestBalancingSwapsBeforeItReplaces(t *testing.T) {
	w := newTable(t, "ab", "a- a- ab b-")
	w.report("b")
	w.decide()
	w.wantBuckets("a- a- ba b-")
}

func TestOfTwoSlotsOnlyAnEmptyOneIsReplaced(t *testing.T) {
	w := newTable(t, "ab", "ab ab ba ba").twoSlots()
	w.add('c')
	w.report("a", 2, 3)
	w.report("b", 0, 1)
	w.decide()
	w.wantBuckets("ab ab ba ba")
	if w.progress != (Progress{Pinned: 1}) {
		t.Errorf("progress is %+v, want one pinned bucket", w.progress)
	}
	w.report("a", 2)
	w.decide()
	w.wantBuckets("ab ab ba bc")
}

func TestReportFromBeforeTheSwapDoesNotCount(t *testing.T) {
	w := newTable(t, "ab", "ab b-")
	w.drain("a", time.Hour)
	w.report("a")
	w.decide()
	w.settle()
	w.decide()
	w.wantBuckets("ba b-")
	w.report("a")
	w.decide()
	w.wantBuckets("b- b-")
	if !w.backend("a").Drain.Done {
		t.Error("the drain is not done")
	}
}

func TestSilentBackendKeepsItsSlots(t *testing.T) {
	w := newTable(t, "ab", "ba b-")
	w.in.Redirectors["a"] = Redirector{Silent: true}
	w.drain("a", time.Hour)
	w.converge()
	w.wantBuckets("ba b-")
}

func TestWithoutReportsTheLeastRecentlyChangedBucketIsTaken(t *testing.T) {
	w := newTable(t, "ab", "ab ab ba ba", udp(site.Connected), func(svc *site.Service) { svc.Hash = site.HashSession })
	w.svc().Slots.Changed[3], w.svc().Change.Since = 0, w.now
	w.add('c')
	w.decide()
	w.settle()
	w.decide()
	w.wantBuckets("ab ab ba bc")
}

func TestTwoDrainingBackendsPinTwoSlotsUntilADeadline(t *testing.T) {
	w := newTable(t, "abc", "ab c-").twoSlots()
	w.drain("a", time.Hour)
	w.drain("b", time.Minute)
	w.report("a", 0)
	w.report("b", 0, 0, 0)
	w.converge()
	w.wantBuckets("ab c-")
	if w.progress.Pinned != 1 {
		t.Errorf("progress is %+v, want one pinned bucket", w.progress)
	}
	w.now = w.now.Add(time.Minute)
	w.converge()
	w.wantBuckets("ca c-")
	if drain := w.backend("b").Drain; !drain.Done || !drain.Expired || drain.Evicted != 3 {
		t.Errorf("b's drain is %+v, want it expired at a cost of 3", drain)
	}
}

func TestDeadlineOfTheCurrentBackendSparesThePrevious(t *testing.T) {
	w := newTable(t, "abc", "ab c-").twoSlots()
	w.drain("a", time.Minute)
	w.drain("b", time.Hour)
	w.report("a", 0)
	w.report("b", 0)
	w.now = w.now.Add(time.Minute)
	w.converge()
	w.wantBuckets("cb c-")
}

func TestFailureDoesNotWait(t *testing.T) {
	for name, c := range map[string]struct {
		before, after string
		edits         []func(*site.Service)
	}{
		"swap with a healthy previous": {before: "ab c-", after: "ba c-"},
		"fill an empty slot":           {before: "a- c-", after: "ba c-"},
		"UDP leaves both slots":        {before: "ab ca", after: "b- c-", edits: []func(*site.Service){udp(site.Connected)}},
	} {
		t.Run(name, func(t *testing.T) {
			w := newTable(t, "abc", c.before, c.edits...).twoSlots()
			w.in.Settled = 0
			w.judge(site.Dead, "a")
			w.decide()
			w.wantBuckets(c.after)
		})
	}
}

func TestFailureNeverEvictsALiveBackend(t *testing.T) {
	w := newTable(t, "abc", "ab c-").twoSlots()
	w.drain("b", time.Hour)
	w.report("b", 0)
	w.judge(site.Dead, "a")
	w.decide()
	w.wantBuckets("ba c-")
	w.converge()
	w.wantBuckets("cb c-")
}

func TestUndrainChangesIntentAndRestoresNoOldTable(t *testing.T) {
	w := newTable(t, "abc", "a- a- b- c-")
	w.drain("a", time.Hour)
	w.converge()
	w.wantBuckets("b- c- b- c-")
	w.report("b", 0)
	w.report("c", 1)
	w.in.Overrides.Drains = nil
	w.decide()
	// Going back to the old table would strand the connections in the first two buckets.
	w.wantBuckets("b- c- ba ca")
	if w.backend("a").Drain.Done {
		t.Error("the drain outlived its undrain")
	}
}

func TestRemovedBackendStaysListedUntilNoBalancerSendsToIt(t *testing.T) {
	w := newTable(t, "abc", "a- b- c- c-")
	w.cfg().Backends = w.cfg().Backends[1:]
	w.report("a", 0)
	w.converge()
	w.wantBuckets("ba b- c- c-")
	w.report("a")
	if w.decide(); w.decide() || !w.backend("a").Drain.Done {
		t.Fatalf("a is %+v before the last snapshot has settled", w.backend("a"))
	}
	w.converge()
	if w.wantBuckets("b- b- c- c-"); len(w.svc().Backends) != 2 {
		t.Errorf("backends are %+v", w.svc().Backends)
	}
}

func TestUDPNewcomerKnowsTheServiceBeforeItIsVisited(t *testing.T) {
	w := newTable(t, "a", "a- a-", udp(site.Connected))
	w.add('b')
	w.decide()
	w.wantBuckets("a- a-")
	w.converge()
	w.wantBuckets("b- a-")
}

func TestServicesWithoutFlowsMoveAtOnce(t *testing.T) {
	w := newTable(t, "ab", "a- b-", udp(site.Datagram))
	w.drain("a", time.Hour)
	w.decide()
	if w.wantBuckets("b- b-"); !w.backend("a").Drain.Done {
		t.Error("a datagram service's drain waits")
	}

	w = newTable(t, "ab", "a- b-", udp(site.Connected), func(svc *site.Service) { svc.Hash = site.HashQUIC })
	w.drain("a", time.Hour)
	w.converge()
	if w.wantBuckets("b- b-"); w.backend("a").Drain.Done {
		t.Error("a QUIC backend lost its name before its deadline")
	}
	w.now = w.now.Add(time.Hour)
	if w.decide(); !w.backend("a").Drain.Done {
		t.Error("a QUIC backend's drain outlives its deadline")
	}
}

func TestSharesFollowWeights(t *testing.T) {
	w := newSite(t, site.Adaptive, "abc")
	w.cfg().Backends[0].Weight = 6
	w.converge()
	if got := w.currents(); got["a"] != 48 || got["b"] != 8 || got["c"] != 8 {
		t.Errorf("weights 6, 1, 1 gave %v", got)
	}
}
