package config

import (
	"errors"
	"fmt"
	"net/netip"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	"github.com/google/go-cmp/cmp/cmpopts"
	"golang.org/x/text/encoding/unicode"
	"pgregory.net/rapid"

	"fairlead/internal/schema"
	"fairlead/internal/site"
)

const plainServices = `services:
  - name: web
    addresses: [192.0.2.10, "2001:db8::"]
    protocol: tcp
    ports: [80, 8000-8099]
    backends:
      - {name: a, address: 198.51.100.11, weight: 10}
      - address: 198.51.100.12
        drain: true
`

const jsonServices = `{
	"$schema": "https://example.com/services.json",
	"services": [{
		"name": "web", "addresses": ["192.0.2.10\/32", "2001:db8::"], "ports": [80, "8000-8099"],
		"backends": [{"name":"a","address":"198.51.100.11","weight":10.0}, {"address": "198.51.100.12", "drain": true}]
	}]
}`

var compareAddresses = cmpopts.EquateComparable(netip.Addr{}, netip.Prefix{})

// edit returns text with each old, which must be there, replaced by the string after it.
func edit(text string, pairs ...string) string {
	for i := 0; i < len(pairs); i += 2 {
		if !strings.Contains(text, pairs[i]) {
			panic("no " + pairs[i] + " to replace")
		}
		text = strings.ReplaceAll(text, pairs[i], pairs[i+1])
	}
	return text
}

func web(pairs ...string) string { return edit(plainServices, pairs...) }

const adaptive = "engine: xdp\n    table: adaptive"

// with returns the plain file with more keys in its service, from line 4.
func with(keys ...string) string { return web("protocol: tcp", strings.Join(keys, "\n    ")) }

func inUTF16(order unicode.Endianness, bom unicode.BOMPolicy) string {
	text, _ := unicode.UTF16(order, bom).NewEncoder().String(web("\n", "\r\n"))
	return text
}

var utf16WithoutBOM = inUTF16(unicode.LittleEndian, unicode.IgnoreBOM)

var sameServices = map[string]string{
	"plain":              plainServices,
	"BOM":                "\ufeff" + plainServices,
	"CRLF":               web("\n", "\r\n"),
	"CR":                 web("\n", "\r"),
	"UTF-16LE":           inUTF16(unicode.LittleEndian, unicode.UseBOM),
	"UTF-16BE":           inUTF16(unicode.BigEndian, unicode.UseBOM),
	"Latin-1 comment":    "# Z\xfcrich\n" + plainServices,
	"non-breaking space": web(" ", "\u00a0"),
	"zero-width space":   web("192.0.2.10", "\u200b192.0.2.10"),
	"document markers":   "# site\n---\n" + plainServices + "---\n",
	"Markdown fence":     "```yaml\n" + plainServices + "```\n",
	"no last line end":   strings.TrimSpace(plainServices),
	"upper case":         web("tcp", "TCP", "db8", "DB8"),
	"quoted numbers":     web("[80,", `["80",`, "weight: 10", "weight: '10'"),
	"padded numbers":     web("[80,", `[" 80 ",`),
	"leading zeros":      web("[80,", "[080,", "weight: 10", "weight: 010"),
	"yes":                web("true", "Yes"),
	"weight 0":           web("drain: true", "weight: 0"),
	"spaced range":       web("8000-8099", "8000 \u2013 8099"),
	"full-length prefix": web("192.0.2.10", "192.0.2.10/32", "100.11", "100.11/32"),
	"bare IPv6":          web(`[192.0.2.10, "2001:db8::"]`, "\n      - 192.0.2.10\n      - 2001:db8::"),
	"one service":        web("  - name: web", "    name: web"),
	"defaults written":   web("protocol: tcp", "engine: ipvs\n    table: maglev\n    encap: fou\n    hash: flow\n    stage: live\n    health: tcp\n    when_down: keep"),
	"merge keys":         "x-a: &a {protocol: tcp, name: other}\nx-b: &b {protocol: udp}\n" + web("protocol: tcp", "<<: [*a, *b]"),
	"alias":              "x-port: &http 80\n" + web("[80,", "[*http,"),
	"JSON":               jsonServices,
}

