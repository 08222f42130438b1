package decide

import (
	"bytes"
	"fmt"
	"net/netip"
	"os/exec"
	"slices"
	"strings"
	"testing"
	"time"

	"fairlead/internal/access"
	"fairlead/internal/report"
	"fairlead/internal/site"
)

var start = time.Date(2026, 1, 1, 0, 0, 0, 0, time.UTC)

// valid returns a service that passes Validate.
func valid(name, backends string) site.Service {
	svc := testService(name, site.Adaptive, backends)
	svc.Health, svc.Stage, svc.WhenDown = nil, site.Live, site.Keep
	return svc
}

func fileOf(services ...site.Service) *site.Spec {
	return &site.Spec{Tunnel: site.Tunnel{Ports: site.DefaultTunnelPorts()}, Services: services}
}

// newConductor returns one that has started with no state, and follows a cluster and a catalog.
func newConductor(t *testing.T, key byte, services ...site.Service) *State {
	t.Helper()
	s := &State{}
	s.Term = Term{Origin: fmt.Sprint(key), Started: start, Key: site.Key{key}, AgentTimeout: time.Minute, Sources: []site.Source{site.FromConsul, site.FromKubernetes}}
	s.mustApply(t, services...)
	return s
}

func (s *State) mustApply(t *testing.T, services ...site.Service) {
	t.Helper()
	stamp := site.FileStamp{Checksum: fmt.Sprint(services)}
	if s.Intent != nil {
		stamp = s.Intent.OnDisk
	}
	if _, err := s.AcceptFile(fileOf(services...), stamp, false, start); err != nil {
		t.Fatal(err)
	}
	s.Step(start)
}

func (s *State) mustContribute(t *testing.T, source site.Source, next site.Contribution) {
	t.Helper()
	if err := s.Contribute(source, s.Intent.Contributions[source], next, start); err != nil {
		t.Fatal(err)
	}
	if problems := s.Spec.Validate(); problems != nil {
		t.Fatalf("the merged site is not valid: %v", problems)
	}
	s.Step(start)
}

func TestAFaultOfOneContributedServiceCostsTheLeastItCan(t *testing.T) {
	web := valid("web", "a")
	for name, c := range map[string]struct {
		edit func(*site.Service)
		want string
	}{
		"a port of the file": {func(s *site.Service) {
			s.Addresses, s.Ports = web.Addresses, append(s.Ports, site.PortRange{First: 81, Last: 81})
		}, "[81] 2 64 live"},
		"a second name for a host": {func(s *site.Service) { s.Backends[0].Address = address('a') }, "[80] 1 64 live"},
		"a backend on a VIP":       {func(s *site.Service) { s.Backends[0].Address = web.Addresses[0].Addr() }, "[80] 1 64 live"},
		"a bad setting":            {func(s *site.Service) { s.Buckets, s.Backends = 100, s.Backends[:1] }, "[80] 1 64 live"},
		"another stage": {func(s *site.Service) {
			s.Addresses, s.Ports, s.Stage = web.Addresses, []site.PortRange{{First: 81, Last: 81}}, site.Standby
		}, "[81] 2 64 live"},
	} {
		s, faulty := newConductor(t, 1, web), valid("k/one", "bc")
		s.mustContribute(t, site.FromKubernetes, site.Contribution{Services: []site.Service{valid("k/one", "bc")}})
		c.edit(&faulty)
		s.mustContribute(t, site.FromKubernetes, site.Contribution{Services: []site.Service{faulty, valid("n/two", "d")}})
		svc := byName(s.Spec)["k/one"]
		if svc == nil || fmt.Sprint(svc.Ports, len(svc.Backends), svc.Buckets, " ", svc.Stage) != c.want || len(s.Spec.Services) != 3 || s.LeftOut["k/one"] == "" {
			t.Errorf("%s: got %+v among %d services, for the reason %q; want %s", name, svc, len(s.Spec.Services), s.LeftOut, c.want)
		}
	}
}

func TestContributionsStopAtTheSitesLimitAndSpareWhatRuns(t *testing.T) {
	numbered := func(n, buckets int) site.Service {
		svc := valid(fmt.Sprintf("k/%03d", n), "a")
		svc.Ports, svc.Buckets = []site.PortRange{{First: uint16(n + 1), Last: uint16(n + 1)}}, buckets
		return svc
	}
	s, running := newConductor(t, 1), numbered(200, 64)
	s.mustContribute(t, site.FromKubernetes, site.Contribution{Services: []site.Service{running}})
	var services []site.Service
	for n := range 100 {
		services = append(services, numbered(n, site.MaxBuckets))
	}
	err := s.Contribute(site.FromKubernetes, s.Intent.Contributions[site.FromKubernetes], site.Contribution{Services: append(services, running)}, start)
	if err != nil || s.Spec.Validate() != nil || byName(s.Spec)[running.Name] == nil || len(s.Spec.Services) != 64 || len(s.LeftOut) != 37 {
		t.Errorf("%d services are in and %d left out: %v", len(s.Spec.Services), len(s.LeftOut), err)
	}
}

