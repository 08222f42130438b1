package iptables

import (
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"net/netip"
	"regexp"
	"slices"
	"strings"
)

// Family is an IP version.
type Family int

// The two families.
const (
	IPv4 Family = 4
	IPv6 Family = 6
)

// FamilyOf returns the family of an address.
func FamilyOf(a netip.Addr) Family {
	if a.Is4() {
		return IPv4
	}
	return IPv6
}

func (f Family) String() string { return fmt.Sprintf("IPv%d", int(f)) }

// Table is a netfilter table.
type Table string

// The tables that a chain can be in.
const (
	Raw    Table = "raw"
	Mangle Table = "mangle"
	NAT    Table = "nat"
	Filter Table = "filter"
)

// Hook is a built-in chain, which the driver shares with the rest of the host.
type Hook string

// The built-in chains. Not every table has all of them.
const (
	Prerouting  Hook = "PREROUTING"
	Input       Hook = "INPUT"
	Forward     Hook = "FORWARD"
	Output      Hook = "OUTPUT"
	Postrouting Hook = "POSTROUTING"
)

var hooksOf = map[Table][]Hook{
	Raw:    {Prerouting, Output},
	Mangle: {Prerouting, Input, Forward, Output, Postrouting},
	NAT:    {Prerouting, Input, Output, Postrouting},
	Filter: {Input, Forward, Output},
}

// Rule is the arguments that would follow "iptables -A CHAIN", one to an
// element and unquoted. The target of "-j" or "-g" may be the Name of another
// Chain in the same family and table.
type Rule []string

// Chain is a chain that the driver owns outright.
type Chain struct {
	Family Family
	Table  Table
	// Name is lower-case letters, digits and hyphens. The kernel knows the
	// chain as FL-OWNER-NAME, which must fit in 28 characters.
	Name string
	// Hooks are the built-in chains that jump to this one, ahead of the host's
	// own rules. Chains that share a hook are entered in the order given.
	Hooks []Hook
	Rules []Rule
}

const (
	maxChainName = 28
	// iptables-restore reads lines into a fixed buffer of 10 kB, and would take
	// the rest of a longer one for a command of its own.
	maxRuleText = 8000
)

var (
	ownerPattern = regexp.MustCompile(`^[a-z0-9]{1,12}$`)
	namePattern  = regexp.MustCompile(`^[a-z0-9][a-z0-9-]*$`)
	tagPattern   = regexp.MustCompile(`^fairlead:[a-z0-9]+:[0-9a-f]{16}$`)
	plainWord    = regexp.MustCompile(`^[A-Za-z0-9_.,:/!+=-]+$`)
)

// owner has no hyphen or colon, so no owner's prefix begins another's.
type owner string

func (o owner) chain(name string) string   { return "FL-" + string(o) + "-" + name }
func (o owner) ownsChain(name string) bool { return strings.HasPrefix(name, o.chain("")) }
func (o owner) ownsTag(tag string) bool    { return strings.HasPrefix(tag, "fairlead:"+string(o)+":") }

// rule gives the arguments a comment that changes with them and with their place.
func (o owner) rule(table Table, chain string, position int, args []string) wantedRule {
	words := make([]string, len(args))
	for i, arg := range args {
		words[i] = quote(arg)
	}
	text := strings.Join(words, " ")
	sum := sha256.Sum256(fmt.Appendf(nil, "%s %s %d %s", table, chain, position, text))
	tag := "fairlead:" + string(o) + ":" + hex.EncodeToString(sum[:8])
	return wantedRule{
		tag:  tag,
		args: append([]string{"-m", "comment", "--comment", tag}, args...),
		text: "-m comment --comment " + tag + " " + text,
	}
}

