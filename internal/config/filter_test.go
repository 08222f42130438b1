package config

import (
	"encoding/json"
	"fmt"
	"net/netip"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"

	"fairlead/internal/site"
)

func TestRuleIsTheSameFromFileCommandLineAndStore(t *testing.T) {
	want := site.Rule{
		Name:         "odd",
		Sources:      []netip.Prefix{netip.MustParsePrefix("203.0.113.0/24"), netip.MustParsePrefix("2001:db8::1/128")},
		Destinations: []netip.Prefix{netip.MustParsePrefix("192.0.2.10/32")},
		Protocol:     site.TCP,
		SourcePorts:  []site.PortRange{{Last: 1023}},
		Ports:        []site.PortRange{{}, {First: 80, Last: 80}},
		Flags:        0x03, NotFlags: 0x10, MinLength: 40, MaxLength: 100, Fragments: true, Rate: 5,
		Payload: site.Payload{Offset: 2, Bytes: site.Hex{0x00, 0x17}, Mask: site.Hex{0xf0, 0xff}},
		Expires: time.Date(2030, 1, 31, 17, 0, 0, 0, time.UTC),
	}
	file, err := ParseServices("s.yaml", []byte(`services: []
filter:
  - {name: odd, sources: [203.0.113.0/24, "2001:db8::1"], destinations: 192.0.2.10, protocol: TCP, source_ports: 0-1023,
     ports: [0, 80], flags: [SYN, fin], not_flags: ack, min_length: 40, max_length: 100, fragments: yes, rate: 5,
     payload: {offset: 2, bytes: 0017, mask: "f0 ff"}, expires: 2030-01-31T18:00:00+01:00}
`))
	if err != nil {
		t.Fatal(err)
	}
	typed, err := ParseRule(map[string][]string{
		"name": {"odd"}, "sources": {"203.0.113.0/24", "2001:db8::1"}, "destinations": {"192.0.2.10"}, "protocol": {"tcp"},
		"source_ports": {"0-1023"}, "ports": {"0", "80"}, "flags": {"syn", "fin"}, "not_flags": {"ack"}, "min_length": {"40"},
		"max_length": {"100"}, "fragments": {"true"}, "rate": {"5"}, "expires": {"2030-01-31 17:00:00Z"},
		"payload.bytes": {"0x0017"}, "payload.offset": {"2"}, "payload.mask": {"f0:ff"},
	})
	if err != nil {
		t.Fatal(err)
	}
	var stored site.Rule
	data, _ := json.Marshal(want)
	if err := json.Unmarshal(data, &stored); err != nil {
		t.Fatal(err)
	}
	if diff := cmp.Diff([]site.Rule{want, want, want}, append(file.Filter, typed, stored), compareAddresses); diff != "" {
		t.Error(diff)
	}
}

func TestBadRulesAreRefusedWithTheirLine(t *testing.T) {
	ports := func(n int) string { return "[" + strings.Repeat("80, ", n) + "]" }
	var many strings.Builder
	for i := range site.MaxRules {
		fmt.Fprintf(&many, "ports: 1}\n  - {name: r%d, ", i)
	}
	for keys, want := range map[string]string{
		"fragments: false":                              `:3: rule "r": it would drop every packet`,
		"sources: []":                                   `:3: rule "r": sources is empty`,
		"sources: 203.0.113.1/24":                       "has host bits set",
		"source: 203.0.113.1":                           `did you mean "sources"?`,
		"protocol: icmp, ports: 80":                     "need protocol tcp or udp",
		"protocol: udp, flags: syn":                     "flags need protocol tcp",
		"flags: [syn, ack], not_flags: ack":             "ack cannot be both set and clear",
		"flags: sin":                                    `flag "sin" is unknown`,
		"ports: 0-x":                                    `port "0-x" is not a number`,
		"min_length: 100, max_length: 50":               "no length is at least 100",
		"payload: abc":                                  "two digits each",
		"payload: " + strings.Repeat("ab", 33):          "at most 32 bytes",
		"payload: {bytes: abcd, mask: ff}":              "2 bytes and its mask 1",
		"ports: 1, expires: tomorrow":                   "is not a time",
		`sources: 203.0.113.1, destinations: "2001::1"`: "different families",
		"ports: 1}\n  - {name: r, ports: 2":             `:4: rule "r": the name is taken; rename one (see line 3)`,
		many.String() + "ports: 1":                      "more than 2000 rules",

		"ports: " + ports(101) + ", source_ports: " + ports(100):                          "its lists make more than 10000",
		"ports: 1}\n  - {name: s, ports: " + ports(100) + ", source_ports: " + ports(100): "filter: its lists would make more than 10000",
	} {
		_, err := ParseServices("s.yaml", []byte("services: []\nfilter:\n  - {name: r, "+keys+"}\n"))
		if err == nil || !strings.Contains(err.Error(), want) || strings.Contains(err.Error(), "\n") {
			t.Errorf("%.60s: got %v, want one error with %q", keys, err, want)
		}
	}
}
