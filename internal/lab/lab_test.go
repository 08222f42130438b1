package lab_test

import (
	"context"
	"errors"
	"net/netip"
	"os"
	"slices"
	"testing"
	"time"

	"fairlead/internal/lab"
	"fairlead/internal/lab/labtest"
	"fairlead/internal/lab/testlab"
	"fairlead/internal/site"
)

// plainECMP returns a lab with no Fairlead in it: two servers hold the VIPs themselves.
func plainECMP(t *testing.T, options lab.Options) (context.Context, *lab.Lab) {
	t.Helper()
	labtest.NeedRoot(t)
	t.Parallel()
	l, err := lab.New(options)
	labtest.Must(t, err)
	t.Cleanup(func() { labtest.Must(t, l.Close()) })
	for _, name := range []string{"a", "b"} {
		h, err := l.AddHost(lab.HostSpec{Name: name, Roles: []site.Role{site.RoleBackend}})
		labtest.Must(t, err)
		labtest.Must(t, h.AddAddress("lo", netip.PrefixFrom(lab.VIP4, 32), netip.PrefixFrom(lab.VIP6, 128)))
	}
	steer(t, l, l.Backends()...)
	ctx, cancel := context.WithTimeout(t.Context(), labtest.Patience)
	t.Cleanup(cancel)
	return ctx, l
}

func steer(t *testing.T, l *lab.Lab, hosts ...*lab.Host) {
	t.Helper()
	labtest.Must(t, testlab.Steer(l, lab.VIP4, hosts...), testlab.Steer(l, lab.VIP6, hosts...))
}

func TestTrafficCountsTheConnectionsThatECMPBreaks(t *testing.T) {
	ctx, l := plainECMP(t, lab.Options{})
	traffic, err := l.StartTraffic(ctx, lab.Load{Busy: 10, Idle: 90, NewEvery: time.Millisecond})
	labtest.Must(t, err)
	traffic.Renew(func(conn lab.ConnReport) bool { return conn.Flow.VIP.Addr().Is4() })
	before := traffic.Check()
	if labtest.Must(t, before.Err()); before.Renewed != 50 || before.ByBackend["a"] == 0 || before.ByBackend["b"] == 0 {
		t.Fatalf("%d renewed, and connections on %v", before.Renewed, before.ByBackend)
	}
	for _, conn := range before.Conns {
		if via, err := l.Router.Via(conn.Flow); conn.Flow.VIP.Addr().Is4() && (err != nil || via.Name != conn.Backend) {
			t.Fatalf("%v is on %s, and Via says %v, %v", conn.Flow, conn.Backend, via, err)
		}
	}

	steer(t, l, l.Host("b"))
	if after := traffic.Finish(); after.Broken != before.ByBackend["a"] || after.Err() == nil {
		t.Errorf("%d broken (%v), want the %d that were on a", after.Broken, after.Err(), before.ByBackend["a"])
	}
}

func TestCloseEndsProcessesAndRemovesFiles(t *testing.T) {
	ctx, l := plainECMP(t, lab.Options{NewSpeaker: testlab.BIRD(labtest.NeedTool(t, "bird"))})
	vip := netip.MustParseAddr("192.0.2.20")
	routes, err := testlab.Watch(l)
	labtest.Must(t, err)
	old, err := l.AddHost(lab.HostSpec{Name: "old"})
	labtest.Must(t, err)
	bird, err := testlab.Announce(ctx, l, old, vip)
	labtest.Must(t, err, l.Await(ctx, func() error {
		if hops, err := l.Router.NextHops(vip); err != nil || !slices.Equal(hops, []*lab.Host{old}) {
			return errors.Join(err, errors.New("the router has not learned the VIP"))
		}
		return nil
	}))
	if labtest.Must(t, routes.Quiet(ctx, lab.VIP4)); routes.Quiet(ctx, vip) == nil {
		t.Error("the watch missed the announcement")
	}

	labtest.Must(t, l.Close())
	select {
	case <-bird.Done():
	default:
		t.Error("a process has outlived the lab")
	}
	if _, err := os.Stat(l.Dir); !errors.Is(err, os.ErrNotExist) {
		t.Errorf("the lab's directory: %v", err)
	}
}
