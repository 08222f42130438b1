package stock

import (
	"fmt"
	"net/netip"
	"slices"
	"strconv"

	"golang.org/x/sys/unix"

	"fairlead/internal/site"
	"fairlead/iptables"
)

const (
	firewallOwner = "stock"
	chainName     = "in"
)

var families = []iptables.Family{iptables.IPv4, iptables.IPv6}

// icmpErrors are the errors that balancers pass on, and that path MTU discovery needs.
var icmpErrors = map[iptables.Family][]iptables.Rule{
	iptables.IPv4: {
		{"-p", "icmp", "--icmp-type", "destination-unreachable"},
		{"-p", "icmp", "--icmp-type", "time-exceeded"},
	},
	iptables.IPv6: {
		{"-p", "icmpv6", "--icmpv6-type", "destination-unreachable"},
		{"-p", "icmpv6", "--icmpv6-type", "packet-too-big"},
		{"-p", "icmpv6", "--icmpv6-type", "time-exceeded"},
	},
}

// echoRequests are what balancers probe with.
var echoRequests = map[iptables.Family]iptables.Rule{
	iptables.IPv4: {"-p", "icmp", "--icmp-type", "echo-request"},
	iptables.IPv6: {"-p", "icmpv6", "--icmpv6-type", "echo-request"},
}

// chains returns the firewall of each family that needs one.
func (p Plan) chains(dropBare bool) []iptables.Chain {
	var chains []iptables.Chain
	for _, f := range families {
		rules := p.rules(f)
		if dropBare {
			rules = append(rules, p.bareRules(f)...)
		}
		if len(rules) > 0 {
			chains = append(chains, iptables.Chain{
				Family: f, Table: iptables.Filter, Name: chainName, Hooks: []iptables.Hook{iptables.Input}, Rules: rules,
			})
		}
	}
	return chains
}

// rules admit a packet twice, since it passes INPUT wrapped and then unwrapped.
func (p Plan) rules(f iptables.Family) []iptables.Rule {
	return append(p.tunnelRules(f), p.serviceRules(f)...)
}

func (p Plan) tunnelRules(f iptables.Family) []iptables.Rule {
	var rules []iptables.Rule
	for _, port := range p.ports() {
		if port.family != f {
			continue
		}
		to := iptables.Rule{"-p", "udp", "--dport", strconv.Itoa(int(port.number))}
		if len(p.Tunnel.Sources) == 0 {
			// The port is open on the VIPs too, where a service's range of ports may lead clients to it.
			rules = append(rules, slices.Concat(iptables.Rule{"-i", devicePrefix + "+"}, to, iptables.Rule{"-j", "DROP"}))
			continue
		}
		for _, local := range p.addresses(f) {
			for _, source := range p.sources(local) {
				rules = append(rules, slices.Concat(iptables.Rule{"-s", source.String(), "-d", local.String()}, to, iptables.Rule{"-j", "ACCEPT"}))
			}
		}
		rules = append(rules, slices.Concat(to, iptables.Rule{"-j", "DROP"}))
	}
	return rules
}

func (p Plan) serviceRules(f iptables.Family) []iptables.Rule {
	var rules []iptables.Rule
	accept := func(vip netip.Prefix, match ...string) {
		if iptables.FamilyOf(vip.Addr()) == f {
			rule := append(iptables.Rule{"-i", devicePrefix + "+", "-d", vip.String()}, match...)
			rules = append(rules, append(rule, "-j", "ACCEPT"))
		}
	}
	for _, s := range p.Services {
		for _, vip := range s.Addresses {
			for _, ports := range s.Ports {
				accept(vip, "-p", string(s.Protocol), "--dport", fmt.Sprintf("%d:%d", ports.First, ports.Last))
			}
		}
	}
	for _, local := range p.Addresses {
		if p.Probed {
			accept(netip.PrefixFrom(local, local.BitLen()), "-p", "udp", "--dport", strconv.Itoa(site.ProbePort))
			accept(netip.PrefixFrom(local, local.BitLen()), echoRequests[f]...)
		}
	}
	for _, vip := range p.VIPs() {
		for _, match := range icmpErrors[f] {
			accept(vip, match...)
		}
	}
	return rules
}

// bareRules drop IP-in-IP with no UDP around it. Our devices would unwrap that too, from anyone. FOU is not affected:
// the kernel strips the UDP header and goes on without passing INPUT again.
func (p Plan) bareRules(f iptables.Family) []iptables.Rule {
	var rules []iptables.Rule
	for _, local := range p.addresses(f) {
		for _, protocol := range []int{unix.IPPROTO_IPIP, unix.IPPROTO_IPV6} {
			rules = append(rules, iptables.Rule{"-d", local.String(), "-p", strconv.Itoa(protocol), "-j", "DROP"})
		}
	}
	return rules
}
