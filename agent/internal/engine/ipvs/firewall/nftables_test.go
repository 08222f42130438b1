package firewall

import (
	"log/slog"
	"net/netip"
	"strings"
	"testing"

	"fairlead/internal/config"
	"fairlead/internal/lab/labtest"
	"fairlead/internal/site"
	"fairlead/iptables"
	"fairlead/ipvs"
)

func prefixes(texts ...string) (list []netip.Prefix) {
	for _, text := range texts {
		list = append(list, netip.MustParsePrefix(text))
	}
	return list
}

// everyKindOfRule has nested VIPs, ports that overlap, and the longest and oddest names.
func everyKindOfRule() *Intent {
	in := &Intent{
		Interfaces: []string{"eth0"}, DecapsulatedMark: 0x80_0000, Ports: site.DefaultTunnelPorts(), Closed: prefixes("192.0.2.200/32"),
		Sources: []netip.Addr{netip.MustParseAddr("198.51.100.2"), netip.MustParseAddr("2001:db8::2")},
	}
	for i, f := range []site.Frontend{
		{Name: "shop/web:80", Protocol: site.TCP, Addresses: prefixes("192.0.2.1/32", "2001:db8:f::1/128"), Clients: prefixes("10.0.0.0/8", "10.1.0.0/16")},
		{Name: "9" + strings.Repeat("x", 127) + "@udp~1", Protocol: site.UDP, Addresses: prefixes("192.0.2.0/28", "192.0.2.16/32", "2001:db8:f::/116")},
	} {
		f.Ports = []site.PortRange{{First: 80, Last: 90}, {First: 85, Last: 99}, {First: 443, Last: 443}}
		for _, family := range families {
			in.Frontends = append(in.Frontends, Frontend{
				Frontend: &f, Family: family, Mark: ipvs.FirstMark + uint32(i), Empty: family == iptables.IPv6, AnswersPings: true,
			})
		}
	}
	return in
}

// TestSavedRulesetLoads matters because a host whose saved ruleset has an error boots with no firewall.
func TestSavedRulesetLoads(t *testing.T) {
	labtest.NeedTool(t, "nft")
	host := labtest.Namespace(t)
	var saved string
	for _, wantWrites := range []uint64{1, 0} {
		d, err := New(iptables.Auto, slog.New(slog.DiscardHandler))
		labtest.Must(t, err, host.Do(func() error { return d.Apply(t.Context(), config.NFTables, everyKindOfRule()) }))
		if d.nftables.Writes() != wantWrites {
			t.Errorf("%d transactions, want %d", d.nftables.Writes(), wantWrites)
		}
		saved, err = host.Run(t.Context(), "nft", "list", "ruleset")
		labtest.Must(t, err, d.Close())
	}
	_, err := host.Run(t.Context(), "sh", "-ec", `nft flush ruleset; printf %s "$1" | nft -f -`, "sh", saved)
	if err != nil || !strings.Contains(saved, `192.0.2.1 . 443 comment "shop/web:80"`) {
		t.Errorf("%v, with the ruleset:\n%s", err, saved)
	}
}
