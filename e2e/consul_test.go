package e2e

import (
	"bytes"
	"errors"
	"fmt"
	"maps"
	"net/http"
	"net/http/httptest"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"fairlead/internal/consul/consultest"
	"fairlead/internal/lab"
	"fairlead/internal/snapshot"
)

// startDraining starts a site under traffic, with a standby, and returns a backend whose connections need the second hop.
func (s *consulSite) startDraining() (*lab.Traffic, *lab.Host) {
	s.t.Helper()
	s.addBalancers("lb1", "lb2")
	drained := s.addBackends("a", "b")[0]
	// The second service is there to be changed.
	s.start(lab.Service{Name: "web", Keys: adaptive()}, lab.Service{Name: "spare", VIPs: []netip.Addr{otherVIP}})
	s.startStandby(s.second)
	traffic := s.traffic(lab.Load{Busy: 10, Idle: 40, Interval: 250 * time.Millisecond, NewEvery: 250 * time.Millisecond})
	s.must(atLeast("connections on a", traffic.Report().ByBackend[drained.Name], 1))
	s.change("drain", drained.Name, "--service", "web")
	s.awaitDrained(drained)
	return traffic, drained
}

func (s *consulSite) awaitDrained(h *lab.Host) {
	s.t.Helper()
	s.await(func() error {
		svc := s.snapshot().Service("web")
		current, _ := svc.Columns()
		if slices.ContainsFunc(current, func(i uint16) bool { return svc.Backends[i].Name == h.Name }) {
			return fmt.Errorf("%s still takes new connections", h.Name)
		}
		return s.Ready(s.t.Context())
	})
}

func TestConnectionsOutliveConductorsAndConsul(t *testing.T) {
	t.Parallel()
	// The hosts are numbered in the order in which they are added, after two conductors and the agent.
	addresses := []string{"198.51.100.5", "198.51.100.6", "198.51.100.7"}
	s := newConsulSite(t, consulClient(addresses...))
	servers := map[string]*consultest.Agent{}
	for _, h := range s.addAll([]string{"consul1", "consul2", "consul3"}) {
		settings := consulClient(addresses...)
		maps.Copy(settings, consultest.Settings{"server": "true", "bootstrap_expect": "3", "performance": `{"raft_multiplier": 2}`})
		servers[h.IPv4.String()+":8300"] = s.consulOn(h, settings)
	}
	all := append(slices.Collect(maps.Values(servers)), s.consul)
	startConsul := func() {
		for _, agent := range all {
			agent.Start()
		}
		s.consul.Await()
	}
	startConsul()
	traffic, drained := s.startDraining()

	// The limits leave room for a busy machine, yet a lock delay or a lock that is not given up would exceed them.
	takeOver := func(what string, end func(), successor *lab.Host, stage string, limit time.Duration) {
		t.Helper()
		start := time.Now()
		end()
		s.awaitActive(successor)
		took := s.change("stage", "spare", stage).Sub(start)
		if t.Logf("a standby published %v after %s", took.Round(time.Millisecond), what); took > limit {
			t.Errorf("that should take at most %v", limit)
		}
		s.wantDraining(drained)
		s.must(traffic.Check().Err())
	}
	takeOver("a kill", s.first.Kill, s.second, "standby", 31*time.Second)
	s.startStandby(s.first)
	takeOver("a clean stop", func() { s.must(s.second.Stop(s.ctx())) }, s.first, "live", 15*time.Second)

	s.await(func() error {
		leader, err := s.consul.API.Status().Leader()
		if servers[leader] == nil {
			return errors.Join(errors.New("there is no leader of Consul"), err)
		}
		servers[leader].Kill()
		return nil
	})
	s.consul.Await()
	s.awaitActive(s.first)
	s.change("stage", "spare", "standby")
	s.must(traffic.Check().Err())

	for _, agent := range all {
		agent.Kill()
	}
	lb := s.Host("lb1")
	s.reboot(lb)
	s.steer(lb)
	s.must(traffic.Check().Err())
	s.awaitLog(s.first, "no longer active")
	result := lb.Fairlead(s.ctx(), "status", "--conductor", lb.StateDir())
	s.must(contains("the agent's status", result.Stdout, " old: ", "one agent's view", "in Consul at"))

	startConsul()
	s.awaitActive(s.first)
	s.change("stage", "spare", "live")
	s.wantDraining(drained)
	s.wantStatus(lb.Fairlead(s.ctx(), "undrain", drained.Name, "--service", "web", "--conductor", lb.StateDir()), 0)
	s.awaitServing()
	report := traffic.Finish()
	s.must(report.Err())
	t.Logf("%d long-lived connections and %d short ones: %d broken, %d refused", len(report.Conns), report.Opened, report.Broken, report.Refused)
}