func TestCatalogBackendsPassTheSameRules(t *testing.T) {
	svc := valid("web", "")
	svc.Consul.Service = "web"
	s := newConductor(t, 1, svc, valid("dns", "a"))
	s.mustContribute(t, site.FromConsul, site.Contribution{Backends: map[string][]site.Backend{"web": {
		{Name: "a", Address: address('z'), Weight: 1}, {Name: "b", Address: address('b'), Weight: 1},
	}}})
	if got := s.Snapshot.Service("web").Backends; len(got) != 1 || got[0].Name != "b" || !strings.Contains(s.LeftOut["web"], "one address") {
		t.Errorf("the backends are %+v, for the reason %q", got, s.LeftOut)
	}
}

func TestEveryChangeOfIntentIsPublishedWithAReason(t *testing.T) {
	svc := valid("web", "a")
	s := newConductor(t, 1, svc)
	before := s.Snapshot
	s.mustApply(t, svc)
	if s.Snapshot != before {
		t.Fatalf("the same file published: %s", s.Snapshot.Reason)
	}
	svc.DrainDeadline = time.Minute
	s.mustApply(t, svc)
	if s.Snapshot == before || s.Snapshot.Reason == "" || s.Snapshot.Intent.File.Services[0].DrainDeadline != time.Minute {
		t.Errorf("a setting that no table shows gave %+v", s.Snapshot)
	}
}

func TestOverridesFollowRenames(t *testing.T) {
	svc := valid("web", "ab")
	s := newConductor(t, 1, svc)
	s.Overrides = site.Overrides{Drains: []site.Drain{{Host: "a", Service: "web"}}, Stages: []site.StageOverride{{Service: "web", Stage: site.Standby}}}
	s.Step(start)
	svc.Name, svc.Ports = "www", []site.PortRange{{First: 80, Last: 81}}
	svc.Backends = []site.Backend{{Name: "first", Address: address('a'), Weight: 1}, svc.Backends[1]}
	s.mustApply(t, svc)
	s.Step(start)
	if got := s.Snapshot.Service("www"); got.Stage != site.Standby || got.Backends[0].Weight != 0 {
		t.Errorf("the stage is %s, and the drained backend %+v", got.Stage, got.Backends[0])
	}
}

func TestAdoptionGoesByTheSite(t *testing.T) {
	web, elsewhere := valid("web", "ab"), valid("web", "xy")
	for name, c := range map[string]struct {
		theirs           site.Service
		resumed, legacy  bool
		ourName          string
		adopted, refused bool
	}{
		"lost state":                       {theirs: web, adopted: true},
		"lost state, an agent of format 1": {theirs: web, legacy: true, ourName: "paris", adopted: true},
		"the same VIP on other backends":   {theirs: elsewhere, refused: true},
		"another site of format 1":         {theirs: elsewhere, legacy: true, resumed: true, refused: true},
		"a twin, and stored state":         {theirs: web, resumed: true},
		"a twin of another name":           {theirs: web, ourName: "paris"},
	} {
		other := newConductor(t, 1, c.theirs)
		other.mustApply(t, c.theirs, site.Service{Frontend: valid("applied", "").Frontend, Backends: c.theirs.Backends})
		offered := *other.Snapshot
		offered.Sequence = 50
		if c.legacy {
			offered.Site, offered.Intent = "", nil
		}
		s := newConductor(t, 2, web)
		s.Site = c.ourName
		s.Step(start)
		if c.resumed {
			s.Inherited = s.Snapshot.Sequence
		}
		roster := NewRoster(nil, start)
		err := roster.Screen(s, &offered, "lb7", start)
		if err == nil {
			_, err = s.Adopt(access.Unlimited("agent"), &offered, start)
		}
		s.Observe(roster.Call(s, start))
		s.Step(start)
		named := strings.Contains(fmt.Sprint(s.Warnings), "lb7")
		if (err != nil) != c.refused || (s.Snapshot.Key == offered.Key) != c.adopted || (s.Snapshot.Service("applied") != nil) != c.adopted ||
			named == c.adopted || (s.Snapshot.Sequence > offered.Sequence) == c.refused {
			t.Errorf("%s: error %v, snapshot %d with %d services, warnings %q", name, err, s.Snapshot.Sequence, len(s.Snapshot.Services), s.Warnings)
		}
	}
}

