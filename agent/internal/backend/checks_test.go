package backend

import (
	"fmt"
	"net/netip"
	"testing"
	"time"

	"fairlead/internal/site"
	"fairlead/internal/snapshot"
)

func checkedService(check site.HealthCheck) *snapshot.Service {
	return &snapshot.Service{
		Frontend: site.Frontend{
			Name: "web", Protocol: site.TCP, Ports: []site.PortRange{{First: 80, Last: 81}},
			Addresses: []netip.Prefix{netip.MustParsePrefix("192.0.2.1/32"), netip.MustParsePrefix("192.0.2.2/32"), netip.MustParsePrefix("2001:db8::1/128")},
		},
		Backends: []snapshot.Backend{{Name: "a", Address: netip.MustParseAddr("10.0.0.1"), Weight: 1}}, Check: &check,
	}
}

func TestOnlyAServicesOwnPortIsCheckedOnItsVIPs(t *testing.T) {
	for check, want := range map[site.HealthCheck]string{
		{Probe: site.ProbeHTTP, Port: 80}: "10.0.0.1:80 192.0.2.1 2001:db8::1", {Probe: site.ProbeTCP, Port: 10256}: " 10.0.0.1",
		{Probe: site.ProbeDNS, Port: 80}: " 10.0.0.1", {Tunnel: true}: "",
	} {
		got := ""
		for _, checked := range ownChecks([]*snapshot.Service{checkedService(check)}, "a").Services {
			got = checked.Health.Host
			for _, at := range checked.Backends {
				got += " " + at.Address.String()
			}
		}
		if got != want {
			t.Errorf("%+v: got %q, want %q", check, got, want)
		}
	}
}

func TestACheckThatHasNeverPassedSaysNothingWhereTheHostMayTranslate(t *testing.T) {
	checked := &ownChecks([]*snapshot.Service{checkedService(site.HealthCheck{Probe: site.ProbeTCP, Port: 80})}, "a").Services[0]
	v4, v6 := site.Membership{Service: "web", Backend: checked.Backends[0].Address}, site.Membership{Service: "web", Backend: checked.Backends[1].Address}
	for _, c := range []struct {
		v4             site.HealthState
		proven, hasNAT bool
		want           string
	}{
		{site.Dead, false, true, " false"}, {site.Dead, false, false, "dead true"}, {site.Dead, true, true, "dead false"},
		{site.Failing, true, false, "failing false"}, {site.Up, true, true, "up false"}, {site.Up, true, false, "dead true"},
	} {
		verdicts := map[site.Membership]site.Verdict{v4: {State: c.v4}, v6: {State: site.Dead}}
		v := ownVerdict(checked, verdicts, map[site.Membership]bool{v4: c.proven}, func() bool { return c.hasNAT })
		if got := fmt.Sprint(v.State, " ", v.Unproven); got != c.want {
			t.Errorf("%+v: got %s", c, got)
		}
	}
}

func TestAPortIsGuardedWhileAllVIPsListenAndForAWhileAfter(t *testing.T) {
	svc, now := checkedService(site.HealthCheck{}), time.Unix(1e9, 0)
	var s served
	want := func(l listeners, after time.Duration, ports string) {
		t.Helper()
		now = now.Add(after)
		s, _ = s.next([]*snapshot.Service{svc}, l, now)
		if got := fmt.Sprint(s.ports()["web"]); got != ports {
			t.Errorf("got %s, want %s", got, ports)
		}
	}
	some := listeners{80: {netip.IPv4Unspecified()}, 81: {svc.Addresses[0].Addr(), svc.Addresses[2].Addr()}, 22: {netip.IPv4Unspecified()}}
	want(some, 0, "[{81 true} {80 false}]")
	want(nil, time.Hour, "[{81 true} {80 false}]")
	want(nil, guardTime-time.Second, "[{81 true} {80 false}]")
	want(nil, time.Second, "[]")
	svc.Dark = true
	want(some, 0, "[{81 true} {80 false}]")
	want(nil, 0, "[{81 true} {80 false}]")
	want(nil, darkGuardTime, "[]")
}
