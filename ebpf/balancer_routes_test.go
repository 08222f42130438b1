package ebpf

import (
	"encoding/binary"
	"fmt"
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"fairlead/internal/lab/labtest"
	"fairlead/internal/lab/netns"
)

var rigSecondMAC = net.HardwareAddr{2, 0, 0, 0, 1, 1}

// runIP runs ip commands, separated by semicolons, one straight after the other. "-6" may come first, and is for all.
func runIP(tb testing.TB, n *netns.Namespace, commands string) {
	tb.Helper()
	batch := filepath.Join(tb.TempDir(), "batch")
	args := []string{"-batch", batch}
	commands, only6 := strings.CutPrefix(commands, "-6 ")
	if only6 {
		args = append([]string{"-6"}, args...)
	}
	labtest.Must(tb, os.WriteFile(batch, []byte(strings.ReplaceAll(commands, ";", "\n")), 0o600))
	_, err := n.Run(tb.Context(), labtest.NeedTool(tb, "ip"), args...)
	labtest.Must(tb, err)
}

// newTwoWayRig has a second uplink, eth1. The router is 198.18.0.1, 2001:db8:2::1 and fe80::1 there.
func newTwoWayRig(tb testing.TB) *xdpRig {
	tb.Helper()
	r := newBareRig(tb, 1500)
	r.address("eth0", "eth0")
	r.addUplink()
	r.setMAC(r.router, "eth1", rigSecondMAC)
	labtest.Must(tb, r.host.AddAddress("eth1", netip.MustParsePrefix("2001:db8:2::2/64")),
		r.router.AddAddress("eth1", netip.MustParsePrefix("2001:db8:2::1/64"), netip.MustParsePrefix("fe80::1/64")),
		r.router.Sysctl("net/ipv4/conf/all/arp_ignore", "1"), r.router.Sysctl("net/ipv4/conf/all/rp_filter", "0"))
	r.config.Interfaces, r.config.Sources = []string{"eth0", "eth1"}, []netip.Addr{rigHost4, rigHost6}
	r.restart()
	return r
}

// steadyClient sends a packet each millisecond, and fails the test if one does not come out of the balancer.
type steadyClient struct {
	tb testing.TB
	// last is the tunnel packet that came out last.
	last atomic.Pointer[tunnelled]
	sent atomic.Int64
}

// startClient sends by eth0, and listens on all of the router's devices.
func (r *xdpRig) startClient() *steadyClient {
	c, in, out := &steadyClient{tb: r.tb}, newFrameTap(r.tb, r.router, "eth0"), newFrameTap(r.tb, r.router, "")
	stop, stopped := make(chan struct{}), make(chan struct{})
	go func() {
		defer close(stopped)
		for pace := time.Tick(time.Millisecond); ; c.sent.Add(1) {
			packet := flowPacket(TCP, rigClient4, rigVIP4, binary.BigEndian.AppendUint64(nil, uint64(c.sent.Load())))
			got, err := in.bounce(packet, out, labtest.Patience)
			if err != nil {
				r.tb.Errorf("packet %d was lost: %v", c.sent.Load(), err)
				return
			}
			c.last.Store(&got)
			select {
			case <-stop:
				return
			case <-pace:
			}
		}
	}()
	r.tb.Cleanup(func() {
		close(stop)
		<-stopped
	})
	return c
}

func (c *steadyClient) awaitNextHop(mac net.HardwareAddr) {
	c.tb.Helper()
	c.last.Store(nil)
	labtest.Eventually(c.tb, fmt.Sprint("packets to go to ", mac), func() bool {
		last := c.last.Load()
		return last != nil && sentTo(mac)(*last)
	})
}

