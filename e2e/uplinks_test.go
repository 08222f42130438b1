package e2e

import (
	"fmt"
	"net/netip"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/vishvananda/netlink"

	"fairlead/internal/lab"
	"fairlead/internal/lab/netns"
	"fairlead/internal/lab/testlab"
)

// leafLinkLocal is the address of every leaf on its link to the balancer.
var leafLinkLocal = netip.MustParseAddr("fe80::1")

// uplinkSite has a balancer with two unnumbered uplinks, each to a leaf router below the lab's own. Clients' packets come
// by the uplinks, and leave by them for the backends. The balancer's eth0 leads only to the conductor.
type uplinkSite struct {
	*testSite
	balancer *lab.Host
	leaves   []*lab.Host
	// wires holds a bridge in the middle of each uplink, so that it can fail with both ends still up.
	wires *netns.Namespace
}

func newUplinkSite(tb testing.TB, router string, interval time.Duration) *uplinkSite {
	tb.Helper()
	speaker(tb, router) // skips if the leaves cannot run
	s := &uplinkSite{testSite: newSite(tb, lab.Options{HoldTime: never})}
	s.balancer = s.addBalancers("lb1")[0]
	backends := s.addBackends("a", "b", "c", "d")
	var err error
	s.wires, err = s.NewNamespace()
	s.must(err)
	s.must(s.wires.Sysctl("net/ipv6/conf/default/disable_ipv6", "1"))
	for i, uplink := range []string{"eth1", "eth2"} {
		leaf := s.add(lab.HostSpec{Name: fmt.Sprint("leaf", i+1)})
		s.leaves = append(s.leaves, leaf)
		s.wire(leaf, uplink)
		// A leaf that has just lost a VIP would send its packets back up, and the loop's "time exceeded" refuses a connection.
		for _, vips := range []string{"192.0.2.0/24", "2001:db8:f::/64"} {
			s.exec(leaf, "ip", "route", "add", "blackhole", vips)
		}
		s.must(s.Router.Speaker.AddPeer(leaf), s.Router.Speaker.Start(s.ctx()))
		s.runLeaf(leaf, router, interval)
	}
	for _, h := range backends {
		s.exec(s.balancer, "ip", strings.Fields(fmt.Sprintf(
			"route add %v nexthop via inet6 %[2]v dev eth1 nexthop via inet6 %[2]v dev eth2", h.IPv4, leafLinkLocal))...)
	}
	s.balancer.Keys = lab.Keys{"interfaces": "[eth1, eth2]", "bgp": fmt.Sprintf(
		"{asn: 65002, hold_time: %v, bfd: {interval: %v}, peers: [{interface: eth1, asn: external}, {interface: eth2, asn: external}]}", never, interval)}
	s.must(s.WriteServices(lab.Service{Name: "web"}), s.Start(s.ctx()))
	s.awaitBothUplinks()
	return s
}

func (s *uplinkSite) wire(leaf *lab.Host, uplink string) {
	bridge := &netlink.Bridge{LinkAttrs: netlink.LinkAttrs{Name: "wire-" + uplink, TxQLen: -1}, MulticastSnooping: new(false)}
	s.must(s.wires.Netlink.LinkAdd(bridge), s.wires.SetUp(bridge.Name, true),
		leaf.Sysctl("net/ipv4/ip_forward", "1"), leaf.Sysctl("net/ipv6/conf/all/forwarding", "1"), leaf.Sysctl("net/ipv6/conf/default/addr_gen_mode", "1"),
		netns.Veth(s.wires, uplink, s.balancer.Namespace, uplink, s.Options.MTU), netns.Veth(s.wires, leaf.Name, leaf.Namespace, "swp1", s.Options.MTU),
		leaf.AddAddress("swp1", netip.PrefixFrom(leafLinkLocal, 64)))
	for _, name := range []string{uplink, leaf.Name} {
		port, err := s.wires.Link(name)
		s.must(err)
		s.must(s.wires.Netlink.LinkSetMaster(port, bridge))
	}
}

