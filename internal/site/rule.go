package site

import (
	"cmp"
	"encoding/hex"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"time"
)

// Limits on the drop filter. They hold for the rules of the services file and those added at run time together.
const (
	MaxRules = 2000
	// MaxCombinations limits the sum of the rules' Combinations.
	MaxCombinations  = 10_000
	MaxRate          = 10_000_000
	MaxPayloadOffset = 1500
	MaxPayloadBytes  = 32
)

// ICMP is a protocol that rules can match and services cannot have. It stands for ICMPv6 too.
const ICMP Protocol = "icmp"

// Rule is a rule of the drop filter. A packet matches if it meets every condition that is set.
type Rule struct {
	Name         string         `json:"name"`
	Sources      []netip.Prefix `json:"sources,omitempty"`
	Destinations []netip.Prefix `json:"destinations,omitempty"`
	Protocol     Protocol       `json:"protocol,omitempty"`
	SourcePorts  []PortRange    `json:"source_ports,omitempty"`
	Ports        []PortRange    `json:"ports,omitempty"`
	// Flags are the TCP flags that must be set, and NotFlags those that must be clear.
	Flags    TCPFlags `json:"flags,omitempty"`
	NotFlags TCPFlags `json:"not_flags,omitempty"`
	// MinLength and MaxLength bound the length of the IP packet. 0 is no bound.
	MinLength uint16  `json:"min_length,omitempty"`
	MaxLength uint16  `json:"max_length,omitempty"`
	Fragments bool    `json:"fragments,omitempty"`
	Payload   Payload `json:"payload,omitzero"`
	// Rate is how many matching packets a second each balancer lets through.
	Rate uint32 `json:"rate,omitempty"`
	// Expires is zero for a rule that stays.
	Expires time.Time `json:"expires,omitzero"`
}

// Payload matches bytes after the TCP or UDP header.
type Payload struct {
	Offset uint16 `json:"offset"`
	Bytes  Hex    `json:"bytes"`
	// Mask, if set, is as long as Bytes, and holds the bits that are compared.
	Mask Hex `json:"mask,omitempty"`
}

// Hex is bytes that are written in hexadecimal.
type Hex []byte

// MarshalText implements [encoding.TextMarshaler].
func (h Hex) MarshalText() ([]byte, error) { return hex.AppendEncode(nil, h), nil }

// UnmarshalText implements [encoding.TextUnmarshaler].
func (h *Hex) UnmarshalText(text []byte) (err error) {
	*h, err = hex.AppendDecode(nil, text)
	return err
}

// TCPFlags is a set of flags, with the bits that they have in the TCP header.
type TCPFlags uint8

// TCPFlagNames returns the flags' names, from the lowest bit up.
func TCPFlagNames() []string { return []string{"fin", "syn", "rst", "psh", "ack", "urg", "ece", "cwr"} }

func (f TCPFlags) String() string {
	var set []string
	for bit, name := range TCPFlagNames() {
		if f&(1<<bit) != 0 {
			set = append(set, name)
		}
	}
	return strings.Join(set, ",")
}

// MarshalText implements [encoding.TextMarshaler].
func (f TCPFlags) MarshalText() ([]byte, error) { return []byte(f.String()), nil }

// UnmarshalText implements [encoding.TextUnmarshaler].
func (f *TCPFlags) UnmarshalText(text []byte) error {
	*f = 0
	for name := range strings.FieldsFuncSeq(string(text), func(r rune) bool { return r == ',' }) {
		bit := slices.Index(TCPFlagNames(), name)
		if bit < 0 {
			return fmt.Errorf("%.20q is not a TCP flag", name)
		}
		*f |= 1 << bit
	}
	return nil
}

// Expired reports whether the rule's time is up.
func (r *Rule) Expired(now time.Time) bool { return !r.Expires.IsZero() && !now.Before(r.Expires) }

// Combinations counts those of the rule.
func (r *Rule) Combinations() int {
	return Combinations(r.Payload.Bytes, len(r.Sources), len(r.Destinations), len(r.SourcePorts), len(r.Ports))
}

// Combinations is the product of the lengths of a rule's lists, and 4 for a payload. The size of its code follows it.
func Combinations(payload []byte, lengths ...int) int {
	n := 1
	if len(payload) > 0 {
		n = 4
	}
	for _, length := range lengths {
		n = min(n*max(length, 1), MaxCombinations+1)
	}
	return n
}

