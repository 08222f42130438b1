package e2e

import (
	"net"
	"net/netip"
	"strings"
	"testing"
	"time"

	"fairlead/internal/lab"
	"fairlead/internal/lab/testlab"
)

func TestServiceMovesFromAnOldBalancerAndBack(t *testing.T) {
	t.Parallel()
	s := newSite(t, lab.Options{})
	old := s.add(lab.HostSpec{Name: "old"})
	balancers := s.addBalancers("lb1", "lb2")
	s.addBackends("a")
	announcer, err := testlab.Announce(s.ctx(), s.Lab, old, otherVIP)
	s.must(err, old.Serve())
	s.start(lab.Service{Name: "bystander"}, lab.Service{Name: "moving", VIPs: []netip.Addr{otherVIP}, Keys: lab.Keys{"stage": "standby"}})
	bystander, routes := s.traffic(lab.Load{Busy: 10, NewEvery: 20 * time.Millisecond}), s.watchRoutes()

	// The old balancer answers by itself, so an answer tells which way a connection went.
	expect := func(byOld, byNew bool, hops ...*lab.Host) {
		t.Helper()
		s.awaitRoute(otherVIP, hops...)
		if served := s.sample(60, otherVIP); (served["old"] > 0) != byOld || (served["a"] > 0) != byNew {
			t.Fatalf("through %v, connections are served by %v", hops, served)
		}
	}
	expect(true, false, old)
	// Standby is programmed, so it can be tried with a static route.
	s.must(testlab.Steer(s.Lab, otherVIP, balancers[1]))
	expect(false, true, old)
	s.must(testlab.Steer(s.Lab, otherVIP))

	s.run(0, "stage", "moving", "canary", "--canary", "lb1")
	expect(true, true, old, balancers[0])
	s.run(0, "stage", "moving", "live")
	expect(true, true, old, balancers[0], balancers[1])
	announcer.Kill()
	expect(false, true, balancers...)

	_, err = testlab.Announce(s.ctx(), s.Lab, old, otherVIP)
	s.must(err)
	s.awaitRoute(otherVIP, old, balancers[0], balancers[1])
	s.run(0, "stage", "moving", "standby")
	expect(true, false, old)

	s.must(bystander.Finish().Err(), routes.Quiet(s.ctx(), bothVIPs...))
	s.run(2, "stage", "moving", "sideways")
	s.run(1, "stage", "missing", "live")
}

func TestStandbyVIPIsLeftToItsHolderOnTheSubnet(t *testing.T) {
	t.Parallel()
	s := newSite(t, lab.Options{})
	// Being a backend too, the host has the VIPs as addresses of its own.
	host := s.addHybrids("host")[0]
	old := s.add(lab.HostSpec{Name: "old", Beside: host})
	vips := []netip.Addr{old.IPv4, old.IPv6}
	s.must(old.Serve())
	s.start(lab.Service{Name: "moving", VIPs: vips, Keys: lab.Keys{"stage": "standby"}})
	forget := func() {
		_, err := s.Router.Run(s.ctx(), "ip", "neighbour", "flush", "to", old.IPv4.String())
		s.must(err)
		_, err = s.Router.Run(s.ctx(), "ip", "neighbour", "flush", "to", old.IPv6.String())
		s.must(err)
	}
	forget()
	if served := s.sample(4, vips...); served["old"] != 4 {
		t.Errorf("the VIPs are served by %v", served)
	}

	// With the holder away, an answer could only be ours.
	s.must(old.Cut())
	forget()
	for _, vip := range vips {
		// The router asks for the VIP's MAC address in order to deliver this.
		_, err := s.listen(s.Client, "udp", "").WriteTo(nil, net.UDPAddrFromAddrPort(netip.AddrPortFrom(vip, lab.EchoPort)))
		s.must(err)
	}
	for _, vip := range vips {
		s.await(func() error {
			entry, err := s.Router.Run(t.Context(), "ip", "neighbour", "show", "to", vip.String())
			if s.must(err); strings.Contains(entry, "lladdr") {
				t.Fatalf("someone answered: %s", entry)
			}
			return contains("the router's entry", entry, "FAILED")
		})
	}
}