func TestServicesReadTheSameHoweverSaved(t *testing.T) {
	want := &site.Spec{
		Tunnel: site.Tunnel{Ports: site.DefaultTunnelPorts()},
		Services: []site.Service{{
			Frontend: site.Frontend{
				Name:      "web",
				Addresses: []netip.Prefix{netip.MustParsePrefix("192.0.2.10/32"), netip.MustParsePrefix("2001:db8::/128")},
				Protocol:  site.TCP, Ports: []site.PortRange{{First: 80, Last: 80}, {First: 8000, Last: 8099}},
				Engine: site.IPVS, Table: site.Maglev, Encap: site.FOU, Hash: site.HashFlow, Stage: site.Live, WhenDown: site.Keep,
			},
			Health:        &site.HealthCheck{Probe: site.ProbeTCP, Port: 80, Interval: 2 * time.Second, Timeout: time.Second, Rise: 2, Fall: 3},
			DrainDeadline: site.DefaultDrainDeadline,
			Backends: []site.Backend{
				{Name: "a", Address: netip.MustParseAddr("198.51.100.11"), Weight: 10},
				{Name: "198.51.100.12", Address: netip.MustParseAddr("198.51.100.12")},
			},
		}},
	}
	for name, text := range sameServices {
		t.Run(name, func(t *testing.T) {
			got, err := ParseServices("s.yaml", []byte(text))
			if err != nil {
				t.Fatal(err)
			}
			if diff := cmp.Diff(want, got, compareAddresses); diff != "" {
				t.Error(diff)
			}
		})
	}
}

func TestGroupsAndSingleValues(t *testing.T) {
	got, err := ParseServices("s.yaml", []byte(`
tunnel: {sources: 198.51.100.0/24, ports: {gue: 6080}}
groups: {edge: "2001:DB8::1"}
services: {name: default/dns, addresses: 192.0.2.0/28, ports: 53, protocol: udp, engine: xdp, hash: source, group: edge}`))
	if err != nil {
		t.Fatal(err)
	}
	want := &site.Spec{
		Tunnel: site.Tunnel{Sources: []netip.Prefix{netip.MustParsePrefix("198.51.100.0/24")}, Ports: site.TunnelPorts{FOU4: 5555, FOU6: 5556, GUE: 6080}},
		Services: []site.Service{{
			Frontend: site.Frontend{
				Name: "default/dns", Addresses: []netip.Prefix{netip.MustParsePrefix("192.0.2.0/28")},
				Protocol: site.UDP, UDP: site.Connected, Ports: []site.PortRange{{First: 53, Last: 53}},
				Engine: site.XDP, Table: site.Maglev, Encap: site.FOU, Hash: site.HashSource, Stage: site.Live, WhenDown: site.Keep,
			},
			DrainDeadline: site.DefaultDrainDeadline,
			Group:         "edge",
			Backends:      []site.Backend{{Name: "2001:db8::1", Address: netip.MustParseAddr("2001:db8::1"), Weight: 1}},
		}},
	}
	if diff := cmp.Diff(want, got, compareAddresses); diff != "" {
		t.Error(diff)
	}
}

// refusal is a file with exactly one error.
type refusal struct {
	text string
	line int
	says string
}

func (r refusal) check(t *testing.T, err error) {
	t.Helper()
	e, ok := errors.AsType[*schema.Error](err)
	if !ok || len(e.Problems) != 1 || e.Problems[0].Line != r.line || !strings.Contains(e.Problems[0].Message, r.says) {
		t.Errorf("got:\n%v\nwant one error on line %d that says: %s", err, r.line, r.says)
	}
}

func second(keys string) string { return plainServices + "  - {" + keys + "}\n" }

func cutAt(text, word string) string {
	before, _, _ := strings.Cut(text, word)
	return before
}