var escaper = strings.NewReplacer(`\`, `\\`, `"`, `\"`)

func quote(arg string) string {
	if plainWord.MatchString(arg) {
		return arg
	}
	return `"` + escaper.Replace(arg) + `"`
}

type wantedRule struct {
	tag  string
	args []string
	text string // args as iptables-restore reads them
}

// wantedChain is all of one of our chains, or our jumps in a shared one.
type wantedChain struct {
	name   string
	shared bool
	rules  []wantedRule
}

type wantedTable struct {
	name   Table
	chains []wantedChain
}

func (t *wantedTable) chain(name string) *wantedChain {
	for i := range t.chains {
		if t.chains[i].name == name {
			return &t.chains[i]
		}
	}
	return nil
}

// compile checks the desired state and puts it in the kernel's terms.
func (o owner) compile(chains []Chain) (map[Family][]wantedTable, error) {
	type place struct {
		family Family
		table  Table
	}
	var order []place
	groups := map[place][]Chain{}
	for _, c := range chains {
		if err := o.check(c); err != nil {
			return nil, fmt.Errorf("%v %s chain %q: %w", c.Family, c.Table, c.Name, err)
		}
		at := place{c.Family, c.Table}
		if groups[at] == nil {
			order = append(order, at)
		}
		groups[at] = append(groups[at], c)
	}
	want := map[Family][]wantedTable{}
	for _, at := range order {
		table, err := o.compileTable(at.table, groups[at])
		if err != nil {
			return nil, fmt.Errorf("%v %s %w", at.family, at.table, err)
		}
		want[at.family] = append(want[at.family], table)
	}
	return want, nil
}

func (o owner) check(c Chain) error {
	switch {
	case c.Family != IPv4 && c.Family != IPv6:
		return errors.New("unknown family; use IPv4 or IPv6")
	case hooksOf[c.Table] == nil:
		return errors.New("unknown table; use raw, mangle, nat or filter")
	case !namePattern.MatchString(c.Name):
		return errors.New("a name may hold only lower-case letters, digits and hyphens")
	case len(o.chain(c.Name)) > maxChainName:
		return fmt.Errorf("the name is too long; use at most %d characters", maxChainName-len(o.chain("")))
	}
	for i, hook := range c.Hooks {
		if !slices.Contains(hooksOf[c.Table], hook) {
			return fmt.Errorf("the table has no hook %q; use one of %v", hook, hooksOf[c.Table])
		}
		if slices.Contains(c.Hooks[:i], hook) {
			return fmt.Errorf("hook %s is given twice", hook)
		}
	}
	for i, rule := range c.Rules {
		if strings.ContainsAny(strings.Join(rule, ""), "\n\r\x00") {
			return fmt.Errorf("rule %d holds a line break or NUL, which iptables cannot carry; remove it", i+1)
		}
	}
	return nil
}

func (o owner) compileTable(name Table, chains []Chain) (wantedTable, error) {
	siblings := map[string]bool{}
	for _, c := range chains {
		if siblings[c.Name] {
			return wantedTable{}, fmt.Errorf("chain %q is given twice", c.Name)
		}
		siblings[c.Name] = true
	}
	table := wantedTable{name: name}
	for _, c := range chains {
		chain := wantedChain{name: o.chain(c.Name)}
		for i, args := range c.Rules {
			rule := o.rule(name, chain.name, i, o.resolve(args, siblings))
			if len(rule.text) > maxRuleText {
				return wantedTable{}, fmt.Errorf("chain %q: rule %d is longer than %d bytes; split it", c.Name, i+1, maxRuleText)
			}
			chain.rules = append(chain.rules, rule)
		}
		table.chains = append(table.chains, chain)
	}
	for _, hook := range hooksOf[name] {
		jumps := wantedChain{name: string(hook), shared: true}
		for _, c := range chains {
			if slices.Contains(c.Hooks, hook) {
				jumps.rules = append(jumps.rules, o.rule(name, jumps.name, len(jumps.rules), []string{"-j", o.chain(c.Name)}))
			}
		}
		if len(jumps.rules) > 0 {
			table.chains = append(table.chains, jumps)
		}
	}
	return table, nil
}

// resolve gives targets that name one of our chains their prefix.
func (o owner) resolve(rule Rule, siblings map[string]bool) []string {
	args := slices.Clone(rule)
	for i := 1; i < len(args); i++ {
		if isJumpFlag(rule[i-1]) && siblings[rule[i]] {
			args[i] = o.chain(rule[i])
		}
	}
	return args
}

func isJumpFlag(arg string) bool {
	return arg == "-j" || arg == "--jump" || arg == "-g" || arg == "--goto"
}
