package allocate

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"testing"

	"go4.org/netipx"
	"pgregory.net/rapid"

	"fairlead/internal/site"
)

func addrs(text string) (list []netip.Addr) {
	for field := range strings.FieldsSeq(text) {
		list = append(list, netip.MustParseAddr(field))
	}
	return list
}

func pool(name string, ranges ...string) Pool {
	p := Pool{Name: name}
	for _, r := range ranges {
		p.Ranges = append(p.Ranges, netipx.MustParseIPRange(r))
	}
	return p
}

func tcp(number uint16) []Port { return []Port{{site.TCP, number}} }

var dual = []Family{IPv4, IPv6}

func TestAssign(t *testing.T) {
	team, spare := pool("team", "10.1.0.1-10.1.0.9"), pool("spare", "10.2.0.1-10.2.0.9")
	team.Tenants, spare.OnRequest = []string{"blue"}, true
	pools := []Pool{team, spare, pool("main", "10.0.0.1-10.0.0.2", "fd00::1-fd00::1")}
	file := []site.Frontend{{
		Name: "web", Addresses: []netip.Prefix{netip.MustParsePrefix("10.0.0.1/32")}, Protocol: site.TCP, Ports: []site.PortRange{{First: 80, Last: 90}},
	}}

	for name, c := range map[string]struct {
		outside  Outside
		requests []Request
		// want has each request's addresses, then after a "!" part of its error.
		want []string
	}{
		"lowest first, until full": {requests: []Request{{}, {}, {}}, want: []string{"10.0.0.1", "10.0.0.2", "!no IPv4 address is free"}},
		"a holder beats those before it": {
			requests: []Request{{}, {Addresses: addrs("10.0.0.1")}, {Held: addrs("10.0.0.1")}},
			want:     []string{"10.0.0.2", "!belongs to r2", "10.0.0.1"},
		},
		"a named address beats any":      {requests: []Request{{}, {Addresses: addrs("10.0.0.1")}}, want: []string{"10.0.0.2", "10.0.0.1"}},
		"the second of two holders goes": {requests: []Request{{Held: addrs("10.0.0.2")}, {Held: addrs("10.0.0.2")}}, want: []string{"10.0.0.2", "10.0.0.1"}},
		"held outside every pool":        {requests: []Request{{Held: addrs("10.9.9.9"), Pool: "gone"}}, want: []string{"10.9.9.9"}},
		"a move frees the old address only later": {
			requests: []Request{{Held: addrs("10.0.0.1"), Pool: "spare", Move: true}, {}, {}},
			want:     []string{"10.2.0.1", "10.0.0.2", "!no IPv4"},
		},
		"a failed move keeps the address": {
			requests: []Request{{Held: addrs("10.0.0.1"), Addresses: addrs("10.9.9.9")}, {Held: addrs("10.0.0.2"), Pool: "gone", Move: true}},
			want:     []string{"10.0.0.1!in no pool", `10.0.0.2!no pool "gone"`},
		},
		"tenants": {
			requests: []Request{{Tenant: "blue"}, {Tenant: "red", Pool: "team"}, {Tenant: "red", Addresses: addrs("10.1.0.5")}},
			want:     []string{"10.1.0.1", `!not open to "red"`, `!not open to "red"`},
		},
		"address and pool disagree": {requests: []Request{{Pool: "main", Addresses: addrs("10.2.0.1")}}, want: []string{`!in pool "spare"`}},
		"address of another family": {requests: []Request{{Addresses: addrs("fd00::1")}}, want: []string{"!one too many"}},
		"both families or none": {
			requests: []Request{{Families: dual}, {Families: dual}, {Families: dual, AnyFamily: true}, {Families: dual, AnyFamily: true}},
			want:     []string{"10.0.0.1 fd00::1", "!no IPv6", "10.0.0.2", "!no IPv4"},
		},
		"a family is added, another dropped": {
			requests: []Request{{Families: []Family{IPv6, IPv4}, Held: addrs("10.0.0.2")}, {Held: addrs("10.0.0.1 fd00::9")}},
			want:     []string{"fd00::1 10.0.0.2", "10.0.0.1"},
		},
		"sharing": {
			requests: []Request{
				{Share: "k", Ports: tcp(53)}, {Share: "k", Ports: []Port{{site.UDP, 53}}}, {Share: "k", Ports: tcp(53)}, {Share: "other", Ports: tcp(1)},
			},
			want: []string{"10.0.0.1", "10.0.0.1", "10.0.0.2", "!no IPv4"},
		},
		"sharing a named address": {
			outside: Outside{Taken: map[netip.Addr]string{addrs("10.0.0.2")[0]: "r0"}},
			requests: []Request{
				{Share: "k", Ports: tcp(1), Held: addrs("10.0.0.2")},
				{Share: "k", Ports: tcp(1), Addresses: addrs("10.0.0.2")},
				{Share: "k", Ports: tcp(2), Addresses: addrs("10.0.0.2")},
			},
			want: []string{"10.0.0.2", "!r0 has tcp port 1", "10.0.0.2"},
		},
		"taken outside": {
			outside:  Outside{Taken: map[netip.Addr]string{addrs("10.0.0.1")[0]: "node n"}},
			requests: []Request{{}, {Addresses: addrs("10.0.0.1")}},
			want:     []string{"10.0.0.2", "!in use by node n"},
		},
		"a VIP of the services file": {
			outside:  Outside{Services: file},
			requests: []Request{{}, {Ports: tcp(85), Addresses: addrs("10.0.0.1")}, {Ports: tcp(91), Addresses: addrs("10.0.0.1")}},
			want:     []string{"10.0.0.2", `!service "web"`, "10.0.0.1"},
		},
	} {
		t.Run(name, func(t *testing.T) {
			for i := range c.requests {
				r := &c.requests[i]
				if r.Name = fmt.Sprint("r", i); r.Families == nil {
					r.Families = []Family{IPv4}
				}
			}
			for i, got := range Assign(pools, c.outside, c.requests) {
				want, cause, fails := strings.Cut(c.want[i], "!")
				if !slices.Equal(got.Addresses, addrs(want)) || fails != (got.Err != nil) || !strings.Contains(fmt.Sprint(got.Err), cause) {
					t.Errorf("request %d got %v, %v; want %s", i, got.Addresses, got.Err, c.want[i])
				}
			}
		})
	}
}