// reboot restarts a balancer with nothing in its kernel, and waits until it announces.
func (s *consulSite) reboot(lb *lab.Host) {
	s.t.Helper()
	balancers := s.nextHops(lab.VIP4)
	others := slices.DeleteFunc(slices.Clone(balancers), func(h *lab.Host) bool { return h == lb })
	s.must(lb.Stop(s.ctx()))
	for _, vip := range bothVIPs {
		s.awaitRoute(vip, others...)
	}
	path := filepath.Join(lb.StateDir(), "snapshot.json")
	stored, err := os.ReadFile(path)
	s.must(err, lb.Fairlead(s.ctx(), "cleanup", "--state", lb.StateDir()).Err(), os.WriteFile(path, stored, 0o600), lb.Start(s.ctx()))
	for _, vip := range bothVIPs {
		s.awaitRoute(vip, balancers...)
	}
}

func TestSlotsSurviveAPausedConductorAndTheLossOfConsulsData(t *testing.T) {
	t.Parallel()
	s := newConsulSite(t, nil)
	s.consul.Start()
	s.consul.Await()
	traffic, drained := s.startDraining()

	s.awaitActive(s.first)
	s.must(s.first.Signal(syscall.SIGSTOP))
	s.awaitActive(s.second)
	s.change("stage", "spare", "standby")
	origin := s.snapshot().Origin
	s.must(s.first.Signal(syscall.SIGCONT))
	s.awaitLog(s.first, "no longer active")
	s.Conductor = s.first // it relays now
	s.ready()
	if now := s.snapshot(); now.Origin != origin || now.Service("spare").Stage != "standby" {
		t.Errorf("the resumed conductor undid its successor's work: snapshot %+v, %s", now.ID, now.Reason)
	}
	s.wantDraining(drained)
	s.must(traffic.Check().Err())

	// Only the agents know of the drain now.
	before := s.snapshot().Sequence
	s.second.Kill()
	s.consul.Wipe()
	s.consul.Start()
	s.awaitActive(s.first)
	s.await(func() error { return atLeast("snapshots", int(s.snapshot().Sequence), int(before)+1) })
	s.ready()
	s.wantDraining(drained)
	s.must(traffic.Finish().Err())
}

func allCritical(w http.ResponseWriter, r *http.Request, consul http.Handler) {
	if !strings.HasPrefix(r.URL.Path, "/v1/health/") {
		consul.ServeHTTP(w, r)
		return
	}
	r.Header.Del("Accept-Encoding")
	r.URL.RawQuery = ""
	answer := httptest.NewRecorder()
	consul.ServeHTTP(answer, r)
	body := bytes.ReplaceAll(answer.Body.Bytes(), []byte(`"passing"`), []byte(`"critical"`))
	consultest.Answer(answer.Code, string(body))(w, r, nil)
}

