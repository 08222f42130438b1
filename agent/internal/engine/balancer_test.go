package engine

import (
	"context"
	"errors"
	"net/netip"
	"slices"
	"strings"
	"testing"

	"fairlead/ebpf"
	"fairlead/internal/lab/labtest"
	"fairlead/internal/site"
	"fairlead/internal/snapshot"
)

var errBroken = errors.New("broken")

// fakeEngine remembers which services it runs, and fails as it is told to.
type fakeEngine struct {
	maglevOnly bool
	fail       Failures
	running    []string
	dropped    uint64
	applied    func()
}

func (e *fakeEngine) Supports(svc *site.Frontend) error {
	if e.maglevOnly && svc.Table != site.Maglev {
		return errors.ErrUnsupported
	}
	return nil
}

func (e *fakeEngine) Apply(_ context.Context, want *Desired, runs func(string) bool) Failures {
	if e.fail.All == nil {
		e.running = nil
		for _, svc := range want.Services {
			if runs(svc.Name) && e.fail.Services[svc.Name] == nil {
				e.running = append(e.running, svc.Name)
			}
		}
	}
	if e.applied != nil {
		e.applied()
	}
	return e.fail
}

func (e *fakeEngine) Path(netip.Addr) (ebpf.Path, bool) { return ebpf.Path{}, false }

func (e *fakeEngine) Count(c *Counters) { c.Drops["no_service"] += e.dropped }
func (e *fakeEngine) Close() error      { return nil }

func bothEngines(t *testing.T) (*Balancer, map[site.Engine]*fakeEngine) {
	engines := map[site.Engine]*fakeEngine{site.XDP: {}, site.IPVS: {maglevOnly: true}}
	b, err := NewBalancer(Option{Name: site.XDP, Engine: engines[site.XDP]}, Option{Name: site.IPVS, Engine: engines[site.IPVS]})
	labtest.Must(t, err)
	return b, engines
}

func service(name string, engine site.Engine, table site.Table) (svc snapshot.Service) {
	svc.Name, svc.Engine, svc.Table = name, engine, table
	return svc
}

func webOn(engine site.Engine) *Desired {
	return &Desired{Services: []snapshot.Service{service("web", engine, site.Maglev)}}
}

func TestServiceRunsOnAnotherEngineIfItCan(t *testing.T) {
	b, err := NewBalancer(Option{Name: site.XDP, Missing: errBroken}, Option{Name: site.IPVS, Engine: &fakeEngine{maglevOnly: true}})
	labtest.Must(t, err)
	got := b.Apply(t.Context(), &Desired{
		Services: []snapshot.Service{service("maglev", site.XDP, site.Maglev), service("adaptive", site.XDP, site.Adaptive)},
		Filter:   []site.Rule{{Name: "flood"}},
	})
	if !got["maglev"].forwardsOn(site.IPVS) || got["maglev"].Note == "" || !errors.Is(got["adaptive"].Err, errBroken) {
		t.Errorf("without XDP: %+v", got)
	}
	if problems := b.Counters().Problems; len(problems) != 1 || !strings.Contains(problems[0], "no rule applies") {
		t.Errorf("a filter that nothing applies gives the problems %q", problems)
	}
	if _, err := b.StartCapture(ebpf.CaptureConfig{Count: 1}); !errors.Is(err, errBroken) {
		t.Errorf("a capture without XDP: %v", err)
	}
}

func TestHostWithoutAnEngineIsNoBalancer(t *testing.T) {
	if _, err := NewBalancer(Option{Name: site.XDP, Missing: errBroken}); !errors.Is(err, errBroken) {
		t.Errorf("got %v, want the reason for the missing engine", err)
	}
}

func TestMovingServiceAlwaysRunsOnSomeEngine(t *testing.T) {
	for from, to := range map[site.Engine]site.Engine{site.IPVS: site.XDP, site.XDP: site.IPVS} {
		b, engines := bothEngines(t)
		b.Apply(t.Context(), webOn(from))
		for _, e := range engines {
			e.applied = func() {
				if len(engines[from].running)+len(engines[to].running) == 0 {
					t.Errorf("on its way from %s to %s, the service ran on neither", from, to)
				}
			}
		}
		got := b.Apply(t.Context(), webOn(to))["web"]
		if got != (Outcome{Engine: to}) || len(engines[from].running) > 0 || !slices.Equal(engines[to].running, []string{"web"}) {
			t.Errorf("from %s to %s: %+v; the old engine runs %q and the new %q", from, to, got, engines[from].running, engines[to].running)
		}
	}
}

func TestFailedUpdateKeepsWhatStillForwards(t *testing.T) {
	whole, alone := Failures{All: errBroken}, Failures{Services: map[string]error{"web": errBroken}}
	for name, c := range map[string]struct {
		from, to site.Engine
		fail     Failures
		want     site.Engine
	}{
		"the engine cannot be updated":     {site.IPVS, site.IPVS, whole, site.IPVS},
		"the engine is lost":               {site.IPVS, site.IPVS, Failures{All: errBroken, Lost: true}, ""},
		"the service is refused":           {site.IPVS, site.IPVS, alone, ""},
		"it never ran":                     {"", site.IPVS, whole, ""},
		"a move to IPVS fails":             {site.XDP, site.IPVS, whole, site.XDP},
		"a move to XDP fails":              {site.IPVS, site.XDP, whole, site.IPVS},
		"IPVS refuses it, behind XDP":      {site.XDP, site.IPVS, alone, site.XDP},
		"XDP refuses it, in front of IPVS": {site.IPVS, site.XDP, alone, ""},
	} {
		b, engines := bothEngines(t)
		if c.from != "" {
			b.Apply(t.Context(), webOn(c.from))
		}
		engines[c.to].fail = c.fail
		got := b.Apply(t.Context(), webOn(c.to))["web"]
		if (c.want == "") != (got.Err != nil) || c.want != "" && (got.Engine != c.want || len(engines[c.want].running) == 0) {
			t.Errorf("%s: %+v, want it on %q", name, got, c.want)
		}
		if diverged := b.Diverged(); (diverged != nil) != (c.fail.All != nil) {
			t.Errorf("%s: the balancer says that it has diverged with %v", name, diverged)
		}
	}
}

func TestEnginesCountersAreSummed(t *testing.T) {
	b, engines := bothEngines(t)
	engines[site.XDP].dropped = 2
	engines[site.IPVS].dropped = 3
	if got := b.Counters().Drops["no_service"]; got != 5 {
		t.Errorf("%d drops, want 5", got)
	}
}
