package e2e

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"fairlead/internal/lab"
	"fairlead/internal/lab/guest"
	"fairlead/internal/site"
	"fairlead/internal/snapshot"
)

// awaitHandOver waits until IPVS on these balancers has only one table for each family of each service, so that only
// the second hop can carry the connections of a drained backend.
func (s *testSite) awaitHandOver(balancers ...*lab.Host) {
	s.t.Helper()
	s.await(func() error {
		if phase := s.snapshot().Service("web").Change.Phase; phase != snapshot.HandedOver {
			return fmt.Errorf("the change of web is in phase %q", phase)
		}
		return s.Ready(s.t.Context())
	})
	for _, h := range balancers {
		if tables, want := strings.Count(s.exec(h, "ipvsadm", "-Ln"), "FWM"), 2*len(s.snapshot().Services); tables != want {
			s.t.Fatalf("%s has %d IPVS tables, want %d", h, tables, want)
		}
	}
}

func TestGuestSecondHopBehindIPVS(t *testing.T) {
	guest.Need(t)
	s := newSite(t, emulated("10m"))
	onlyIPVS, hybrid := []site.Engine{site.IPVS}, []site.Role{site.RoleBalancer, site.RoleBackend}
	lb := s.add(lab.HostSpec{Name: "lb", Roles: hybrid[:1], Engines: onlyIPVS})
	hosts := []*lab.Host{
		s.add(lab.HostSpec{Name: "h4", Roles: hybrid, Engines: onlyIPVS}),
		s.add(lab.HostSpec{Name: "h6", Roles: hybrid, Engines: onlyIPVS}),
	}
	backends := mixedBackends(hosts...)
	stream := streamService(lab.Keys{"backends": backends, "udp": "datagram"})
	stream.Engine = site.IPVS
	s.start(lab.Service{Name: "web", Engine: site.IPVS, Keys: lab.Keys{"backends": backends, "health": "none"}}, stream)
	load := lab.Load{Busy: 4, Idle: 56, Size: 4000, Interval: time.Second, NewEvery: time.Second}

	t.Run("a host that is balancer and backend delivers each packet once", func(t *testing.T) {
		s := s.on(t)
		packets := s.packetStream()
		for _, h := range hosts {
			s.steer(h)
			packets.flow()
		}
		packets.finish()
	})

	t.Run("it takes the second hop from itself and to itself", func(t *testing.T) {
		s := s.on(t)
		s.steer(hosts...)
		traffic := s.traffic(load)
		s.run(0, "drain", "h6", "--role", "backend", "--service", "web")
		s.awaitHandOver(hosts...)
		// The buckets are now (h4, h6) and (h4, none), and each host gets to balance every connection.
		for _, h := range hosts {
			s.steer(h)
			s.must(traffic.Check().Err())
		}
		report := traffic.Finish()
		s.must(report.Err(), atLeast("connections on h4", report.ByBackend["h4"], 1), atLeast("connections on h6", report.ByBackend["h6"], 1))
		s.run(0, "undrain", "h6", "--role", "backend", "--service", "web")
		s.awaitServing()
	})

	t.Run("a drain outlasts the balancer that saw the SYNs", func(t *testing.T) {
		s := s.on(t)
		s.steer(lb)
		traffic := s.traffic(load)
		s.run(0, "drain", "h4", "--role", "backend", "--service", "web")
		s.awaitHandOver(lb)
		s.must(traffic.Check().Err(), lb.Crash())
		for _, h := range hosts {
			s.steer(h)
			s.must(traffic.Check().Err())
		}
		report := traffic.Finish()
		s.must(report.Err(), atLeast("connections on h4", report.ByBackend["h4"], 1))
	})
}

func TestGuestOneHostOnIPVSPassesItsOwnHealthCheck(t *testing.T) {
	guest.Need(t)
	s := newSite(t, lab.Options{Standalone: true})
	solo := s.add(lab.HostSpec{Name: "solo", Roles: []site.Role{site.RoleBalancer, site.RoleBackend}, Engines: []site.Engine{site.IPVS}})
	s.start(lab.Service{Name: "web", Engine: site.IPVS, Keys: lab.Keys{"health": patientHealth}})
	s.await(func() error {
		if b := s.status().Services[0].Backends[0]; b.Health != site.Up {
			return fmt.Errorf("%s is %q: %s", solo, b.Health, b.Cause)
		}
		return nil
	})
	s.sample(4)
}
