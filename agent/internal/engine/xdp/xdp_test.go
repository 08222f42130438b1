package xdp

import (
	"net/netip"
	"reflect"
	"strings"
	"testing"
	"time"

	"fairlead/ebpf"
	"fairlead/internal/site"
)

func TestRulesThatClashOrHaveExpiredAreLeftOut(t *testing.T) {
	now := time.Now()
	from, to := []netip.Prefix{netip.MustParsePrefix("203.0.113.0/24")}, []netip.Prefix{netip.MustParsePrefix("192.0.2.0/24")}
	rules, problems := ebpfRules([]site.Rule{
		{Name: "old", Rate: 1, Expires: now},
		{
			Name: "all", Sources: from, Destinations: to, Protocol: site.TCP, SourcePorts: []site.PortRange{{First: 1, Last: 2}},
			Ports: []site.PortRange{{First: 3, Last: 4}}, Flags: 2, NotFlags: 16, MinLength: 5, MaxLength: 6, Fragments: true,
			Payload: site.Payload{Offset: 7, Bytes: site.Hex{8}, Mask: site.Hex{9}}, Rate: 10, Expires: now.Add(1),
		},
		{Name: "all", Rate: 1},
		{Name: "huge", Ports: make([]site.PortRange, site.MaxCombinations)},
		{Name: "small", Protocol: site.ICMP},
	}, now)
	want := []ebpf.Rule{
		{
			Name: "all", Sources: from, Destinations: to, Protocol: ebpf.TCP, SourcePorts: []ebpf.PortRange{{First: 1, Last: 2}},
			Ports: []ebpf.PortRange{{First: 3, Last: 4}}, Flags: 2, NotFlags: 16, MinLength: 5, MaxLength: 6, Fragments: true,
			Payload: ebpf.Payload{Offset: 7, Bytes: []byte{8}, Mask: []byte{9}}, Rate: 10, Expires: now.Add(1),
		},
		{Name: "small", Protocol: ebpf.ICMP},
	}
	if !reflect.DeepEqual(rules, want) {
		t.Errorf("got %+v, want %+v", rules, want)
	}
	if len(problems) != 2 || !strings.Contains(problems[0], `"all"`) || !strings.Contains(problems[1], "1 of") {
		t.Errorf("problems: %q", problems)
	}
}
