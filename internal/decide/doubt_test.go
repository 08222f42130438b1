package decide

import (
	"net/netip"
	"slices"
	"testing"
	"time"

	"fairlead/internal/report"
	"fairlead/internal/site"
	"fairlead/internal/table"
)

// liveSite is a conductor with a roster, whose agents report at once unless they are cut off.
type liveSite struct {
	*State
	t      *testing.T
	roster *Roster
	now    time.Time
	// heard has the agents that are in touch: backends by letter, and the balancers "1" and "2".
	heard string
}

func newLiveSite(t *testing.T, svc site.Service, heard string) *liveSite {
	w := &liveSite{State: newConductor(t, 1, svc), t: t, roster: NewRoster(nil, start), now: start, heard: heard}
	w.pass(10 * time.Second)
	return w
}

func (w *liveSite) reportOf(name rune) *report.Report {
	r := &report.Report{Name: string(name), Roles: []site.Role{site.RoleBackend}, Features: report.Features(), Applied: w.Snapshot.ID}
	if name < 'a' {
		r.Roles = []site.Role{site.RoleBalancer}
	}
	return r
}

func (w *liveSite) pass(d time.Duration) {
	for range d / time.Second {
		w.now = w.now.Add(time.Second)
		for _, name := range w.heard {
			if _, err := w.roster.Record(w.State, w.reportOf(name), w.now); err != nil {
				w.t.Fatal(err)
			}
		}
		w.Observe(w.roster.Call(w.State, w.now))
		w.Step(w.now)
	}
}

func (w *liveSite) apply(svc site.Service) {
	if _, err := w.AcceptFile(fileOf(svc), site.FileStamp{}, true, w.now); err != nil {
		w.t.Fatal(err)
	}
}

func TestNoHostResetsWhileABalancerMayForwardByOldTables(t *testing.T) {
	w := newLiveSite(t, valid("web", "abc"), "abc12")
	want := func(fresh bool, when string) {
		t.Helper()
		if got := w.Receipt(w.reportOf('a')).Fresh; got != fresh {
			t.Errorf("%s, a backend is told that it may reset: %v", when, got)
		}
	}
	want(true, "at rest")
	w.heard = "abc1"
	w.apply(valid("web", "ab"))
	w.pass(w.AgentTimeout + 10*time.Second)
	want(false, "after a change without a balancer")
	w.pass(2 * learnTime)
	want(true, "when the tables have long been still")
	w.heard = "abc12"
	w.pass(time.Second)
	want(false, "when the balancer has just returned")
	w.pass(2 * learnTime)
	want(true, "later")
}

func TestAFailureGivesNoBucketToANewcomerThatDoesNotKnowYet(t *testing.T) {
	for _, kind := range site.Tables {
		with := func(backends string) site.Service {
			svc := testService("web", kind, backends)
			svc.Health, svc.Stage, svc.WhenDown = nil, site.Live, site.Keep
			return svc
		}
		w := newLiveSite(t, with("ab"), "abcd1")
		w.heard = "ab1"
		w.apply(with("abcd"))
		w.pass(time.Second)
		checked := with("abcd")
		checked.Health = &site.HealthCheck{Probe: site.ProbeTCP, Port: 80, Interval: time.Second, Timeout: time.Second, Rise: 1, Fall: 1}
		w.Health = map[site.Membership]site.Verdict{}
		for name, state := range map[byte]site.HealthState{'a': site.Dead, 'b': site.Up, 'c': site.Up, 'd': site.Up} {
			w.Health[site.Membership{Service: "web", Backend: address(rune(name))}] = site.Verdict{State: state, Since: w.now}
		}
		w.apply(checked)
		w.pass(time.Second)
		svc := w.Snapshot.Service("web")
		if slices.ContainsFunc(svc.AllSlots().Current, func(b uint16) bool { return b == table.None || svc.Backends[b].Name != "b" }) {
			t.Errorf("%s: not only b is current (%s)", kind, w.Snapshot.Reason)
		}
	}
}

func TestProbesTakeABackendOutOnlyIfEveryBalancerMissesIt(t *testing.T) {
	missing := []netip.Addr{address('a')}
	for name, c := range map[string]struct {
		second        func(*report.Report)
		down, covered bool
	}{
		"misses it too":      {func(r *report.Report) { r.Probes.Silent = missing }, true, true},
		"reaches it":         {func(*report.Report) {}, false, true},
		"has just restarted": {func(r *report.Report) { r.Probes.Unanswered = missing }, false, true},
		"is too old to say":  {func(r *report.Report) { r.Probes, r.Features = report.Probes{}, nil }, false, false},
	} {
		w := newLiveSite(t, valid("web", "abc"), "abc12")
		first, second := w.reportOf('1'), w.reportOf('2')
		for _, r := range []*report.Report{first, second} {
			r.Probes, r.Services = report.Probes{Sequence: w.Snapshot.Sequence, Answering: true}, []report.Service{{Name: "web", Announced: true}}
		}
		first.Probes.Silent = missing
		c.second(second)
		for _, r := range []*report.Report{first, second} {
			if _, err := w.roster.Record(w.State, r, w.now); err != nil {
				t.Fatal(err)
			}
		}
		w.heard = "abc"
		w.pass(time.Second)
		if down, covered := w.Snapshot.Services[0].Backends[0].Down, w.Receipt(first).Covered; down != c.down || covered != c.covered {
			t.Errorf("the second balancer %s: the backend is down: %v; the first may withdraw: %v", name, down, covered)
		}
	}
}
