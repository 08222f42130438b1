package config

import (
	"errors"
	"fmt"
	"maps"
	"math"
	"net/netip"
	"slices"
	"strings"
	"time"

	"fairlead/internal/site"
)

var ruleKind = object[site.Rule]{
	noun: "rule",
	keys: []key[site.Rule]{
		field("name", nameKind, func(r *site.Rule) *string { return &r.Name },
			"the rule's name").must(),
		field("sources", some("source", prefixKind), func(r *site.Rule) *[]netip.Prefix { return &r.Sources },
			"the clients, as addresses or prefixes"),
		field("destinations", some("destination", prefixKind), func(r *site.Rule) *[]netip.Prefix { return &r.Destinations },
			"the VIPs, as addresses or prefixes"),
		field("protocol", choice([]site.Protocol{site.TCP, site.UDP, site.ICMP}), func(r *site.Rule) *site.Protocol { return &r.Protocol },
			"the protocol"),
		field("source_ports", some("source port", portRangeKind), func(r *site.Rule) *[]site.PortRange { return &r.SourcePorts },
			"the clients' ports or ranges of ports"),
		field("ports", some("port", portRangeKind), func(r *site.Rule) *[]site.PortRange { return &r.Ports },
			"the VIPs' ports or ranges of ports"),
		field("flags", flagsKind, func(r *site.Rule) *site.TCPFlags { return &r.Flags },
			"the TCP flags that are set"),
		field("not_flags", flagsKind, func(r *site.Rule) *site.TCPFlags { return &r.NotFlags },
			"the TCP flags that are clear"),
		field("min_length", integer[uint16](1, math.MaxUint16), func(r *site.Rule) *uint16 { return &r.MinLength },
			"the least length of the IP packet"),
		field("max_length", integer[uint16](1, math.MaxUint16), func(r *site.Rule) *uint16 { return &r.MaxLength },
			"the greatest length of the IP packet"),
		field("fragments", boolKind, func(r *site.Rule) *bool { return &r.Fragments },
			"whether only fragments match").or("false"),
		field("payload", payloadKind, func(r *site.Rule) *site.Payload { return &r.Payload },
			"bytes after the TCP or UDP header"),
		field("rate", integer[uint32](0, site.MaxRate), func(r *site.Rule) *uint32 { return &r.Rate },
			"the matching packets that each balancer lets through in a second").or("0"),
		field("expires", scalar(textShape, parseTime), func(r *site.Rule) *time.Time { return &r.Expires },
			"the time at which the rule ends"),
	},
}.kind()

var payloadKind = object[site.Payload]{
	short: "bytes",
	keys: []key[site.Payload]{
		field("bytes", scalar(textShape, parseHex), func(p *site.Payload) *site.Hex { return &p.Bytes },
			"the bytes, in hexadecimal").must(),
		field("offset", integer[uint16](0, site.MaxPayloadOffset), func(p *site.Payload) *uint16 { return &p.Offset },
			"where in the payload they start").or("0"),
		field("mask", scalar(textShape, parseHex), func(p *site.Payload) *site.Hex { return &p.Mask },
			"the bits that are compared, in hexadecimal"),
	},
}.kind()

var flagsKind = refine(some("flag", choice(site.TCPFlagNames())), func(_ *decoder, _ string, _ *node, names []string) (site.TCPFlags, bool) {
	var flags site.TCPFlags
	err := flags.UnmarshalText([]byte(strings.Join(names, ",")))
	return flags, err == nil
})

var hexSeparators = strings.NewReplacer(" ", "", ":", "")

func parseHex(text string) (site.Hex, error) {
	var data site.Hex
	if err := data.UnmarshalText([]byte(hexSeparators.Replace(strings.TrimPrefix(text, "0x")))); err != nil || len(data) == 0 {
		return nil, errors.New("is not bytes in hexadecimal, two digits each, such as 17000300")
	}
	return data, nil
}

func parseTime(text string) (time.Time, error) {
	t, err := time.Parse(time.RFC3339, strings.Replace(text, " ", "T", 1))
	if err != nil {
		return t, errors.New("is not a time with its zone, such as 2030-01-31T18:00:00Z")
	}
	return t.UTC(), nil
}

// ParseRule reads a rule from the keys that it would have in a services file, for the command line. A key inside
// another is written as "payload.offset".
func ParseRule(keys map[string][]string) (site.Rule, error) {
	root := &node{form: formMapping}
	for _, path := range slices.Sorted(maps.Keys(keys)) {
		parent, name := root, path
		if outer, inner, nested := strings.Cut(path, "."); nested {
			if root.get(outer) == nil {
				root.pairs = append(root.pairs, pair{key: outer, value: &node{form: formMapping}})
			}
			parent, name = root.get(outer), inner
		}
		value := &node{form: formList}
		for _, text := range keys[path] {
			value.items = append(value.items, &node{form: formScalar, text: text})
		}
		if len(value.items) == 1 {
			value = value.items[0]
		}
		parent.pairs = append(parent.pairs, pair{key: name, value: value})
	}
	d := &decoder{}
	rule, ok := ruleKind.read(d, "rule", root)
	if err := rule.Check(); ok && err != nil {
		return rule, fmt.Errorf("rule %q: %w", rule.Name, err)
	}
	var errs []error
	for _, p := range d.errors {
		errs = append(errs, errors.New(p.Message))
	}
	return rule, errors.Join(errs...)
}
