package iptables

import (
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"fairlead/internal/lab/labtest"
	"fairlead/internal/lab/netns"
)

// TestMain gives the tests an xtables lock of their own: the machine's is shared by all namespaces.
func TestMain(m *testing.M) {
	dir, err := os.MkdirTemp("", "xtables")
	if err == nil {
		err = os.Setenv("XTABLES_LOCKFILE", filepath.Join(dir, "lock"))
	}
	if err != nil {
		panic(err)
	}
	defer os.RemoveAll(dir)
	m.Run()
}

// host is a namespace, seen through the programs of one family and flavor.
type host struct {
	*netns.Namespace
	t      *testing.T
	family Family
	flavor Flavor
}

func newHost(t *testing.T, family Family, flavor Flavor) host {
	t.Helper()
	h := host{labtest.Namespace(t), t, family, flavor}
	labtest.NeedTool(t, h.program())
	return h
}

func everyKind(t *testing.T, body func(t *testing.T, h host)) {
	t.Parallel()
	for _, flavor := range []Flavor{Legacy, NFT} {
		for _, family := range []Family{IPv4, IPv6} {
			t.Run(string(flavor)+"/"+family.String(), func(t *testing.T) {
				t.Parallel()
				body(t, newHost(t, family, flavor))
			})
		}
	}
}

func (h host) program() string {
	return map[Family]string{IPv4: "iptables-", IPv6: "ip6tables-"}[h.family] + string(h.flavor)
}

func (h host) pick(v4, v6 string) string { return map[Family]string{IPv4: v4, IPv6: v6}[h.family] }

// edit runs iptables as an operator would. The extra arguments may hold spaces.
func (h host) edit(command string, extra ...string) {
	h.t.Helper()
	_, err := h.Run(h.t.Context(), h.program(), append(strings.Fields("--wait "+command), extra...)...)
	labtest.Must(h.t, err)
}

var noise = regexp.MustCompile(`(?m)^(#|\*|COMMIT|:[A-Z]+ ACCEPT).*\n`)

// dump lists the chains that are not built in, and all rules.
func (h host) dump() string {
	h.t.Helper()
	out, err := h.Run(h.t.Context(), h.program()+"-save")
	labtest.Must(h.t, err)
	return noise.ReplaceAllString(out, "")
}

// tag returns the comment of our first rule in a chain.
func (h host) tag(chain string) string {
	h.t.Helper()
	m := regexp.MustCompile(`-A ` + chain + ` .*(fairlead:\w+:\w+)`).FindStringSubmatch(h.dump())
	if m == nil {
		h.t.Fatalf("%s has no rule of ours:\n%s", chain, h.dump())
	}
	return m[1]
}

func (h host) driver(owner string) *Driver {
	h.t.Helper()
	d, err := New(Config{Owner: owner, Flavor: h.flavor, LockTimeout: labtest.Patience})
	labtest.Must(h.t, err)
	return d
}

func (h host) try(d *Driver, chains ...Chain) error {
	return h.Do(func() error { return d.Apply(h.t.Context(), chains) })
}

func (h host) apply(d *Driver, chains ...Chain) {
	h.t.Helper()
	labtest.Must(h.t, h.try(d, chains...))
}

func (h host) stats(d *Driver) (stats Stats) {
	h.t.Helper()
	labtest.Must(h.t, h.Do(func() (err error) {
		stats, err = d.Stats(h.t.Context())
		return err
	}))
	return stats
}

func rules(lines ...string) (list []Rule) {
	for _, line := range lines {
		list = append(list, strings.Fields(line))
	}
	return list
}

// awkward is text that a shell, or iptables-restore, would take apart.
const awkward = `it's "a" \b $(c) -j DROP # é`

// sample has rules that iptables prints otherwise than they are given.
func (h host) sample() []Chain {
	return []Chain{
		{Family: h.family, Table: Filter, Name: "in", Hooks: []Hook{Input, Forward}, Rules: append(rules(
			"--protocol 17 --destination-port 7000 --jump count",
			"-j ACCEPT -p tcp --syn -s "+h.pick("192.0.2.77/255.255.255.0", "2001:DB8:0:0::77/64"),
		), Rule{"-m", "comment", "--comment", awkward})},
		{Family: h.family, Table: Filter, Name: "count", Rules: rules("-j RETURN")},
		{Family: h.family, Table: Mangle, Name: "mark", Hooks: []Hook{Prerouting}, Rules: rules("-p tcp --dport 80 -j MARK --set-mark 16")},
	}
}
