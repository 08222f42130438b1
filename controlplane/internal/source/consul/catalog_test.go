package consul

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"

	"fairlead/internal/config"
	"fairlead/internal/consul"
	"fairlead/internal/site"
	"fairlead/internal/snapshot"
)

var web = site.CatalogQuery{Service: "web"}

func address(node string) netip.Addr { return netip.AddrFrom4([4]byte{198, 51, 100, node[0]}) }

// answer reads nodes such as "a b? c!", which are passing, unchecked and critical.
func answer(text string) (instances []consul.Instance) {
	for word := range strings.FieldsSeq(text) {
		condition := map[string]consul.Condition{"?": consul.Unchecked, "!": consul.Critical}[word[1:]]
		instances = append(instances, consul.Instance{Node: word[:1], Address: address(word).String(), Weight: 1, Condition: condition})
	}
	return instances
}

// describe writes backends as "a b! c?", which are up, failing and without a verdict.
func describe(r Result) string {
	var words []string
	for _, b := range r.Backends["web"] {
		state := r.Verdicts[site.Membership{Service: "web", Backend: b.Address}].State
		words = append(words, b.Name+map[site.HealthState]string{site.Failing: "!", "": "?"}[state])
	}
	return strings.Join(words, " ")
}

func TestBadNewsCountsOnlyOnceItHasLasted(t *testing.T) {
	const noAnswer = "-"
	type step struct {
		second       int
		answer, want string
	}
	file := &site.Spec{Services: []site.Service{{Frontend: site.Frontend{Name: "web"}, Consul: web}}}
	for name, steps := range map[string][]step{
		"a failed check":            {{0, "a b", "a b"}, {1, "a b!", "a b"}, {2, "a b!", "a b!"}, {3, "a b", "a b"}},
		"a Consul agent's restart":  {{0, "a b", "a b"}, {1, "a", "a b"}, {5, "a b?", "a b"}, {10, "a b?", "a b"}, {11, "a b", "a b"}, {12, "a b?", "a b"}},
		"a dead node":               {{0, "a b", "a b"}, {1, "a b?", "a b"}, {11, "a b?", "a b!"}},
		"a deregistration":          {{0, "a b", "a b"}, {1, "a", "a b"}, {11, "a", "a"}},
		"newcomers":                 {{0, "a b", "a b"}, {1, "a b c d?", "a b c d!"}},
		"empty, 404, all critical":  {{0, "a b", "a b"}, {1, "", "a b"}, {3, noAnswer, "a b"}, {5, "a! b!", "a b"}, {7, "a! b!", "a b"}, {7, "a b!", "a b"}, {8, "a b", "a b"}},
		"all critical for long":     {{0, "a b", "a b"}, {1, "a! b!", "a b"}, {11, "a! b!", "a! b!"}},
		"empty for long":            {{0, "a b", "a b"}, {1, "", "a b"}, {999, "", "a b"}, {1000, "a", "a b"}, {1010, "a", "a"}},
		"an outage is not evidence": {{0, "a b", "a b"}, {1, "a b?", "a b"}, {2, noAnswer, "a b"}, {60, "a b?", "a b"}},
		"a new conductor":           {{0, noAnswer, "a? b?"}, {1, "a?", "a? b?"}, {2, "a", "a b?"}, {11, "a", "a"}},
	} {
		tracker := NewTracker(10*time.Second, []site.Backend{{Name: "a", Address: address("a")}, {Name: "b", Address: address("b")}})
		for _, s := range steps {
			if s.answer == noAnswer {
				tracker.Pause()
			} else {
				tracker.Observe(answer(s.answer), time.Unix(int64(s.second), 0))
			}
			if got := describe(Resolve(file, nil, map[site.CatalogQuery]*Tracker{web: tracker})); got != s.want {
				t.Errorf("%s: at %d s got %q, want %q", name, s.second, got, s.want)
			}
		}
	}
}

func TestBackendsKeepToTheRulesOfTheServicesFile(t *testing.T) {
	file, err := config.ParseServices("services.yaml", []byte(`services:
  - {name: web, addresses: 192.0.2.0/28, ports: 80, consul: web}
  - {name: tiny, addresses: 192.0.2.16, ports: 80, consul: web, engine: xdp, table: adaptive, buckets: 2}
  - {name: static, addresses: 192.0.2.17, ports: 80, backends: [{name: mine, address: 198.51.100.1}]}
`))
	if err != nil {
		t.Fatal(err)
	}
	published := &snapshot.Snapshot{Services: []snapshot.Service{{Backends: []snapshot.Backend{{Name: "moved", Address: address("z")}}}}}
	tracker := NewTracker(time.Second, nil)
	tracker.Observe([]consul.Instance{
		{Node: "alias", Address: "198.51.100.1", Weight: 1},
		{Node: "mine", Address: "198.51.100.2", Weight: 1},
		{Node: "moved", Address: "198.51.100.3", Weight: 1},
		{Node: "odd name", Address: "198.51.100.4", Weight: 1},
		{Node: "twice", Address: "198.51.100.5", Weight: 9, Condition: consul.Critical},
		{Node: "twice", Address: "198.51.100.5", Weight: 2},
		{Node: "sick", Address: "2001:db8::6", Weight: 1, Condition: consul.Critical},
		{Node: "named", Address: "web.example"},
		{Node: "local", Address: "127.0.0.1"},
		{Node: "vip", Address: "192.0.2.3"},
	}, time.Now())
	r := Resolve(file, published, map[site.CatalogQuery]*Tracker{web: tracker})

	var got []string
	for _, b := range r.Backends["web"] {
		got = append(got, fmt.Sprint(b.Name, "=", b.Weight))
	}
	if diff := cmp.Diff([]string{"mine=1", "198.51.100.2=1", "198.51.100.3=1", "198.51.100.4=1", "twice=2", "sick=1"}, got); diff != "" {
		t.Error(diff)
	}
	if len(r.Backends["tiny"]) != 2 || len(r.Verdicts) != 1 || r.Verdicts[site.Membership{Service: "web", Backend: netip.MustParseAddr("2001:db8::6")}].State != site.Failing {
		t.Errorf("want two backends of tiny, and no verdict but on sick: %+v", r)
	}
	for _, want := range []string{`"named" is left out`, "loopback", "inside the VIP", "has room for 2"} {
		if !slices.ContainsFunc(r.Problems, func(p string) bool { return strings.Contains(p, want) }) {
			t.Errorf("no %q in %q", want, r.Problems)
		}
	}
}
