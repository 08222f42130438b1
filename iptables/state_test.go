package iptables

import (
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"

	"fairlead/internal/lab/labtest"
)

func TestBadConfigsAreRefused(t *testing.T) {
	for cause, config := range map[string]Config{
		`owner ""`:      {},
		`owner "a-b"`:   {Owner: "a-b"},
		`flavor "ebpf"`: {Owner: "a", Flavor: "ebpf"},
		"lock time-out": {Owner: "a", LockTimeout: -time.Second},
	} {
		if _, err := New(config); err == nil || !strings.Contains(err.Error(), cause) {
			t.Errorf("got %v, want %q", err, cause)
		}
	}
}

func TestBadChainsAreRefused(t *testing.T) {
	good := Chain{Family: IPv4, Table: Raw, Name: "good"}
	for cause, spoil := range map[string]func(*Chain){
		"unknown family":        func(c *Chain) { c.Family = 0 },
		"unknown table":         func(c *Chain) { c.Table = "security" },
		"only lower-case":       func(c *Chain) { c.Name = "a b" },
		"at most 23 characters": func(c *Chain) { c.Name = strings.Repeat("x", 24) },
		`no hook "INPUT"`:       func(c *Chain) { c.Hooks = []Hook{Input} },
		"OUTPUT is given twice": func(c *Chain) { c.Hooks = []Hook{Output, Output} },
		`"good" is given twice`: func(c *Chain) { c.Name = "good" },
		"rule 1 holds a line":   func(c *Chain) { c.Rules = []Rule{{"--comment", "a\n-F"}} },
		"rule 1 is longer than": func(c *Chain) { c.Rules = []Rule{{strings.Repeat("x", maxRuleText)}} },
	} {
		bad := Chain{Family: IPv4, Table: Raw, Name: "bad"}
		spoil(&bad)
		if _, err := owner("a").compile([]Chain{good, bad}); err == nil || !strings.Contains(err.Error(), cause) {
			t.Errorf("got %v, want %q", err, cause)
		}
	}
}

func TestTagsCoverArgumentsAndPlace(t *testing.T) {
	o, args := owner("a"), []string{"-j", "DROP"}
	seen := map[string]bool{}
	for i, rule := range []wantedRule{
		o.rule(Raw, "c", 0, args), o.rule(Filter, "c", 0, args), o.rule(Raw, "d", 0, args), o.rule(Raw, "c", 1, args),
		o.rule(Raw, "c", 0, []string{"-j", "ACCEPT"}), o.rule(Raw, "c", 0, []string{"-j DROP"}),
	} {
		if seen[rule.tag] || !tagPattern.MatchString(rule.tag) {
			t.Errorf("rule %d has the tag %s", i, rule.tag)
		}
		seen[rule.tag] = true
	}
}

func TestPlan(t *testing.T) {
	tables, err := owner("a").compile([]Chain{{Family: IPv4, Table: Raw, Name: "in", Hooks: []Hook{Output}, Rules: rules("-j DROP")}})
	labtest.Must(t, err)
	want := tables[IPv4]
	drop, jump := want[0].chains[0].rules[0], want[0].chains[1].rules[0]
	p := planner{owner: "a", known: spellings{drop.tag: drop.text, jump.tag: jump.text}}
	ourDrop, ourJump := "[1:2] -A FL-a-in "+drop.text+"\n", "[3:4] -A OUTPUT "+jump.text+"\n"
	const chains = ":OUTPUT ACCEPT [0:0]\n:FL-a-in - [0:0]\n"
	for name, c := range map[string]struct{ have, script string }{
		"nothing yet":      {":OUTPUT ACCEPT [0:0]\n", "*raw;:FL-a-in - [0:0];[0:0] -A FL-a-in -j DROP;[0:0] -I OUTPUT 1 -j FL-a-in;COMMIT"},
		"all there":        {chains + ourJump + "[0:0] -A OUTPUT -j ACCEPT\n" + ourDrop, ""},
		"overtaken":        {chains + "[0:0] -A OUTPUT -j ACCEPT\n" + ourJump + ourDrop, "*raw;-D OUTPUT -j FL-a-in;[3:4] -I OUTPUT 1 -j FL-a-in;COMMIT"},
		"edited":           {chains + ourJump + strings.Replace(ourDrop, "DROP", "ACCEPT", 1), "*raw;:FL-a-in - [0:0];[1:2] -A FL-a-in -j DROP;COMMIT"},
		"a leftover chain": {chains + ":FL-a-old - [0:0]\n:FL-ab-old - [0:0]\n" + ourJump + ourDrop, "*raw;:FL-a-old - [0:0];-X FL-a-old;COMMIT"},
	} {
		have, err := parseSave("*raw\n" + c.have + "COMMIT\n")
		labtest.Must(t, err)
		got := regexp.MustCompile(` -m comment --comment \S+`).ReplaceAllString(strings.Join(p.plan(have, want).lines, ";"), "")
		if diff := cmp.Diff(c.script, got); diff != "" {
			t.Errorf("%s: %s", name, diff)
		}
	}
}

func TestChooseFlavor(t *testing.T) {
	empty := usage{available: true}
	for name, c := range map[string]struct {
		legacy, nft usage
		plain, want Flavor
	}{
		"the only one":        {empty, usage{}, NFT, Legacy},
		"the host's rules":    {usage{true, 9, 1}, usage{true, 0, 2}, Legacy, NFT},
		"then our own":        {usage{true, 1, 0}, empty, NFT, Legacy},
		"then plain iptables": {empty, empty, Legacy, Legacy},
		"then nft":            {empty, empty, Auto, NFT},
	} {
		if got := choose(c.legacy, c.nft, c.plain); got != c.want {
			t.Errorf("%s: got %s, want %s", name, got, c.want)
		}
	}
}
