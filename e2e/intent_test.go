package e2e

import (
	"errors"
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"syscall"
	"testing"

	"fairlead/internal/api"
	"fairlead/internal/lab"
	"fairlead/internal/lab/guest"
	"fairlead/internal/site"
)

// absentBackends is a service for a site of a conductor alone.
func absentBackends(name string, vip netip.Addr) lab.Service {
	return lab.Service{Name: name, VIPs: []netip.Addr{vip}, Keys: lab.Keys{
		"health": "none", "backends": "[{name: a, address: 198.51.100.100}, {name: b, address: 198.51.100.101}]",
	}}
}

// loneConductor starts a site that has no agent, with the service "web".
func loneConductor(t *testing.T, keys lab.Keys) *testSite {
	t.Helper()
	s := newSite(t, lab.Options{ConductorKeys: keys})
	s.must(s.WriteServices(absentBackends("web", lab.VIP4)))
	s.startConductor()
	return s
}

// printedStatus is status by the command, which sees the conductor's own mounts.
func (s *testSite) printedStatus() api.Status {
	s.t.Helper()
	return decode[api.Status](s.t, s.run(0, "status", "--json").Stdout)
}

// hasAdded reports whether the site has the service "added".
func (s *testSite) hasAdded() bool {
	s.t.Helper()
	return slices.ContainsFunc(s.printedStatus().Services, func(svc api.ServiceStatus) bool { return svc.Name == "added" })
}

func TestAppliedServiceOutlivesTheConductorsState(t *testing.T) {
	t.Parallel()
	for name, harm := range map[string]func(path string) error{
		"lost":    os.Remove,
		"damaged": func(path string) error { return os.Truncate(path, 100) },
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			s := newSite(t, lab.Options{})
			s.addBalancers("lb")
			s.addBackends("a", "b")
			web := lab.Service{Name: "web"}
			s.start(web)
			added := lab.Service{
				Name: "added", VIPs: []netip.Addr{otherVIP}, Weights: map[string]int{"b": 3},
				Keys: lab.Keys{"health": "{http: /healthz, rise: 1}", "drain_deadline": "7m"},
			}
			applied := s.writeFile("applied.yaml", s.ServicesYAML(web, added))
			s.run(0, "apply", "--wait", applied)
			s.awaitServing()
			conn := s.dial(site.TCP, otherVIP, 0)

			s.Conductor.Kill()
			s.must(harm(filepath.Join(s.Conductor.StateDir(), "conductor.json")))
			s.startConductor()
			s.ready()
			if !s.hasAdded() {
				t.Fatal("the applied service is gone")
			}
			s.must(conn.Exchange(s.ctx(), 100))
			// Health checks and deadlines are in no table, and must come back too.
			if plan := s.run(0, "plan", "--json", applied).Stdout; decode[api.Outcome](t, plan).Changed {
				t.Errorf("the adopted intent differs from the applied file: %s", plan)
			}

			s.must(s.Conductor.Stop(s.ctx()))
			s.startConductor()
			if s.ready(); !s.hasAdded() {
				t.Error("the applied service is gone after a second restart")
			}
		})
	}
}

func TestApplyOnAFullDiskLastsOrFails(t *testing.T) {
	t.Parallel()
	s := newSite(t, lab.Options{})
	dir := s.Conductor.StateDir()
	s.must(os.Mkdir(dir, 0o700), s.WriteServices(absentBackends("web", lab.VIP4)))
	// The mount is in the conductor's own namespace.
	s.exec(s.Conductor, "mount", "-t", "tmpfs", "-o", "size=256k,mode=700", "tmpfs", dir)
	s.startConductor()
	s.exec(s.Conductor, "sh", "-c", `! head -c 1M /dev/zero >"$0/filler"`, dir)

	applied := s.writeFile("applied.yaml", s.ServicesYAML(absentBackends("web", lab.VIP4), absentBackends("added", otherVIP)))
	result := s.fairlead("apply", applied)
	succeeded := result.Status == 0
	if !succeeded {
		s.must(contains("the failure", result.Stderr, "no space left"))
	}
	if has := s.hasAdded(); has != succeeded {
		t.Errorf("apply gave status %d, and the service exists: %t", result.Status, has)
	}
	s.Conductor.Kill()
	s.exec(s.Conductor, "rm", filepath.Join(dir, "filler"))
	s.startConductor()
	if has := s.hasAdded(); has != succeeded {
		t.Errorf("apply gave status %d, and after a restart the service exists: %t", result.Status, has)
	}
}