const leafBIRD = `log stderr all;
router id %[1]v;
protocol device { }
protocol bfd { interface "*" { interval %[2]d ms; multiplier 3; }; }
protocol kernel { ipv4 { export all; }; }
protocol kernel { ipv6 { export all; }; }
protocol bgp balancer {
	local as %[3]d; neighbor range fe80::/64 external; interface "swp1"; bfd on; hold time 900; error wait time 1, 1;
	ipv4 { import all; export none; extended next hop on; };
	ipv6 { import all; export none; };
}
protocol bgp spine {
	local as %[3]d; neighbor %[4]v as %[5]d; connect delay time 1;
	ipv4 { import none; export all; };
	ipv6 { import none; export all; };
}
`

const leafFRR = `bfd
 profile lab
  receive-interval %[2]d
  transmit-interval %[2]d
router bgp %[3]d
 bgp router-id %[1]v
 no bgp ebgp-requires-policy
 bgp default ipv6-unicast
 timers bgp 300 900
 neighbor swp1 interface v6only remote-as external
 neighbor swp1 bfd
 neighbor swp1 bfd profile lab
 neighbor %[4]v remote-as %[5]d
 neighbor %[4]v timers connect 1
`

func (s *uplinkSite) runLeaf(leaf *lab.Host, router string, interval time.Duration) {
	// The lab's router takes a leaf for a balancer.
	values := []any{leaf.IPv4, interval.Milliseconds(), lab.BalancerASN, leaf.Gateway(), lab.RouterASN}
	if router == "BIRD" {
		s.must(testlab.RunBIRD(s.Lab, leaf, fmt.Sprintf(leafBIRD, values...)))
		return
	}
	frr, err := testlab.RunFRR(s.ctx(), leaf.Namespace, filepath.Join(s.Dir, leaf.Name))
	s.must(err)
	s.must(frr.Configure(s.ctx(), fmt.Sprintf(leafFRR, values...)))
}

func (s *uplinkSite) awaitBothUplinks() {
	s.t.Helper()
	s.awaitBFD(s.balancer)
	for _, vip := range bothVIPs {
		s.awaitRoute(vip, s.leaves...)
	}
}

// silence makes an uplink lose every frame, and returns how long the lab's router goes on using its leaf. Then it waits
// for traffic to recover, and mends the uplink.
func (s *uplinkSite) silence(leaf *lab.Host, traffic *lab.Traffic) time.Duration {
	s.t.Helper()
	port, err := s.wires.Link(leaf.Name)
	s.must(err)
	bridge := port.Attrs().MasterIndex
	took := s.timeUntil(func() { s.must(s.wires.Netlink.LinkSetNoMaster(port)) }, func() bool { return s.dropped(leaf) })
	s.must(traffic.Check().Err(), s.wires.Netlink.LinkSetMasterByIndex(port, bridge))
	s.awaitBothUplinks()
	return took
}

// dropped reports whether the router sends neither VIP to a host.
func (s *testSite) dropped(h *lab.Host) bool {
	return !slices.Contains(s.nextHops(lab.VIP4), h) && !slices.Contains(s.nextHops(lab.VIP6), h)
}

func TestTrafficLeavesASilentUnnumberedUplink(t *testing.T) {
	t.Parallel()
	eachRouter(t, func(t *testing.T, router string) {
		s := newUplinkSite(t, router, calmBFD)
		// The kernel never gives up on the leaf by itself, so only BFD can turn the packets for backends away from it.
		s.must(s.balancer.Sysctl("net/ipv6/neigh/eth1/ucast_solicit", "1000"))
		traffic := s.traffic(lab.Load{Busy: 40, Interval: 250 * time.Millisecond, NewPerSecond: 10, Timeout: 30 * time.Second})
		took := s.silence(s.leaves[0], traffic)
		report := traffic.Finish()
		s.must(report.Err())
		t.Logf("the route went after %s, and the longest pause was %s", took, report.LongestPause)
		if took > 3*calmBFD+slack {
			t.Errorf("the router used the silent uplink for %s", took)
		}
	})
}
