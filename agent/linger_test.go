package agent

import (
	"net/netip"
	"slices"
	"testing"
	"time"

	"fairlead/agent/internal/engine"
	"fairlead/internal/site"
	"fairlead/internal/snapshot"
)

func serviceOn(name string, vips ...string) snapshot.Service {
	svc := snapshot.Service{Frontend: site.Frontend{Name: name}}
	for _, vip := range vips {
		svc.Addresses = append(svc.Addresses, netip.MustParsePrefix(vip))
	}
	return svc
}

func forwarded(t target) (vips []string) {
	for _, svc := range t.desired.Services {
		for _, p := range svc.Addresses {
			vips = append(vips, p.String())
		}
	}
	return vips
}

func TestRemovedVIPIsForwardedUntilAfterItsWithdrawal(t *testing.T) {
	now := time.Now()
	old := &snapshot.Snapshot{Services: []snapshot.Service{serviceOn("web", "192.0.2.0/24")}}
	cut := &snapshot.Snapshot{Services: []snapshot.Service{serviceOn("web", "192.0.2.0/25")}}
	both := []string{"192.0.2.0/25", "192.0.2.128/25"}

	target := target{}.advance(old, now).advance(cut, now)
	if got := forwarded(target.advance(cut, now.Add(time.Hour))); !slices.Equal(got, both) {
		t.Errorf("before the withdrawal it forwards %v", got)
	}
	target = target.withdrawn(now.Add(time.Second))
	if target.due(now) || !target.due(now.Add(time.Second)) {
		t.Error("the VIP is not due exactly at its deadline")
	}
	if got := forwarded(target.advance(cut, now.Add(time.Second))); !slices.Equal(got, both[:1]) {
		t.Errorf("after the deadline it forwards %v", got)
	}
	if got := forwarded(target.advance(old, now)); !slices.Equal(got, []string{"192.0.2.0/24"}) {
		t.Errorf("with the VIP back it forwards %v", got)
	}
}

func TestWhatIsAnnounced(t *testing.T) {
	for name, c := range map[string]struct {
		edit func(*snapshot.Snapshot, *snapshot.Service)
		want bool
	}{
		"live":          {func(*snapshot.Snapshot, *snapshot.Service) {}, true},
		"not forwarded": {func(_ *snapshot.Snapshot, svc *snapshot.Service) { svc.Name = "other" }, false},
		"standby":       {func(_ *snapshot.Snapshot, svc *snapshot.Service) { svc.Stage = site.Standby }, false},
		"canary here": {func(_ *snapshot.Snapshot, svc *snapshot.Service) {
			svc.Stage, svc.Canary = site.Canary, []string{"lb1"}
		}, true},
		"canary elsewhere": {func(_ *snapshot.Snapshot, svc *snapshot.Service) {
			svc.Stage, svc.Canary = site.Canary, []string{"lb2"}
		}, false},
		"down and kept":   {func(_ *snapshot.Snapshot, svc *snapshot.Service) { svc.Dark = true }, true},
		"down, withdrawn": {func(_ *snapshot.Snapshot, svc *snapshot.Service) { svc.Dark, svc.WhenDown = true, site.Withdraw }, false},
		"drained":         {func(s *snapshot.Snapshot, _ *snapshot.Service) { s.Overrides.Drains = []site.Drain{{Host: "lb1"}} }, false},
		"drained as backend": {func(s *snapshot.Snapshot, _ *snapshot.Service) {
			s.Overrides.Drains = []site.Drain{{Host: "lb1", Role: site.RoleBackend}}
		}, true},
	} {
		s := &snapshot.Snapshot{Services: []snapshot.Service{serviceOn("web", "192.0.2.10/32")}}
		c.edit(s, &s.Services[0])
		if got := announceable(s, "lb1", map[string]engine.Outcome{"web": {}}) != nil; got != c.want {
			t.Errorf("%s: announced is %v", name, got)
		}
	}
}