func aliasBomb() string {
	text := "x-0: &a0 [x, x, x, x, x, x, x, x, x, x]\n"
	for i := 1; i < 12; i++ {
		text += fmt.Sprintf("x-%d: &a%d [%s]\n", i, i, strings.Repeat(fmt.Sprintf("*a%d, ", i-1), 10))
	}
	return text
}

var badServices = map[string]refusal{
	"empty":                {"", 1, "is empty"},
	"only comments":        {"# services\n---\n", 1, "is empty"},
	"cut after a key":      {"services:\n", 1, "services has no value"},
	"cut after a dash":     {plainServices + "  -\n", 10, "service has no value"},
	"cut in a list":        {cutAt(plainServices, "8000"), 5, "cut short"},
	"cut before backends":  {cutAt(plainServices, "    backends"), 2, "has no backends"},
	"cut JSON":             {cutAt(jsonServices, "weight"), 5, "not valid JSON"},
	"zero-filled tail":     {plainServices + "\x00\x00", 10, "half written"},
	"two documents":        {plainServices + "---\n" + plainServices, 10, "second document"},
	"a list at the top":    {"- name: web\n", 1, "holds a list"},
	"tab indent":           {web("    ports", "\tports"), 5, "not tabs"},
	"bad indent":           {web("        drain", "     drain"), 9, "indentation"},
	"unknown anchor":       {web("tcp", "*proto"), 4, "define it"},
	"anchor inside itself": {"x-a: &a [*a]\n", 1, "must come after"},
	"alias bomb":           {aliasBomb(), 7, "aliases written out"},
	"deep nesting":         {"services: " + strings.Repeat("[", 100) + strings.Repeat("]", 100), 1, "nested more than 32"},
	"tag":                  {web("tcp", "!include x"), 4, `tag "!include"`},
	"template":             {web("tcp", "{{ protocol }}"), 4, "template"},
	"variable":             {web("192.0.2.10", "${VIP}"), 3, "cannot use variables"},
	"agent file":           {plainAgent, 1, "keys of an agent file"},

	"repeated key":    {web("protocol: tcp", "ports: 81"), 5, `"ports" is repeated; it is first set on line 4`},
	"unknown key":     {web("protocol", "protcol"), 4, `service "web": unknown key "protcol"; did you mean "protocol"?`},
	"misspelt needed": {web("ports", "port"), 5, `did you mean "ports"?`},
	"misspelt either": {web("backends", "Backends"), 6, `did you mean "backends"?`},
	"nested x- key":   {web("protocol", "x-note"), 4, "unknown key"},
	"no space":        {web("weight: 10", "weight:10"), 7, `put a space after "weight:"`},
	"unknown value":   {web("protocol: tcp", "engine: xpd"), 4, `did you mean "xdp"?`},
	"missing key":     {web("    ports: [80, 8000-8099]\n", ""), 2, `key "ports" is missing`},
	"udp on tcp":      {web("protocol: tcp", "udp: datagram"), 4, `needs protocol "udp"`},
	"unsafe name":     {web("name: web", `name: "a b;c"`), 2, "only ASCII letters"},
	"dots as name":    {web("name: web", "name: a/../b"), 2, "may not start"},
	"long name":       {web("name: web", "name: "+strings.Repeat("n", 129)), 2, "longer than 128"},

	"bad address":     {web("192.0.2.10", "192.0.2.300"), 3, `"192.0.2.300" is not an IP address`},
	"octal address":   {web("192.0.2.10", "192.0.2.010"), 3, "leading zero"},
	"host bits":       {web("192.0.2.10", "203.0.113.200/28"), 3, "write 203.0.113.192/28"},
	"bad length":      {web("192.0.2.10", "192.0.2.0/33"), 3, "0 to 32"},
	"mapped":          {web("192.0.2.10", `"::ffff:192.0.2.10"`), 3, "write 192.0.2.10"},
	"zoned":           {web("2001:db8::", "fe80::1%eth0"), 3, "has a zone"},
	"multicast":       {web("192.0.2.10", "224.0.0.5"), 3, "multicast"},
	"unspecified":     {web("198.51.100.11", "0.0.0.0"), 7, "unspecified"},
	"alias range":     {web("198.51.100.11", "240.0.0.1"), 7, "aliases"},
	"backend port":    {web("198.51.100.12", "198.51.100.12:80"), 8, "has a port"},
	"backend prefix":  {web("198.51.100.12", "198.51.100.12/24"), 8, "without the /24"},
	"backend in VIP":  {web("198.51.100.11", "192.0.2.10"), 7, `inside the VIP 192.0.2.10/32 of service "web"`},
	"bad port":        {web("[80,", "[80x,"), 5, `port "80x" is not a number`},
	"port 0":          {web("[80,", "[0,"), 5, "1 to 65535"},
	"port 65536":      {web("8099", "65536"), 5, "up to 65535"},
	"backwards range": {web("8000-8099", "90-81"), 5, "write 81-90"},
	"no brackets":     {web("[80, 8000-8099]", "80, 443"), 5, "square brackets"},
	"no ports":        {web("[80, 8000-8099]", "[]"), 5, "ports is empty"},
	"port twice":      {web("[80,", "[8080,"), 5, "port 8080 is listed twice"},
	"address twice":   {web(`"2001:db8::"`, "192.0.2.0/24"), 3, "192.0.2.10 is listed twice"},
	"negative weight": {web("weight: 10", "weight: -1"), 7, `backend "a": weight "-1" is not a whole number`},
	"bad boolean":     {web("true", "maybe"), 9, "neither true nor false"},
	"blank value":     {web(" true", ""), 9, "drain has no value"},

	"tunnel ports":   {plainServices + "tunnel:\n  ports:\n    fou6: 5555\n", 12, "fou4 and fou6 are both 5555"},
	"backend twice":  {plainServices + "      - 198.51.100.12\n", 10, "already listed; remove one, and use weight for a larger share (see line 8)"},
	"service twice":  {second("name: web, addresses: 192.0.2.11, ports: 80, backends: 10.0.0.1"), 10, "the name is taken; rename one (see line 2)"},
	"two addresses":  {second("name: b, addresses: 192.0.2.11, ports: 80, backends: {name: a, address: 10.0.0.1}"), 10, "198.51.100.11 elsewhere; a name has one address site-wide, so rename one (see line 7)"},
	"two names":      {second("name: b, addresses: 192.0.2.11, ports: 80, backends: 198.51.100.11"), 10, `that of backend "a"`},
	"no backends":    {second("name: b, addresses: 192.0.2.11, ports: 80, backends: []"), 10, "backends is empty"},
	"unknown group":  {second("name: b, addresses: 192.0.2.11, ports: 80, group: egde") + "groups: {edge: 10.0.0.1}", 10, `did you mean "edge"?`},
	"group and list": {web("protocol: tcp", "group: edge") + "groups: {edge: 10.0.0.1}", 4, "keep one"},
	"overlap":        {second("name: b, addresses: 192.0.2.0/24, ports: 8099-9000, backends: 10.0.0.1"), 10, `service "b": it overlaps service "web" on 192.0.2.10, tcp port 8099`},

	"twice in a shared group": {"groups:\n  g:\n  - 10.0.0.1\n  - 10.0.0.1\n" + edit(manyServices(2, ""), "backends: 10.0.0.1", "group: g"), 4, `group "g": backend "10.0.0.1" is already listed`},
	"bad unused group":        {plainServices + "groups: {old: 224.0.0.1}", 10, "multicast"},
	"misspelt probe":          {with("health: {htp: /, status: 200}"), 4, `did you mean "http"?`},
	"bad interval":            {with("health: {interval: soon}"), 4, "not a duration"},
	"health list":             {with("health: [tcp]"), 4, "not a list"},
	"half a session":          {with("session: {offset: 1}", "hash: session", "protocol: udp", adaptive), 4, `key "length" is missing`},
	"tunnel as a word":        {plainServices + "tunnel: fou", 10, "tunnel needs keys"},

	"null weight":     {web("weight: 10", "weight: null"), 7, "weight has no value"},
	"tilde":           {web("tcp", "~"), 4, "protocol has no value"},
	"null list":       {with("clients: null"), 4, "clients has no value"},
	"null health":     {with("health: null"), 4, "health has no value"},
	"empty text":      {web("weight: 10", `weight: ""`), 7, "not a whole number"},
	"no clients":      {with("clients: []"), 4, "clients is empty"},
	"adaptive IPVS":   {with("table: adaptive"), 4, `service "web": table "adaptive" needs engine "xdp"; IPVS can only run "maglev"`},
	"maglev buckets":  {with("buckets: 1024"), 4, `needs table "adaptive"`},
	"odd buckets":     {with("buckets: 1000", adaptive), 4, "use 512 or 1024"},
	"few buckets":     {with("buckets: 1", adaptive), 4, "2 backends and only 1 buckets"},
	"many buckets":    {with("buckets: 2097152", adaptive), 4, "from 1 to 1048576"},
	"GUE on IPVS":     {with("encap: gue"), 4, `needs engine "xdp"`},
	"QUIC on TCP":     {with("hash: quic", adaptive), 4, `needs protocol "udp"`},
	"QUIC on maglev":  {with("hash: quic", "protocol: udp"), 4, `needs table "adaptive"`},
	"no session":      {with("hash: session", "protocol: udp", adaptive), 4, "needs the bytes"},
	"stray session":   {with("session: {offset: 1, length: 3}"), 4, `needs hash "session"`},
	"long session":    {with("session: {offset: 1, length: 17}", "hash: session", "protocol: udp", adaptive), 4, "from 1 to 16"},
	"no canary":       {with("stage: canary"), 4, `list them under "canary"`},
	"two stages":      {second("name: b, addresses: 192.0.2.0/24, ports: 81, stage: standby, backends: 10.0.0.1"), 10, `is standby and shares 192.0.2.10 with service "web", which is live`},
	"two canaries":    {with("stage: canary", "canary: lb1") + "  - {name: b, addresses: 192.0.2.10, ports: 81, stage: canary, canary: lb2, backends: 10.0.0.1}", 11, `canary on "lb2"`},
	"health word":     {with("health: htp"), 4, `did you mean "http"?`},
	"two probes":      {with("health: {http: /, dns: a}"), 4, "keep one"},
	"health URL":      {with("health: {http: 'http://a/b'}"), 4, "is a URL"},
	"health path":     {with("health: {http: healthz}"), 4, `starts with "/"`},
	"space in path":   {with("health: {http: /a b}"), 4, "%20"},
	"header in host":  {with(`health: {http: /, host: "a\r\nb: c"}`), 4, "is not a host"},
	"status on TCP":   {with("health: {status: 200}"), 4, `needs "http" or "https"`},
	"orderly DNS":     {with("health: {dns: example.com, orderly_close: true}"), 4, `"orderly_close" needs a check by "tcp"`},
	"bad query":       {with("health: {dns: a..b}"), 4, "not a domain name"},
	"slow timeout":    {with("health: {timeout: 3s}"), 4, "longer than interval 2s"},
	"no UDP check":    {with("health: {interval: 1s}", "protocol: udp"), 4, "names no check"},
	"port for tunnel": {with("health: {tcp: false, tunnel: true, port: 80}"), 4, "has no use"},
}

