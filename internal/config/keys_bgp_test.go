package config

import (
	"net/netip"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	"github.com/google/go-cmp/cmp/cmpopts"
)

func TestStagesHaveAttributesOfTheirOwn(t *testing.T) {
	got, err := LoadAgent(write(t, plainAgent+"  stages:\n    canary: {communities: NO_EXPORT, prepend: 2}\n    live: {med: 10, local_pref: 200}\n"))
	if err != nil {
		t.Fatal(err)
	}
	want := Stages{Canary: RouteAttributes{Communities: []string{"no-export"}, Prepend: 2}, Live: RouteAttributes{MED: 10, LocalPref: 200}}
	if diff := cmp.Diff(want, got.BGP.Stages); diff != "" {
		t.Error(diff)
	}
}

func TestBadStagesAreRefused(t *testing.T) {
	for stages, cause := range map[string]string{
		"{standby: {med: 1}}":     `unknown key "standby"`,
		"{live: {prepend: 33}}":   "from 0 to 32",
		"{live: {local_pref: 0}}": "from 1 to",
	} {
		r := refusal{plainAgent + "  stages: " + stages, 8, cause}
		_, err := LoadAgent(write(t, r.text))
		r.check(t, err)
	}
}

func TestAttributesThatNoPeerWouldGetAreWarnedOf(t *testing.T) {
	internal := agent("65000", "65001")
	for text, want := range map[string][]string{
		plainAgent + "  stages: {live: {local_pref: 200}}": {"only to peers in our own AS"},
		internal + "  stages: {canary: {prepend: 1}}":      {"only to peers in another AS"},
		internal + "  stages: {live: {local_pref: 200}}":   nil,
		plainAgent + "  stages: {canary: {prepend: 1}}":    nil,
	} {
		if r := Check(write(t, text), CheckOptions{}); !r.Valid || !sayInOrder(r.Warnings, want) {
			t.Errorf("got %+v, want warnings %q for:\n%s", r, want, text)
		}
	}
}

func withPeers(interfaces, keys string, peers ...string) string {
	return "name: lb1\nconductor: /run/api.sock\ninterfaces: " + interfaces + "\nbgp:\n  asn: 65001\n  " + keys + "\n  peers:\n    - " + strings.Join(peers, "\n    - ") + "\n"
}

func TestPeersTakeTheSpeakersBFDUnlessTheyHaveTheirOwn(t *testing.T) {
	text := withPeers("[eth0]", "bfd: {interval: 100ms, multiplier: 5}",
		`{address: "fe80::1%eth1", asn: 65000}`,
		"{interface: eth1, asn: external, bfd: false}",
		"{address: fe80::1, asn: External, bfd: true, ttl_security: yes}",
		"{address: 198.51.100.1, asn: 65000, bfd: {interval: 1s}}")
	got, err := LoadAgent(write(t, text))
	if err != nil {
		t.Fatal(err)
	}
	want := []Peer{
		{Address: netip.MustParseAddr("fe80::1%eth1"), ASN: 65000, Port: 179, BFD: BFD{100 * time.Millisecond, 5}},
		{Interface: "eth1", Port: 179},
		{Address: netip.MustParseAddr("fe80::1%eth0"), Port: 179, BFD: BFD{300 * time.Millisecond, 3}, TTLSecurity: true},
		{Address: netip.MustParseAddr("198.51.100.1"), ASN: 65000, Port: 179, BFD: BFD{time.Second, 3}},
	}
	if diff := cmp.Diff(want, got.BGP.Peers, cmpopts.EquateComparable(netip.Addr{})); diff != "" {
		t.Error(diff)
	}
	if warnings, err := sampleProblems(t, write(t, text)); err != nil || len(warnings) > 0 {
		t.Error(err, warnings)
	}
}

func TestBadPeersAreRefused(t *testing.T) {
	for peer, cause := range map[string]string{
		"{asn: 1}": `or set "interface"`,
		"{address: fe80::2, interface: eth1, asn: 1}":       "as fe80::1%eth1",
		"{address: 2001:db8::1%eth0, asn: 1}":               "only an IPv6 link-local address",
		"{address: fe80::2%, asn: 1}":                       "not an interface's name",
		"{address: fe80::1, asn: 1}":                        "fe80::1%eth0 is already listed on line 8",
		"{interface: eth1, asn: internal}":                  "or the word external",
		"{interface: eth1, asn: 0}":                         "from 1 to",
		"{interface: eth1, asn: 1, multihop: 255}":          `set "ttl_security"`,
		"{interface: eth1, asn: 1, source: 198.51.100.2}":   "over IPv6",
		"{interface: eth1, asn: 1, bfd: 100ms}":             "{interval: 100ms, multiplier: 3}",
		"{interface: eth1, asn: 1, bfd: {interval: 100}}":   "use 10ms to 1m0s",
		"{interface: eth1, asn: 1, bfd: {multiplier: 0}}":   "from 1 to 255",
		"{interface: eth1, asn: 1, bfd: {intervall: 50ms}}": `"interval"`,
	} {
		r := refusal{withPeers("[eth0]", "bfd: true", "{address: fe80::1%eth0, asn: 1}", peer), 9, cause}
		_, err := LoadAgent(write(t, r.text))
		r.check(t, err)
	}
}

func TestLinkLocalPeerOfUnknownLinkIsOnlyWarnedOf(t *testing.T) {
	r := Check(write(t, withPeers("[eth0, eth1]", "bfd: false", "{address: fe80::1, asn: 1}")), CheckOptions{})
	if !r.Valid || !sayInOrder(r.Warnings, []string{"as in fe80::1%eth0"}) {
		t.Errorf("got %+v", r)
	}
}
