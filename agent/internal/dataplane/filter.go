package dataplane

import (
	"fmt"
	"time"

	"fairlead/ebpf"
	"fairlead/internal/site"
)

var ebpfProtocols = map[site.Protocol]ebpf.Protocol{site.TCP: ebpf.TCP, site.UDP: ebpf.UDP, site.ICMP: ebpf.ICMP}

// ebpfRules returns the rules that have not expired. A services file that is applied after rules were added can clash
// with them, in name or by the filter's limits. Such rules are left out, so that they hold up no other change.
func ebpfRules(filter []site.Rule, now time.Time) (rules []ebpf.Rule, problems []string) {
	names, combinations, beyond := map[string]bool{}, 0, 0
	for i := range filter {
		switch r := &filter[i]; {
		case r.Expired(now):
		case names[r.Name]:
			problems = append(problems, fmt.Sprintf("filter: the rule %q that was added hides the services file's; remove or rename one", r.Name))
		case len(rules) == site.MaxRules || combinations+r.Combinations() > site.MaxCombinations:
			beyond++
		default:
			names[r.Name], combinations = true, combinations+r.Combinations()
			rules = append(rules, ebpf.Rule{
				Name: r.Name, Sources: r.Sources, Destinations: r.Destinations, Protocol: ebpfProtocols[r.Protocol],
				SourcePorts: ebpfPorts(r.SourcePorts), Ports: ebpfPorts(r.Ports), Flags: uint8(r.Flags), NotFlags: uint8(r.NotFlags),
				MinLength: r.MinLength, MaxLength: r.MaxLength, Fragments: r.Fragments, Rate: r.Rate, Expires: r.Expires,
				Payload: ebpf.Payload{Offset: r.Payload.Offset, Bytes: r.Payload.Bytes, Mask: r.Payload.Mask},
			})
		}
	}
	if beyond > 0 {
		problems = append(problems, fmt.Sprintf("filter: %d of the services file's rules are left out, since those added use up the filter's limits", beyond))
	}
	return rules, problems
}

func ebpfPorts(ranges []site.PortRange) (ports []ebpf.PortRange) {
	for _, r := range ranges {
		ports = append(ports, ebpf.PortRange(r))
	}
	return ports
}

// StartCapture starts a capture in XDP. Unlike the other methods, it may be called from any goroutine.
func (b *Balancer) StartCapture(config ebpf.CaptureConfig) (*ebpf.Capture, error) {
	if b.xdp == nil {
		return nil, fmt.Errorf("this host lacks XDP: %w", b.lacks[site.XDP])
	}
	return b.xdp.StartCapture(config)
}