func TestBadServicesAreRefusedWithPlaceAndCause(t *testing.T) {
	for name, r := range badServices {
		t.Run(name, func(t *testing.T) {
			got, err := ParseServices("s.yaml", []byte(r.text))
			r.check(t, err)
			if got != nil {
				t.Error("a result came with the error")
			}
		})
	}
}

func TestEveryErrorIsReportedInOnePass(t *testing.T) {
	text := edit(second("name: b, addresses: 192.0.2.10, ports: 80, backends: 10.0.0.1"), "tcp", "tcp\n    engine: dpdk", "weight: 10", "weight: -1")
	_, err := ParseServices("s.yaml", []byte(text))
	want := `s.yaml:5: service "web": engine "dpdk" is unknown; use ipvs or xdp
s.yaml:8: service "web": backend "a": weight "-1" is not a whole number from 0 to 1000000
s.yaml:11: service "b": it overlaps service "web" on 192.0.2.10, tcp port 80; give them different addresses or ports (see line 6)`
	if err == nil || err.Error() != want {
		t.Errorf("got:\n%v\nwant:\n%s", err, want)
	}
}

func TestLimitsAreEnforced(t *testing.T) {
	_, err := ParseServices("s.yaml", make([]byte, MaxFileSize+1))
	refusal{line: 1, says: "limit of 8 MiB"}.check(t, err)

	_, err = ParseServices("s.yaml", largeSite(1, 4094))
	refusal{line: 5, says: "room for only 4093"}.check(t, err)

	_, err = ParseServices("s.yaml", []byte(manyServices(site.MaxServices+1, "")))
	refusal{line: site.MaxServices + 2, says: "more than 10000 services"}.check(t, err)

	_, err = ParseServices("s.yaml", []byte("services:\n"+strings.Repeat("- x\n", 1000)))
	if e, ok := errors.AsType[*schema.Error](err); !ok || len(e.Problems) != 101 || !strings.HasSuffix(e.Error(), "first 100 are shown") {
		t.Errorf("1,000 errors were not cut to 100: %v", err)
	}
}

