package e2e

import (
	"fmt"
	"math"
	"slices"
	"strings"
	"testing"

	"fairlead/internal/api"
	"fairlead/internal/decide"
	"fairlead/internal/lab"
	"fairlead/internal/site"
	"fairlead/internal/snapshot"
)

func TestOperatorsCommands(t *testing.T) {
	t.Parallel()
	s := newSite(t, lab.Options{})
	lb, backends := s.addBalancers("lb1")[0], s.addBackends("a", "b", "c", "d")
	web := lab.Service{Name: "web", Backends: backends[:3], Keys: adaptive()}
	s.start(web)
	traffic := s.traffic(lab.Load{Idle: 60})
	file := func(services ...lab.Service) string { return s.writeFile("next.yaml", s.ServicesYAML(services...)) }
	step := func(name string, f func(s *testSite)) { t.Run(name, func(t *testing.T) { f(s.on(t)) }) }

	step("status", func(s *testSite) {
		status := decode[api.Status](s.t, s.run(0, "status", "--json").Stdout)
		if len(status.Agents) != 5 || len(status.Services) != 1 || len(status.Services[0].Backends) != 3 || len(status.Warnings) > 0 {
			s.t.Errorf("%+v", status)
		}
		s.must(contains("status", s.run(0, "status").Stdout, "web", lab.VIP4.String(), backends[0].IPv4.String(), "lb1"))
		// On any host, the agent passes commands on.
		relayed := lb.Fairlead(s.ctx(), "status", "--conductor", lb.StateDir())
		s.must(relayed.Err(), contains("status on a balancer", relayed.Stdout, backends[0].IPv4.String()))
		s.wantStatus(lb.Fairlead(s.ctx(), "status", "--conductor", "/nowhere/api.sock"), 1)
		s.run(2, "status", "extra")
	})

	step("lookup names the backend that answered", func(s *testSite) {
		for _, conn := range traffic.Report().Conns[:4] {
			to := decode[snapshot.Destination](s.t, s.run(0, "lookup", "--json", conn.Flow.Client.String(), conn.Flow.VIP.String()).Stdout)
			if to.Service != "web" || to.Current != conn.Backend {
				s.t.Errorf("%v is on %s, and lookup says %+v", conn.Flow, conn.Backend, to)
			}
		}
		s.run(1, "lookup", "203.0.113.2:4000", "192.0.2.99:80")
		s.run(2, "lookup", "203.0.113.2")
	})

	step("the same file changes nothing", func(s *testSite) {
		for _, command := range []string{"plan", "apply"} {
			if decode[decide.Plan](s.t, s.run(0, command, "--json", file(web)).Stdout).Changed {
				s.t.Errorf("%s says that it changes something", command)
			}
		}
	})

	step("guards refuse", func(s *testSite) {
		overUDP := web
		overUDP.Protocol = site.UDP
		s.must(contains("the plan", s.fairlead("plan", file(overUDP)).Stdout, "cannot be hitless"))
		s.run(3, "apply", file(overUDP))
		s.run(3, "apply", file())
		s.run(3, "apply", file(lab.Service{Name: "web", Backends: backends[:1], Keys: adaptive()}))
		s.run(3, "drain", "lb1")
		s.run(1, "drain", "nobody")
		s.run(1, "apply", s.writeFile("next.yaml", "services: [{name: web}]\n"))
		s.run(2, "apply")
		if now := s.snapshot(); len(now.Services) != 1 || now.Services[0].Protocol != site.TCP || len(now.Services[0].Backends) != 3 || len(now.Overrides.Drains) > 0 {
			s.t.Errorf("a refused command changed the site: %s", now.Reason)
		}
	})

	web.Backends = backends
	step("plan says what apply then does", func(s *testSite) {
		plan := decode[decide.Plan](s.t, s.run(0, "plan", "--json", file(web)).Stdout)
		if !plan.Changed || !plan.Hitless || len(plan.Services) != 1 || math.Abs(plan.Services[0].Moved-0.25) > 0.02 {
			s.t.Errorf("adding a fourth backend: %+v", plan)
		}
		if served := s.sample(60); served["d"] > 0 {
			s.t.Errorf("after a mere plan, connections go to %v", served)
		}
		if !decode[decide.Plan](s.t, s.run(0, "apply", "--wait", "--json", file(web)).Stdout).Changed {
			s.t.Error("apply says that it changed nothing")
		}
		s.must(atLeast("connections on the new backend", s.sample(100)["d"], 1), traffic.Check().Err())
	})

	step("a drain keeps the last backend, and ends at its deadline", func(s *testSite) {
		s.run(0, "drain", "d")
		s.awaitOut(backends[3])
		s.must(traffic.Check().Err())
		s.run(4, "drain", "a", "--wait", "--deadline", "1s")
		s.run(0, "drain", "b")
		s.must(contains("the refusal", s.run(3, "drain", "c").Stderr, "web"))
		s.run(0, "drain", "c", "--force")
	})
}

func TestBadServicesFilesAreRefusedAndTheOldOneServes(t *testing.T) {
	t.Parallel()
	s := newSite(t, lab.Options{})
	s.addBalancers("lb1")
	s.addBackends("a", "b")
	web := lab.Service{Name: "web", Weights: map[string]int{"b": 7}}
	s.start(web)
	traffic, routes, before := s.traffic(lab.Load{Busy: 10}), s.watchRoutes(), s.snapshot()
	good := s.ServicesYAML(web)
	lines := strings.Split(good, "\n")
	place := func(text string) string {
		return fmt.Sprintf("services.yaml:%d:", 1+slices.IndexFunc(lines, func(line string) bool { return strings.Contains(line, text) }))
	}
	type edit struct {
		text  string
		wants []string
	}
	replace := func(old, with, want string) edit {
		return edit{strings.Replace(good, old, with, 1), []string{place(old), want}}
	}

	for name, bad := range map[string]edit{
		"address":      replace(lab.VIP4.String(), "192.0.2.300", "192.0.2.300"),
		"host bits":    replace(lab.VIP4.String(), "203.0.113.200/28", "203.0.113.200/28"),
		"port":         replace(`"80"`, "80x", "80x"),
		"weight":       replace("weight: 7", "weight: -1", "-1"),
		"unknown key":  replace("protocol:", "protcol:", `did you mean "protocol"`),
		"repeated key": replace("protocol: tcp", "engine: xdp", "engine"),
		"empty":        {"", []string{"services.yaml", "empty"}},
		"half-written": {strings.Split(good, "weight")[0], []string{"services.yaml:"}},
	} {
		t.Run(name, func(t *testing.T) {
			s := s.on(t)
			s.must(contains("apply's error", s.run(1, "apply", s.writeFile("services.yaml", bad.text)).Stderr, bad.wants...))
			s.must(s.reload())
			s.await(func() error { return contains("status", strings.Join(s.status().Warnings, "\n"), bad.wants...) })

			s.must(s.WriteServices(web), s.reload())
			s.await(func() error {
				if warnings := s.status().Warnings; len(warnings) > 0 {
					return fmt.Errorf("with the good file back, status warns: %q", warnings)
				}
				return nil
			})
		})
	}

	// Nor does a bad file keep the conductor from starting again.
	s.writeFile("services.yaml", "")
	s.must(s.Conductor.Stop(s.ctx()), s.Conductor.Start(s.ctx()))
	s.awaitServing()
	if after := s.snapshot(); !slices.Equal(after.Services[0].Current, before.Services[0].Current) {
		t.Errorf("the table changed: %s", after.Reason)
	}
	s.must(traffic.Finish().Err(), routes.Quiet(s.ctx(), bothVIPs...))
}
