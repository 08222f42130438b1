package ebpf

import (
	"fmt"
	"testing"

	"fairlead/internal/lab/labtest"
	"fairlead/internal/lab/netns"
)

func TestSecondHopFollowsItsRouteToAnotherInterface(t *testing.T) {
	t.Parallel()
	for name, move := range map[string]string{
		"FOU4": "route add 198.51.100.11 via inet6 2001:db8:3::1",
		"GUE6": "-6 route add 2001:db8:1::11 via 2001:db8:3::1 table 7; rule add from 2001:db8:2::13 table 7",
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			s, kind := newHopSite(t), tunnelKinds[name]
			labtest.Must(t, netns.Veth(s.edge, "c1", s.c.Namespace, "eth1", hopMTU),
				s.edge.AddAddress("c1", dualOf("100.64.0.1", "2001:db8:3::1").subnets()...),
				s.c.AddAddress("eth1", dualOf("100.64.0.13", "2001:db8:3::13").subnets()...),
				s.edge.Sysctl("net/ipv4/conf/all/rp_filter", "0"), s.edge.Sysctl("net/ipv4/conf/c1/rp_filter", "0"))
			serveWeb(t, s.a)
			s.steer(t, kind, s.a)
			old := s.connect(t, false, s.a)
			s.steer(t, kind, s.c, s.a)
			expectEcho(t, old)

			// No way to a is left on eth0, and nothing calls Apply.
			runIP(t, s.c.Namespace, fmt.Sprintf("%s; route del default via %v", move, hopFar.in(kind.outer6)))
			expectEcho(t, old)
		})
	}
}