func TestBalancerFollowsEveryKindOfRouteWithoutLoss(t *testing.T) {
	t.Parallel()
	const objects = "nexthop add id 1 via 198.51.100.1 dev eth0; nexthop add id 2 via 198.18.0.1 dev eth1; nexthop add id 3 via fe80::1 dev eth1;"
	// After before, the route leads to the router on eth0, and after move to that on eth1.
	for name, c := range map[string]struct {
		before, move string
		over6        bool
	}{
		"replaced":          {move: "route replace 10.0.0.0/8 via 198.18.0.1"},
		"deleted and added": {move: "route del 10.0.0.0/8; route add 10.0.0.0/8 via 198.18.0.1"},
		"more specific":     {move: "route add 10.0.0.11/32 via 198.18.0.1"},
		"to the default":    {before: "route add default via 198.18.0.1", move: "route del 10.0.0.0/8"},
		"IPv6 gateway":      {move: "route replace 10.0.0.0/8 via inet6 fe80::1 dev eth1"},
		"onlink gateway":    {move: "route replace 10.0.0.0/8 via 100.64.0.1 dev eth1 onlink"},
		"no gateway":        {move: "route add 10.0.0.11/32 dev eth1"},
		"multipath":         {move: "route replace 10.0.0.0/8 nexthop via 198.18.0.99 weight 200 nexthop via inet6 fe80::1 dev eth1"},
		"address removed":   {before: "route add 10.0.0.0/8 via 198.18.0.1 metric 9", move: "address del 198.51.100.2/24 dev eth0"},
		"rule by source":    {before: "route add default via 198.18.0.1 table 7", move: "rule add from 198.51.100.2 table 7"},
		"rule by protocol":  {before: "route add default via 198.18.0.1 table 7", move: "rule add ipproto udp table 7"},
		"object replaced":   {before: objects + "route replace 10.0.0.0/8 nhid 1", move: "nexthop replace id 1 via 198.18.0.1 dev eth1"},
		"object deleted":    {before: objects + "route add 10.0.0.0/9 nhid 1; route replace 10.0.0.0/8 nhid 2", move: "nexthop del id 1"},
		"group replaced":    {before: objects + "nexthop add id 9 group 1; route replace 10.0.0.0/8 nhid 9", move: "nexthop replace id 9 group 2/3,5"},
		"IPv6":              {over6: true, move: "route replace 2001:db8:b::/48 via fe80::1 dev eth1"},
		"IPv6 multipath":    {over6: true, move: "route add 2001:db8:b::/64 nexthop via 2001:db8:2::99 nexthop via 2001:db8:2::1"},
		"IPv6 rule":         {over6: true, before: "route add default via 2001:db8:2::1 table 7", move: "-6 rule add from 2001:db8:1::2 table 7"},
		"IPv6 object":       {over6: true, before: objects, move: "route add 2001:db8:b::/64 nhid 3"},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			r, backend := newTwoWayRig(t), rigA4
			if c.over6 {
				backend = rigA6
			}
			// So the kernel names a route's nexthop object, and says nothing of what is in it.
			labtest.Must(t, r.host.Sysctl("net/ipv4/nexthop_compat_mode", "0"),
				r.router.AddAddress("eth1", netip.MustParsePrefix("100.64.0.1/32"), netip.PrefixFrom(rigA4, 32)))
			runIP(t, r.host, c.before)
			r.apply(rigState(rigService("web", backend)))
			client := r.startClient()
			client.awaitNextHop(rigRouterMAC)
			runIP(t, r.host, c.move)
			client.awaitNextHop(rigSecondMAC)
		})
	}
}

// awaitNeighbour waits until the host's entry for an address is in one of these states.
func (r *xdpRig) awaitNeighbour(address string, states int) {
	r.tb.Helper()
	labtest.Eventually(r.tb, fmt.Sprintf("neighbour %s to have state %#x", address, states), func() bool {
		entries, err := r.host.Netlink.NeighList(0, unix.AF_INET)
		labtest.Must(r.tb, err)
		for _, entry := range entries {
			if entry.IP.String() == address && entry.State&states != 0 {
				return true
			}
		}
		return false
	})
}

