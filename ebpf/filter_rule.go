package ebpf

import (
	"cmp"
	"encoding/binary"
	"errors"
	"fmt"
	"maps"
	"math"
	"math/bits"
	"net/netip"
	"slices"
	"time"
	"unsafe"

	"fairlead/ebpf/internal/abi"
	"fairlead/ebpf/internal/classify"
	"fairlead/internal/site"
)

// Rule is a rule of a Balancer's drop filter. A packet for a VIP matches if it meets every condition that is set.
//
// Rules have no order: a packet is dropped if any rule drops it, and counts for one such rule. Only packets that
// no rule drops outright use up a Rate.
type Rule struct {
	// Name identifies the rule in errors and statistics, and must be unique.
	Name                  string
	Sources, Destinations []netip.Prefix
	Protocol              Protocol
	// SourcePorts and Ports match only TCP and UDP, as Payload does. No later fragment has ports, flags or payload.
	SourcePorts, Ports []PortRange
	// Flags are the bits of the TCP header's flags that must be set, and NotFlags those that must be clear.
	Flags, NotFlags uint8
	// MinLength and MaxLength bound the length of the IP packet. 0 is no bound.
	MinLength, MaxLength uint16
	// Fragments makes the rule match only fragments, the first among them.
	Fragments bool
	Payload   Payload
	// Rate is how many matching packets pass in a second. Up to a second's worth may come at once.
	Rate uint32
	// Expires, unless zero, is when the kernel stops applying the rule, even if no driver is running.
	Expires time.Time
}

// Payload matches up to 32 bytes after a TCP or UDP header.
type Payload struct {
	// Offset is at most 4096.
	Offset uint16
	Bytes  []byte
	// Mask, if set, is as long as Bytes, and holds the bits that are compared.
	Mask []byte
}

// ICMP is a protocol that a Rule can match and a Service cannot have. It stands for ICMPv6 too.
const ICMP Protocol = 1

// RuleStats are the counters of a Rule. They start at zero when anything in it but Expires changes.
type RuleStats struct {
	Dropped Traffic
	// Passed counts the packets that were within the Rate.
	Passed uint64
}

// maxPayloadOffset, with the limits of package site, keeps the filter within what the verifier of Linux 6.1 accepts.
const maxPayloadOffset = 4096

func (r *Rule) check() error {
	switch {
	case slices.ContainsFunc(slices.Concat(r.Sources, r.Destinations), func(p netip.Prefix) bool { return !p.IsValid() }):
		return errors.New("a prefix is not valid")
	case slices.ContainsFunc(slices.Concat(r.SourcePorts, r.Ports), func(p PortRange) bool { return p.First > p.Last }):
		return errors.New("a range of ports runs backwards")
	case r.MaxLength != 0 && r.MinLength > r.MaxLength:
		return errors.New("MinLength is above MaxLength")
	case r.Flags&r.NotFlags != 0:
		return errors.New("a flag is in both Flags and NotFlags")
	case len(r.Payload.Bytes) > site.MaxPayloadBytes || r.Payload.Offset > maxPayloadOffset:
		return fmt.Errorf("the payload is more than %d bytes, or at an offset above %d", site.MaxPayloadBytes, maxPayloadOffset)
	case len(r.Payload.Mask) != 0 && len(r.Payload.Mask) != len(r.Payload.Bytes):
		return errors.New("the payload and its mask differ in length")
	case r.Rate > uint32(time.Second):
		return errors.New("the rate is more than a packet a nanosecond")
	}
	return nil
}

func checkRules(rules []Rule) error {
	names, boxes := make(map[string]bool, len(rules)), 0
	for i := range rules {
		r := &rules[i]
		if err := r.check(); err != nil {
			return fmt.Errorf("rule %q: %w", r.Name, err)
		}
		if names[r.Name] {
			return fmt.Errorf("two rules are named %q", r.Name)
		}
		names[r.Name] = true
		boxes += site.Combinations(r.Payload.Bytes, len(r.Sources), len(r.Destinations), len(r.SourcePorts), len(r.Ports))
	}
	if len(rules) > site.MaxRules || boxes > site.MaxCombinations {
		return fmt.Errorf("there are more than %d rules, or their lists make more than %d combinations", site.MaxRules, site.MaxCombinations)
	}
	return nil
}

// parsed is only for taking the places of its fields.
var parsed abi.BalancerFilterFields

func parsedField[T uint8 | uint32 | uint64](member *T) classify.Field {
	return classify.Field{Offset: int16(uintptr(unsafe.Pointer(member)) - uintptr(unsafe.Pointer(&parsed))), Size: uint8(unsafe.Sizeof(*member))}
}

type fieldRanges = map[classify.Field]classify.Range

func exactly(value uint64) classify.Range { return classify.Range{Low: value, High: value} }