func TestAgentOfAnotherSiteIsRefusedByName(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct{ ours, theirs string }{"unnamed sites": {}, "named sites": {"east", "west"}} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			other := loneConductor(t, lab.Keys{"site": c.theirs})
			for i := range 20 {
				other.run(0, "filter", "add", fmt.Sprint("theirs", i), "--protocol", "udp")
			}
			s := loneConductor(t, lab.Keys{"site": c.ours})
			key := s.snapshot().Key
			stranger := s.addBackends("stranger")[0]
			s.must(os.Mkdir(stranger.StateDir(), 0o700))
			s.writeFile("stranger/snapshot.json", other.encodedSnapshot())

			s.must(s.Conductor.Stop(s.ctx()))
			s.startConductor()
			s.must(stranger.Start(s.ctx()))
			s.await(func() error {
				if now := s.snapshot(); now.Key != key || len(now.Filter) > 0 {
					t.Fatal("the other site's snapshot was adopted")
				}
				warnings := s.status().Warnings
				if !slices.ContainsFunc(warnings, func(w string) bool { return contains("", w, "stranger", "site") == nil }) {
					return fmt.Errorf("no warning says that stranger is of another site: %q", warnings)
				}
				return nil
			})
			if s.snapshot().Key != key {
				t.Error("the other site's key was adopted")
			}
		})
	}
}

func TestStageAndDrainFollowARenamedService(t *testing.T) {
	t.Parallel()
	s := loneConductor(t, nil)
	s.run(0, "stage", "web", "standby")
	s.run(0, "drain", "a", "--service", "web")
	s.apply(absentBackends("www", lab.VIP4))

	status := s.status()
	www := status.Services[0]
	if www.Name != "www" || www.Stage != site.Standby {
		t.Errorf("service %s is %s, want www in standby", www.Name, www.Stage)
	}
	for _, b := range www.Backends {
		if b.Name == "a" && (b.Weight > 0 || b.Share > 0) {
			t.Errorf("the drained backend has weight %d and %.0f%% of the table", b.Weight, 100*b.Share)
		}
	}
	if len(status.Drains) != 1 || status.Drains[0].Service != "www" {
		t.Fatalf("the drains are %+v, want one in www", status.Drains)
	}
	s.run(0, "undrain", "a", "--service", "www")
	s.awaitServing()
}

func TestEachAddressOfABackendHasItsOwnVerdict(t *testing.T) {
	t.Parallel()
	s := newSite(t, lab.Options{})
	s.addBalancers("lb")
	backends := s.addBackends("a", "b")
	a, b := backends[0], backends[1]
	notUp := s.add(lab.HostSpec{Name: "not-up"})
	web := lab.Service{Name: "web", Keys: lab.Keys{"health": quickHealth}}
	s.start(web)
	conn := s.dialTo(a, lab.VIP4)

	web.Keys["backends"] = fmt.Sprintf("[{name: a, address: %v}, {name: b, address: %v}]", notUp.IPv4, b.IPv4)
	s.apply(web)
	at := func(address netip.Addr) api.BackendStatus {
		for _, b := range s.status().Services[0].Backends {
			if b.Address == address {
				return b
			}
		}
		return api.BackendStatus{}
	}
	s.await(func() error {
		if fresh := at(notUp.IPv4); fresh.State != api.Down || fresh.Cause == "" {
			return fmt.Errorf("the new address has not failed its check: %+v", fresh)
		}
		return s.Ready(t.Context())
	})
	if old := at(a.IPv4); old.Name == "" || old.State == api.Down || (old.Health != "" && old.Health != site.Up) {
		t.Errorf("the old address, which is healthy and holds a connection, is shown as %+v", old)
	}
	s.must(conn.Exchange(s.ctx(), 100))
}