func TestBalancerKeepsItsPathUntilTheNewOneAnswers(t *testing.T) {
	t.Parallel()
	for name, entry := range map[string]string{"unknown": "", "stale": "neighbour add 198.18.0.7 dev eth1 lladdr 02:00:00:00:0d:0d nud stale"} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			r, state := newTwoWayRig(t), rigState(rigService("web", rigA4))
			labtest.Must(t, r.host.Sysctl("net/ipv4/neigh/eth1/retrans_time_ms", "100"))
			r.apply(state)
			client, writes := r.startClient(), r.stats().Writes
			runIP(t, r.host, entry+"; route replace 10.0.0.0/8 via 198.18.0.7")
			r.awaitNeighbour("198.18.0.7", unix.NUD_FAILED)
			// An error here would have the agent withdraw the VIP.
			labtest.Must(t, r.Apply(t.Context(), state))
			client.awaitNextHop(rigRouterMAC)
			if now := r.stats().Writes; now != writes {
				t.Errorf("the image changed %d times for a next hop that never answered", now-writes)
			}
			runIP(t, r.router, "address add 198.18.0.7/24 dev eth1")
			client.awaitNextHop(rigSecondMAC)
		})
	}
}

func TestBalancerLeavesAnUplinkThatIsGone(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct{ onHost, onRouter string }{
		"no carrier": {onRouter: "link set eth1 down"},
		"down":       {onHost: "link set eth1 down"},
		"deleted":    {onHost: "link del eth1"},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			r := newTwoWayRig(t)
			// A permanent entry outlasts the carrier, so only the link tells.
			runIP(t, r.host, "neighbour add 198.18.0.1 dev eth1 lladdr "+rigSecondMAC.String()+
				"; route add 10.0.0.0/9 nexthop via 198.18.0.1 weight 255 nexthop via 198.51.100.1")
			r.apply(rigState(rigService("web", rigA4)))
			in, out, packet := newFrameTap(t, r.router, "eth0"), newFrameTap(t, r.router, ""), sizedPacket(rigClient4, rigVIP4, 100)
			in.eventually("the heavier next hop", packet, out, sentTo(rigSecondMAC))
			runIP(t, r.host, c.onHost)
			runIP(t, r.router, c.onRouter)
			in.eventually("the other next hop", packet, out, sentTo(rigRouterMAC))
		})
	}
}

func TestBalancerGivesUpAPathWhoseRouteStaysAway(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct{ lose, restore, cause string }{
		"deleted":      {"route del 10.0.0.0/8", "route add 10.0.0.0/8 via 198.51.100.1", "no route"},
		"prohibited":   {"rule add from 198.51.100.2 to 10.0.0.0/8 prohibit", "rule del prohibit", "no route"},
		"encapsulated": {"route add 10.0.0.0/9 encap ip id 1 dst 198.18.0.1 via 198.18.0.1", "route del 10.0.0.0/9", "encapsulation"},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			r := newTwoWayRig(t)
			r.apply(rigState(rigService("web", rigA4)))
			runIP(t, r.host, c.lose)
			labtest.Eventually(t, "the cause", func() bool { return strings.Contains(r.stats().Backends[rigA4].Unreachable, c.cause) })
			runIP(t, r.host, c.restore)
			tap := newFrameTap(t, r.router, "eth0")
			tap.eventually("the route's return", sizedPacket(rigClient4, rigVIP4, 100), tap, sentTo(rigRouterMAC))
		})
	}
}

func TestBalancerFollowsAnAnnouncedMACChange(t *testing.T) {
	t.Parallel()
	r, changed := newXDPRig(t, 1500), net.HardwareAddr{2, 0, 0, 0, 0, 9}
	r.apply(rigState(rigService("web", rigA4)))
	client := r.startClient()
	// Without probes, only the announcement can tell.
	labtest.Must(t, r.router.Sysctl("net/ipv4/conf/eth0/arp_notify", "1"), r.router.Sysctl("net/ipv4/conf/eth0/arp_ignore", "8"))
	r.setMAC(r.router, "eth0", changed)
	client.awaitNextHop(changed)
}