// Check says why the rule makes no sense. It leaves the name to the caller.
func (r *Rule) Check() error {
	hasFlags := r.Flags|r.NotFlags != 0
	switch {
	case r.Conditions() == "" && r.Rate == 0:
		return errors.New("it would drop every packet for every VIP; add a condition, such as sources or ports")
	case !slices.Contains([]Protocol{"", TCP, UDP, ICMP}, r.Protocol):
		return fmt.Errorf("protocol %.20q is unknown; use tcp, udp or icmp", r.Protocol)
	case r.Protocol == ICMP && len(r.Ports)+len(r.SourcePorts)+len(r.Payload.Bytes) > 0:
		return errors.New("ports and payload need protocol tcp or udp")
	case hasFlags && cmp.Or(r.Protocol, TCP) != TCP:
		return errors.New("flags need protocol tcp")
	case r.Flags&r.NotFlags != 0:
		return fmt.Errorf("%v cannot be both set and clear; keep one", r.Flags&r.NotFlags)
	case r.MaxLength != 0 && r.MinLength > r.MaxLength:
		return fmt.Errorf("no length is at least %d and at most %d; swap them", r.MinLength, r.MaxLength)
	case r.Rate > MaxRate:
		return fmt.Errorf("the rate is above the limit of %d packets a second", MaxRate)
	}
	return cmp.Or(r.checkLists(), r.Payload.check())
}

func (r *Rule) checkLists() error {
	for _, p := range slices.Concat(r.Sources, r.Destinations) {
		if err := CheckPrefix(p); err != nil {
			return fmt.Errorf("%v %w", p, err)
		}
	}
	for _, ports := range slices.Concat(r.SourcePorts, r.Ports) {
		if ports.First > ports.Last {
			return fmt.Errorf("the ports %v run backwards", ports)
		}
	}
	meetsDestination := func(source netip.Prefix) bool {
		return slices.ContainsFunc(r.Destinations, func(p netip.Prefix) bool { return p.Addr().Is4() == source.Addr().Is4() })
	}
	switch {
	case r.Combinations() > MaxCombinations:
		return fmt.Errorf("its lists make more than %d combinations; use fewer, wider prefixes and ranges", MaxCombinations)
	case len(r.Sources) > 0 && len(r.Destinations) > 0 && !slices.ContainsFunc(r.Sources, meetsDestination):
		return errors.New("its sources and destinations are of different families, so it would match nothing")
	}
	return nil
}

func (p *Payload) check() error {
	switch {
	case p.Offset > MaxPayloadOffset || len(p.Bytes) > MaxPayloadBytes:
		return fmt.Errorf("a payload is at most %d bytes, at an offset of at most %d", MaxPayloadBytes, MaxPayloadOffset)
	case len(p.Mask) > 0 && len(p.Mask) != len(p.Bytes):
		return fmt.Errorf("the payload has %d bytes and its mask %d; make them equally long", len(p.Bytes), len(p.Mask))
	}
	return nil
}

// Conditions describes in a line what the rule matches. Long lists are cut short.
func (r *Rule) Conditions() string {
	var words []string
	add := func(set bool, format string, args ...any) {
		if set {
			words = append(words, fmt.Sprintf(format, args...))
		}
	}
	add(r.Protocol != "", "%s", r.Protocol)
	add(r.Fragments, "fragments")
	add(len(r.Sources) > 0, "from %s", Abridge(r.Sources, 3, ",", FormatPrefix))
	add(len(r.SourcePorts) > 0, "from port %s", Abridge(r.SourcePorts, 3, ",", PortRange.String))
	add(len(r.Destinations) > 0, "to %s", Abridge(r.Destinations, 3, ",", FormatPrefix))
	add(len(r.Ports) > 0, "to port %s", Abridge(r.Ports, 3, ",", PortRange.String))
	add(r.Flags != 0, "with %v", r.Flags)
	add(r.NotFlags != 0, "without %v", r.NotFlags)
	add(r.MinLength != 0, "length >= %d", r.MinLength)
	add(r.MaxLength != 0, "length <= %d", r.MaxLength)
	add(len(r.Payload.Bytes) > 0, "payload %x at %d", r.Payload.Bytes, r.Payload.Offset)
	add(len(r.Payload.Mask) > 0, "mask %x", r.Payload.Mask)
	return strings.Join(words, " ")
}
