package e2e

import (
	"errors"
	"fmt"
	"strings"
	"testing"
	"time"

	"fairlead/internal/consul/consultest"
	"fairlead/internal/lab"
)

// consulSite is a site with two conductors. Its Conductor is the one that the helpers ask.
type consulSite struct {
	*testSite
	first, second *lab.Host
	// consul is the agent that every daemon uses, through the proxy.
	consul *consultest.Agent
	proxy  *consultest.Proxy
}

// newConsulSite returns a site whose Consul agent has these settings, and is not started yet. The keys are the
// conductors', under "consul".
func newConsulSite(t *testing.T, settings consultest.Settings, keys ...string) *consulSite {
	t.Helper()
	// The router's own address is known before any host is.
	const address = "198.51.100.1:8600"
	s := &consulSite{testSite: newSite(t, lab.Options{
		AgentKeys:     lab.Keys{"conductor": "", "consul": address, "sync_timeout": "1s"},
		ConductorKeys: lab.Keys{"consul": "{" + strings.Join(append(keys, "address: "+address), ", ") + "}"},
	})}
	s.first, s.second = s.Conductor, s.add(lab.HostSpec{Name: "second"})
	s.consul = s.consulOn(s.add(lab.HostSpec{Name: "consul"}), settings)
	listener, err := s.Router.Listen("tcp", address)
	s.must(err)
	s.proxy = s.consul.Proxy(listener)
	return s
}

func (s *testSite) consulOn(h *lab.Host, settings consultest.Settings) *consultest.Agent {
	s.t.Helper()
	return consultest.New(s.t, h.Namespace, h.Name, h.IPv4, settings)
}

// consulClient is the settings of a Consul agent that is no server.
func consulClient(join ...string) consultest.Settings {
	return consultest.Settings{
		"server": "false", "bootstrap_expect": "0", "retry_interval": `"1s"`, "retry_join": `["` + strings.Join(join, `", "`) + `"]`,
	}
}

// startStandby starts a second conductor, and waits until it relays to the active one.
func (s *consulSite) startStandby(h *lab.Host) {
	s.t.Helper()
	active := s.Conductor
	s.Conductor = h // the lab makes a conductor of that host alone
	s.must(h.Start(s.ctx()))
	s.ready()
	s.Conductor = active
}

// awaitActive waits until a conductor holds the lock and answers, and makes it the one that the helpers ask.
func (s *consulSite) awaitActive(h *lab.Host) {
	s.t.Helper()
	s.Conductor = h
	s.await(func() error {
		lock, _, err := s.consul.API.KV().Get("fairlead/leader", nil)
		if err != nil || lock == nil || lock.Session == "" || string(lock.Value) != "http://"+s.ConductorAddress().String() {
			return errors.Join(fmt.Errorf("%s does not hold the lock", h.Name), err)
		}
		_, err = h.Status(s.ctx())
		return err
	})
}

// change runs a command, from a host that knows only of Consul, until it works. It returns when that was, once every
// agent has the new snapshot.
func (s *consulSite) change(args ...string) time.Time {
	s.t.Helper()
	before := s.snapshot().Sequence
	args = append(args, "--consul", s.proxy.URL, "--token-file", "token")
	s.await(func() error { return s.Host("consul").Fairlead(s.ctx(), args...).Err() })
	done := time.Now()
	s.ready()
	if after := s.snapshot().Sequence; after <= before {
		s.t.Fatalf("%q took the snapshot from %d to %d", args, before, after)
	}
	return done
}

// wantDraining checks that a backend is still drained, and still has the previous slots that its connections need.
func (s *consulSite) wantDraining(h *lab.Host) {
	s.t.Helper()
	svc := s.snapshot().Service("web")
	_, previous := svc.Columns()
	for _, index := range previous {
		if int(index) < len(svc.Backends) && svc.Backends[index].Name == h.Name && svc.Backends[index].Weight == 0 {
			return
		}
	}
	s.t.Fatalf("%s is not drained, or is in no previous slot: %+v", h.Name, svc.Backends)
}
