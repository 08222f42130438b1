package localvip

import (
	"net/netip"
	"slices"
	"testing"

	"golang.org/x/sys/unix"

	"fairlead/internal/host/sysctl"
	"fairlead/internal/lab/labtest"
	"fairlead/internal/lab/netns"
)

var (
	vip4, vip6 = netip.MustParsePrefix("192.0.2.10/32"), netip.MustParsePrefix("2001:db8:f::10/128")
	network    = netip.MustParsePrefix("203.0.113.0/25")
)

type host struct {
	*netns.Namespace
	dir string
}

// apply runs a new keeper, checks that it then holds the VIPs, and returns how much it wrote.
func (h host) apply(t *testing.T, owner Owner, vips ...netip.Prefix) (writes uint64) {
	t.Helper()
	labtest.Must(t, h.Do(func() error {
		k, err := New(owner, h.dir)
		if err != nil {
			return err
		}
		defer k.Close()
		if err := k.Apply(t.Context(), vips); err != nil {
			return err
		}
		held, err := k.Held()
		slices.SortFunc(held, netip.Prefix.Compare)
		if want := slices.Compact(slices.SortedFunc(slices.Values(vips), netip.Prefix.Compare)); !slices.Equal(held, want) {
			t.Errorf("owner %d holds %v, want %v", owner, held, want)
		}
		writes = k.Writes()
		return err
	}))
	return writes
}

func (h host) local(vip netip.Prefix) bool {
	routes, err := h.Netlink.RouteGet(vip.Addr().AsSlice())
	return err == nil && routes[0].Type == unix.RTN_LOCAL
}

func (h host) binds(vip netip.Prefix) bool {
	listener, err := h.Listen("tcp", netip.AddrPortFrom(vip.Addr(), 80).String())
	return err == nil && listener.Close() == nil
}

func (h host) ignoresARP(t *testing.T) bool {
	t.Helper()
	var value int
	labtest.Must(t, h.Do(func() (err error) {
		value, err = sysctl.Get("net/ipv4/conf/all/arp_ignore")
		return err
	}))
	return value > 0
}

func newHost(t *testing.T) host {
	h := host{labtest.Namespace(t), t.TempDir()}
	labtest.Must(t, h.Sysctl("net/ipv4/conf/all/arp_ignore", "0"))
	return h
}

func TestVIPStaysUntilItsLastOwnerLetsGo(t *testing.T) {
	h := newHost(t)
	h.apply(t, Balancer, vip4, vip6, network, vip4)
	if !h.local(vip4) || !h.local(vip6) || !h.local(network) || !h.ignoresARP(t) || h.binds(vip6) {
		t.Error("a balancer's VIPs should be local and out of ARP, with no address")
	}
	h.apply(t, Backend, vip4, vip6)
	if writes := h.apply(t, Backend, vip4, vip6) + h.apply(t, Balancer, vip4, vip6, network); writes != 0 {
		t.Errorf("passes with no change made %d writes", writes)
	}
	h.apply(t, Balancer)
	if !h.binds(vip4) || !h.binds(vip6) || h.local(network) || !h.ignoresARP(t) {
		t.Error("the backend's VIPs, and only those, should outlast the balancer's")
	}
	labtest.Must(t, h.Do(func() error { return Cleanup(t.Context(), h.dir) }))
	if h.ignoresARP(t) {
		t.Error("the ARP settings were not restored")
	}
	labtest.Eventually(t, "the VIPs to go", func() bool { return !h.local(vip4) && !h.local(vip6) && !h.binds(vip6) })
}

func TestOperatorsAddressesSurvive(t *testing.T) {
	h := newHost(t)
	labtest.Must(t, h.AddAddress("lo", vip4, vip6))
	h.apply(t, Stock, vip4, vip6)
	h.apply(t, Stock)
	if !h.binds(vip4) || !h.binds(vip6) {
		t.Error("the operator's addresses are gone")
	}
}

func TestBadVIPChangesNothing(t *testing.T) {
	h := newHost(t)
	h.apply(t, Balancer, vip4)
	labtest.Must(t, h.Do(func() error {
		k, err := New(Balancer, h.dir)
		if err != nil {
			return err
		}
		for _, bad := range []netip.Prefix{{}, netip.MustParsePrefix("0.0.0.0/0"), netip.MustParsePrefix("203.0.113.200/28")} {
			if err := k.Apply(t.Context(), []netip.Prefix{bad}); err == nil || k.Writes() != 0 {
				t.Errorf("%v: error %v after %d writes", bad, err, k.Writes())
			}
		}
		return k.Close()
	}))
}
