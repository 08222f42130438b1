package e2e

import (
	"fmt"
	"testing"

	"fairlead/internal/lab"
	"fairlead/internal/lab/guest"
	"fairlead/internal/site"
)

func TestGuestSecondHopBehindIPVS(t *testing.T) {
	guest.Need(t)
	s := newSite(t, emulated("10m"))
	onlyIPVS, hybrid := []site.Engine{site.IPVS}, []site.Role{site.Balancer, site.Backend}
	s.add(lab.HostSpec{Name: "lb", Roles: hybrid[:1], Engines: onlyIPVS})
	hosts := []*lab.Host{
		s.add(lab.HostSpec{Name: "h4", Roles: hybrid, Engines: onlyIPVS}),
		s.add(lab.HostSpec{Name: "h6", Roles: hybrid, Engines: onlyIPVS}),
	}
	backends := mixedBackends(hosts...)
	stream := streamService(lab.Keys{"backends": backends, "udp": "datagram"})
	stream.Engine = site.IPVS
	s.start(lab.Service{Name: "web", Engine: site.IPVS, Keys: lab.Keys{"backends": backends, "health": "none"}}, stream)

	t.Run("a host that is balancer and backend delivers each packet once", func(t *testing.T) {
		s := s.on(t)
		packets := s.packetStream()
		for _, h := range hosts {
			s.steer(h)
			packets.flow()
		}
		packets.finish()
	})
}

func TestGuestOneHostOnIPVSPassesItsOwnHealthCheck(t *testing.T) {
	guest.Need(t)
	s := newSite(t, lab.Options{Standalone: true})
	solo := s.add(lab.HostSpec{Name: "solo", Roles: []site.Role{site.Balancer, site.Backend}, Engines: []site.Engine{site.IPVS}})
	s.start(lab.Service{Name: "web", Engine: site.IPVS, Keys: lab.Keys{"health": patientHealth}})
	s.await(func() error {
		if b := s.status().Services[0].Backends[0]; b.Health != site.Up {
			return fmt.Errorf("%s is %q: %s", solo, b.Health, b.Cause)
		}
		return nil
	})
	s.sample(4)
}