func TestPlanKnowsWhereBalancersSendFrom(t *testing.T) {
	current := report.Report{Name: "lb1", Roles: []site.Role{site.RoleBalancer}, Features: report.Features(), Sources: []netip.Addr{address('l')}}
	older := report.Report{Name: "lb1", Roles: current.Roles}
	for name, c := range map[string]struct {
		agent   report.Report
		sources string
		refused bool
	}{
		"inside":         {current, "10.0.0.0/24", false},
		"outside":        {current, "10.0.1.0/24", true},
		"an older agent": {older, "10.0.0.0/24", true},
	} {
		s := newConductor(t, 1, valid("web", "a"))
		s.Agents = []Agent{{Report: &c.agent}}
		file := fileOf(valid("web", "a"))
		file.Tunnel.Sources = []netip.Prefix{netip.MustParsePrefix(c.sources)}
		plan, err := s.AcceptFile(file, site.FileStamp{}, false, start)
		if plan.Hitless == c.refused || (err != nil && strings.Contains(err.Error(), "lb1")) != c.refused {
			t.Errorf("%s: %+v, %v", name, plan, err)
		}
	}
}

func TestDecisionsImportNothingThatDoesIO(t *testing.T) {
	listed, err := exec.CommandContext(t.Context(), "go", "list", "-deps", "-f", `{{if not .Standard}}{{.ImportPath}} {{join .Imports " "}}{{end}}`, ".").Output()
	if err != nil || !bytes.Contains(listed, []byte("fairlead/internal/site ")) {
		t.Fatalf("go list: %v: %s", err, listed)
	}
	for line := range strings.Lines(string(listed)) {
		for _, path := range strings.Fields(line) {
			if strings.HasPrefix(line, "fairlead/") && slices.Contains([]string{"os", "net", "net/http", "syscall", "fairlead/internal/config"}, path) {
				t.Errorf("%s imports %s", strings.Fields(line)[0], path)
			}
		}
	}
}

func TestAServiceBetweenTwoStagesIsLeftOut(t *testing.T) {
	live, standby, both := valid("web", "a"), valid("dns", "a"), valid("k/one", "b")
	standby.Stage = site.Standby
	both.Addresses, both.Ports = slices.Concat(live.Addresses, standby.Addresses), []site.PortRange{{First: 81, Last: 81}}
	s := newConductor(t, 1, live, standby)
	s.mustContribute(t, site.FromKubernetes, site.Contribution{Services: []site.Service{both}})
	if len(s.Spec.Services) != 2 || !strings.Contains(s.LeftOut["k/one"], "stage") {
		t.Errorf("%d services are in, and left out are %q", len(s.Spec.Services), s.LeftOut)
	}
}

func TestCommandsBeforeAnAdoptionOutlastItIfTheGuardAgrees(t *testing.T) {
	web, dns, mail := valid("web", "abc"), valid("dns", "a"), valid("mail", "a")
	other := newConductor(t, 1, web)
	other.mustApply(t, web, dns, mail)
	other.Overrides.Drains = []site.Drain{{Host: "b"}}
	other.Step(start)
	offered := *other.Snapshot
	offered.Sequence = 50

	s := newConductor(t, 2, web)
	s.mustApply(t, valid("web", "abcd"))
	s.Overrides = site.Overrides{
		Drains: []site.Drain{{Host: "c"}, {Host: "a"}}, Stages: []site.StageOverride{{Service: "web", Stage: site.Standby}}, Rules: []site.Rule{{Name: "flood", Fragments: true}},
	}
	if _, err := s.Adopt(access.Unlimited("agent"), &offered, start); err != nil {
		t.Fatal(err)
	}
	if o := s.Overrides; len(o.Drains) != 2 || o.Drained("a", site.RoleBackend, "web") || len(o.Stages) != 1 || len(o.Rules) != 1 || len(s.Spec.Services) != 3 {
		t.Errorf("%d services have the overrides %+v", len(s.Spec.Services), o)
	}
	if reason := s.Snapshot.Reason; !strings.Contains(reason, "removes most of the site") || !strings.Contains(reason, "drain of a") {
		t.Errorf("the reason is %q", reason)
	}
}