func TestOverlapsAgreeWithComparingEveryPair(t *testing.T) {
	type frontend struct {
		prefix      netip.Prefix
		protocol    string
		first, last int
	}
	rapid.Check(t, func(t *rapid.T) {
		var all []frontend
		text, want := "services:\n", false
		for i := range rapid.IntRange(2, 6).Draw(t, "services") {
			addr := netip.AddrFrom4([4]byte{192, 0, 2, rapid.ByteMax(15).Draw(t, "address")})
			f := frontend{
				prefix:   netip.PrefixFrom(addr, rapid.IntRange(28, 32).Draw(t, "bits")).Masked(),
				protocol: rapid.SampledFrom([]string{"tcp", "udp"}).Draw(t, "protocol"),
				first:    rapid.IntRange(1, 12).Draw(t, "port"),
			}
			f.last = f.first + rapid.IntRange(0, 2).Draw(t, "width")
			for _, o := range all {
				want = want || o.protocol == f.protocol && o.prefix.Overlaps(f.prefix) && o.first <= f.last && f.first <= o.last
			}
			all = append(all, f)
			text += fmt.Sprintf("- {name: s%d, addresses: %v, protocol: %s, ports: %d-%d, backends: 10.0.0.1}\n", i, f.prefix, f.protocol, f.first, f.last)
		}
		if _, err := ParseServices("s.yaml", []byte(text)); (err != nil) != want {
			t.Fatalf("overlap is %v, but the error is %v, for:\n%s", want, err, text)
		}
	})
}

// largeSite has two prefixes for each service, and backends of its own.
func largeSite(services, backendsEach int) []byte {
	text := []byte("services:\n")
	for i := range services {
		text = fmt.Appendf(text, "  - name: s%d\n    addresses: [100.%d.%d.0/24, \"2001:db8:%x::/120\"]\n    ports: [80, 443]\n    backends:\n", i, 64+i>>8, i&255, i)
		for j := i * backendsEach; j < (i+1)*backendsEach; j++ {
			text = fmt.Appendf(text, "      - {name: b%d, address: 10.%d.%d.%d}\n", j, j>>16, j>>8&255, j&255)
		}
	}
	return text
}

func BenchmarkParseServices(b *testing.B) {
	for _, services := range []int{100, 1000} {
		b.Run(fmt.Sprint(services), func(b *testing.B) {
			data := largeSite(services, 10)
			for b.Loop() {
				if _, err := ParseServices("s.yaml", data); err != nil {
					b.Fatal(err)
				}
			}
		})
	}
}
