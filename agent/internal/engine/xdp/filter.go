package xdp

import (
	"fmt"
	"time"

	"fairlead/agent/internal/bpfstate"
	"fairlead/ebpf"
	"fairlead/internal/site"
)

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
				Name: r.Name, Sources: r.Sources, Destinations: r.Destinations, Protocol: bpfstate.Protocols[r.Protocol],
				SourcePorts: bpfstate.Ports(r.SourcePorts), Ports: bpfstate.Ports(r.Ports), Flags: uint8(r.Flags), NotFlags: uint8(r.NotFlags),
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