func TestBackendsFollowConsulsCatalogButNotItsBlips(t *testing.T) {
	t.Parallel()
	s := newConsulSite(t, nil, "catalog_grace: 10m", "session_ttl: 1m")
	s.consul.Start()
	s.addBalancers("lb1")
	agents := map[string]*consultest.Agent{}
	for _, h := range s.addBackends("a", "b") {
		settings := consulClient(s.Host("consul").IPv4.String())
		settings["service"] = fmt.Sprintf(`{"name": "www", "check": {"http": "http://127.0.0.1:%d/healthz", "interval": "1s", "timeout": "1m"}}`, lab.HTTPPort)
		// A busy machine must not make a node look dead.
		settings["gossip_lan"] = `{"suspicion_mult": 30}`
		agents[h.Name] = s.consulOn(h, settings)
		agents[h.Name].Start()
	}
	s.consul.Await()
	s.start(lab.Service{Name: "web", Keys: lab.Keys{"backends": "", "consul": "www", "health": "none"}})
	awaitBackends := func(want string) {
		t.Helper()
		s.await(func() error {
			svc := s.snapshot().Service("web")
			var got []string
			for _, b := range svc.Backends {
				got = append(got, fmt.Sprintf("%s:%d:%s", b.Name, b.Weight, map[bool]string{false: "up", true: "down"}[b.Down]))
			}
			if strings.Join(got, " ") != want || svc.Change != (snapshot.Change{}) {
				return fmt.Errorf("the backends are %q with the change %+v; want %q", got, svc.Change, want)
			}
			return s.Ready(t.Context())
		})
	}
	awaitBackends("a:1:up b:1:up")
	if served := s.sample(40); len(served) != 2 {
		t.Errorf("connections went to %v", served)
	}

	steady := s.snapshot().ID
	awaitPassing := func(want int) {
		t.Helper()
		s.await(func() error {
			entries, _, err := s.consul.API.Health().Service("www", "", true, nil)
			if err == nil && len(entries) != want {
				err = fmt.Errorf("%d instances pass, want %d", len(entries), want)
			}
			return err
		})
	}
	agents["a"].Stop()
	awaitPassing(1)
	agents["a"].Start()
	awaitPassing(2)
	for _, fault := range []consultest.Fault{consultest.Answer(http.StatusOK, "[]"), consultest.Answer(http.StatusNotFound, ""), allCritical} {
		s.proxy.Set(fault)
		time.Sleep(2 * time.Second) // the length of the fault
	}
	s.proxy.Set(nil)
	s.ready()
	if now := s.snapshot(); now.ID != steady {
		t.Fatalf("the blips led to snapshot %d: %s", now.Sequence, now.Reason)
	}

	s.Host("a").Server.SetHealthy(false)
	awaitBackends("a:1:down b:1:up")
	if served := s.sample(20); served["a"] > 0 {
		t.Errorf("connections went to %v", served)
	}
	// A successor does not take a backend for healthy before it has asked.
	steady = s.snapshot().ID
	s.startStandby(s.second)
	s.must(s.first.Stop(s.ctx()))
	s.awaitActive(s.second)
	s.ready()
	if now := s.snapshot(); now.ID != steady {
		t.Errorf("the change of conductors led to snapshot %d: %s", now.Sequence, now.Reason)
	}

	s.Host("a").Server.SetHealthy(true)
	awaitBackends("a:1:up b:1:up")
	s.must(agents["b"].API.Agent().EnableServiceMaintenance("www", "new disks"))
	awaitBackends("a:1:up b:0:up")
}

func TestAConductorWithoutConsulRefusesBackendsFromItsCatalog(t *testing.T) {
	t.Parallel()
	s := newSite(t, lab.Options{})
	s.start(unchecked)
	s.must(s.WriteServices(lab.Service{Name: "web", Keys: lab.Keys{"backends": "", "consul": "www"}}))
	for _, command := range [][]string{{"plan"}, {"apply", "--force"}} {
		s.must(contains("the refusal", s.run(1, append(command, s.ServicesFile())...).Stderr, "the conductor has none"))
	}
}