// boxes returns the packets that the rule matches. The boxes are disjoint, so that no packet uses up a rate twice.
func (r *Rule) boxes(id int32) []classify.Box {
	product := []fieldRanges{r.singleRanges()}
	for _, choices := range [][]fieldRanges{
		prefixRanges(r.Sources, &parsed.Source4, &parsed.Source6),
		prefixRanges(r.Destinations, &parsed.Destination4, &parsed.Destination6),
		portRanges(r.SourcePorts, &parsed.SourcePort),
		portRanges(r.Ports, &parsed.Port),
	} {
		if len(choices) > 0 {
			product = combineRanges(product, choices)
		}
	}
	boxes := make([]classify.Box, len(product))
	for i, ranges := range product {
		boxes[i] = classify.Box{Ranges: ranges, ID: id}
	}
	return boxes
}

// combineRanges joins each of some boxes with each of some others, unless the two are of different IP versions.
func combineRanges(these, those []fieldRanges) (joined []fieldRanges) {
	version := parsedField(&parsed.Version)
	for _, a := range these {
		for _, b := range those {
			if a[version].Low == 0 || b[version].Low == 0 || a[version] == b[version] {
				both := maps.Clone(a)
				maps.Copy(both, b)
				joined = append(joined, both)
			}
		}
	}
	return joined
}

// singleRanges returns the conditions that are not lists.
func (r *Rule) singleRanges() fieldRanges {
	ranges := r.Payload.ranges()
	if r.Protocol != 0 {
		ranges[parsedField(&parsed.Protocol)] = exactly(uint64(r.Protocol))
	}
	if r.Fragments {
		ranges[parsedField(&parsed.Fragment)] = exactly(1)
	}
	if tested := r.Flags | r.NotFlags; tested != 0 {
		flags := parsedField(&parsed.Flags)
		flags.Ignore = uint64(^tested)
		ranges[flags] = exactly(uint64(r.Flags))
	}
	if r.MinLength != 0 || r.MaxLength != 0 {
		ranges[parsedField(&parsed.Length)] = classify.Range{Low: uint64(r.MinLength), High: cmp.Or(uint64(r.MaxLength), math.MaxInt32)}
	}
	return ranges
}

func (p *Payload) ranges() fieldRanges {
	ranges := fieldRanges{}
	if len(p.Bytes) == 0 {
		return ranges
	}
	// The frame may be padded, so its end is not that of the payload.
	ranges[parsedField(&parsed.PayloadLength)] = classify.Range{Low: uint64(p.Offset) + uint64(len(p.Bytes)), High: math.MaxInt32}
	size := min(8, 1<<(bits.Len(uint(len(p.Bytes)))-1))
	for next := 0; next < len(p.Bytes); next += size {
		start := min(next, len(p.Bytes)-size) // The last word may overlap the one before.
		var value, ignore [8]byte
		copy(value[:], p.Bytes[start:start+size])
		for i := 0; i < size && len(p.Mask) > 0; i++ {
			ignore[i] = ^p.Mask[start+i]
		}
		// The programs are built for little-endian machines only.
		field := classify.Field{Payload: true, Offset: int16(p.Offset) + int16(start), Size: uint8(size), Ignore: binary.LittleEndian.Uint64(ignore[:])}
		ranges[field] = exactly(binary.LittleEndian.Uint64(value[:]) &^ field.Ignore)
	}
	return ranges
}

// prefixRanges leaves out the prefixes that others contain.
func prefixRanges(prefixes []netip.Prefix, v4 *uint32, v6 *[2]uint64) (choices []fieldRanges) {
	var last netip.Prefix
	for _, p := range slices.SortedFunc(slices.Values(prefixes), func(a, b netip.Prefix) int { return a.Masked().Compare(b.Masked()) }) {
		if last.Overlaps(p) {
			continue
		}
		last = p
		address := p.Masked().Addr().AsSlice()
		if p.Addr().Is4() {
			low := uint64(binary.BigEndian.Uint32(address))
			choices = append(choices, fieldRanges{
				parsedField(&parsed.Version): exactly(4),
				parsedField(v4):              {Low: low, High: low | math.MaxUint32>>p.Bits()},
			})
			continue
		}
		ranges := fieldRanges{parsedField(&parsed.Version): exactly(6)}
		for half := 0; half*64 < p.Bits(); half++ {
			low := binary.BigEndian.Uint64(address[half*8:])
			ranges[parsedField(&v6[half])] = classify.Range{Low: low, High: low | math.MaxUint64>>(p.Bits()-half*64)}
		}
		choices = append(choices, ranges)
	}
	return choices
}

// portRanges joins the ranges that overlap or touch.
func portRanges(ports []PortRange, member *uint32) (choices []fieldRanges) {
	field := parsedField(member)
	for _, p := range slices.SortedFunc(slices.Values(ports), func(a, b PortRange) int { return cmp.Compare(a.First, b.First) }) {
		if n := len(choices); n > 0 && uint64(p.First) <= choices[n-1][field].High+1 {
			last := choices[n-1][field]
			choices[n-1][field] = classify.Range{Low: last.Low, High: max(last.High, uint64(p.Last))}
		} else {
			choices = append(choices, fieldRanges{field: {Low: uint64(p.First), High: uint64(p.Last)}})
		}
	}
	return choices
}