func TestAHugeOutsidePrefixIsNotSteppedThrough(t *testing.T) {
	outside := Outside{Services: []site.Frontend{{Addresses: []netip.Prefix{netip.MustParsePrefix("fd00::/64")}}}}
	got := Assign([]Pool{pool("p", "fd00::-fd00:0:0:2::")}, outside, []Request{{Families: []Family{IPv6}}})
	if want := addrs("fd00:0:0:1::"); !slices.Equal(got[0].Addresses, want) {
		t.Errorf("got %v, want %v", got, want)
	}
}

func TestHoldersKeepTheirAddressesInAnyOrderOfEvents(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		var requests []Request
		pools, made := []Pool{pool("p", "10.0.0.1-10.0.0.2")}, 0
		t.Repeat(map[string]func(*rapid.T){
			"create": func(t *rapid.T) {
				made++
				requests = append(requests, Request{
					Name: fmt.Sprint(made), Families: []Family{IPv4}, Pool: "p",
					Share: rapid.SampledFrom([]string{"", "", "k"}).Draw(t, "share"), Ports: tcp(rapid.Uint16Range(1, 3).Draw(t, "port")),
				})
			},
			"delete": func(t *rapid.T) {
				if len(requests) > 0 {
					i := rapid.IntRange(0, len(requests)-1).Draw(t, "which")
					requests = slices.Delete(requests, i, i+1)
				}
			},
			"reorder": func(t *rapid.T) { requests = rapid.Permutation(requests).Draw(t, "order") },
			"edit the pool": func(t *rapid.T) {
				first := rapid.IntRange(1, 4).Draw(t, "first")
				pools = []Pool{pool("p", fmt.Sprintf("10.0.0.%d-10.0.0.%d", first, first+rapid.IntRange(0, 2).Draw(t, "more")))}
			},
			"": func(t *rapid.T) {
				holders, waiting := map[netip.Addr][]Request{}, false
				for i, result := range Assign(pools, Outside{}, requests) {
					r := &requests[i]
					if r.Held != nil && !slices.Equal(r.Held, result.Addresses) {
						t.Fatalf("%s moved from %v to %v", r.Name, r.Held, result.Addresses)
					}
					r.Held, waiting = result.Addresses, waiting || result.Addresses == nil
					for _, addr := range r.Held {
						for _, other := range holders[addr] {
							if r.Share == "" || r.Share != other.Share || r.Ports[0] == other.Ports[0] {
								t.Fatalf("%v is given to both %v and %v", addr, other, *r)
							}
						}
						holders[addr] = append(holders[addr], *r)
					}
				}
				for addr := pools[0].Ranges[0].From(); waiting && pools[0].Contains(addr); addr = addr.Next() {
					if holders[addr] == nil {
						t.Fatalf("%v is free while a request waits", addr)
					}
				}
			},
		})
	})
}