func TestFailedDrainHasNoEffectOrSaysThatItMay(t *testing.T) {
	t.Parallel()
	s := loneConductor(t, nil)
	s.must(s.Conductor.Signal(syscall.SIGSTOP))
	failure := s.run(1, "drain", "a").Stderr
	s.must(s.Conductor.Signal(syscall.SIGCONT))
	// The drain is ahead of these changes in the conductor's queue.
	s.run(0, "stage", "web", "standby")
	s.run(0, "stage", "web", "live")
	if drains := s.status().Drains; len(drains) > 0 && !regexp.MustCompile(`\b(may|might)\b`).MatchString(failure) {
		t.Errorf("the drain took effect, and its command said only: %s", failure)
	}
}

func TestTunnelSourcesThatLeaveOutTheBalancersAreRefused(t *testing.T) {
	t.Parallel()
	s := newSite(t, lab.Options{})
	s.addBalancers("lb1", "lb2")
	s.addBackends("a")
	web := lab.Service{Name: "web"}
	s.start(web)

	s.ServicesKeys = lab.Keys{"tunnel": `{sources: [198.51.101.0/26, "2001:db8:110::/64"]}`}
	s.must(s.WriteServices(web))
	if plan := s.fairlead("plan", "--json", s.ServicesFile()).Stdout; decode[api.Outcome](t, plan).Hitless {
		t.Errorf("the plan says hitless: %s", plan)
	}
	refusal := s.run(3, "apply", s.ServicesFile())
	s.must(contains("the refusal", refusal.Stdout+refusal.Stderr, "lb1", "lb2"))
	s.ready()
	s.sample(10)
}

// IPVS's entries keep connections on a backend that the table no longer leads to. XDP and other balancers lack them.
func TestGuestLosingIPVSEntriesIsStatedAsARisk(t *testing.T) {
	guest.Need(t)
	s := newSite(t, emulated("1m"))
	balancers := s.addBalancers("lb1", "lb2")
	balancers[0].Keys = lab.Keys{"repair_interval": "3s"} // each pass counts IPVS's entries
	for _, name := range []string{"a", "b"} {
		s.add(lab.HostSpec{Name: name, Roles: []site.Role{site.RoleBackend}, Stock: true})
	}
	web := lab.Service{Name: "web", VIPs: []netip.Addr{lab.VIP4}, Engine: site.IPVS, Keys: lab.Keys{"health": "none"}}
	s.start(web)
	s.steer(balancers[0])
	s.drainBackend(s.Host("a"))
	const connections = 40
	traffic := s.traffic(lab.Load{VIPs: web.VIPs, Idle: connections})
	s.run(0, "undrain", "a")
	s.awaitServing()
	s.await(func() error {
		for _, b := range s.status().Services[0].Backends {
			if b.Name == "b" && b.Connections >= connections {
				return nil
			}
		}
		return errors.New("lb1 has not reported its entries")
	})
	s.must(traffic.Check().Err())

	web.Engine = site.XDP
	s.must(s.WriteServices(web))
	if plan := s.fairlead("plan", "--json", s.ServicesFile()).Stdout; decode[api.Outcome](t, plan).Hitless {
		t.Errorf("the plan to leave IPVS says hitless: %s", plan)
	}
	drain := s.fairlead("drain", "lb1")
	if said := strings.ToLower(drain.Stdout + drain.Stderr); !regexp.MustCompile(`risk|break|reset|not hitless`).MatchString(said) {
		t.Errorf("the balancer's drain states no risk: %s", said)
	}
}
