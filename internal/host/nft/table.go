// Package nft keeps nftables tables of the inet family equal to a desired state, with no need for the nft program.
//
// Whatever a Keeper writes, `nft list ruleset` prints in a form that `nft -f` takes back, since operators save rules so.
package nft

import (
	"crypto/sha256"
	"encoding/binary"
	"fmt"
	"net/netip"
	"regexp"
	"slices"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"github.com/google/nftables/userdata"
	"go4.org/netipx"

	"fairlead/internal/site"
)

// Table is the contents of a table. A name must always stand for a set of the same kind, or a chain on the same hook.
type Table struct {
	Sets   []Set
	Chains []Chain
}

// Chain is a chain. One with no Hook is entered only from other chains.
type Chain struct {
	Name     string
	Hook     *nftables.ChainHook
	Priority nftables.ChainPriority
	Rules    []Rule
}

// Rule is a rule, with its expressions in the form in which the kernel gives them back.
type Rule struct {
	Exprs   []expr.Any
	Comment string
}

// NewRule joins matches and actions.
func NewRule(parts ...[]expr.Any) Rule { return Rule{Exprs: slices.Concat(parts...)} }

// About returns the rule with a comment.
func (r Rule) About(comment string) Rule {
	r.Comment = comment
	return r
}

// Set is a set of addresses, or with Ports of addresses and ports. With Verdicts it maps each to a chain.
type Set struct {
	Name                  string
	IPv6, Ports, Verdicts bool
	// Elements do not overlap.
	Elements []Element
}

// Element is a range in a set.
type Element struct {
	Addresses netipx.IPRange
	Ports     site.PortRange
	Goto      string
	Comment   string
}

// Ranges returns the addresses of the prefixes, which may overlap, in order.
func Ranges(prefixes []netip.Prefix) []netipx.IPRange {
	var b netipx.IPSetBuilder
	for _, p := range prefixes {
		b.AddPrefix(p)
	}
	set, _ := b.IPSet() // it leaves an invalid prefix out
	return set.Ranges()
}

// AddressSets returns a set for each family in which there are prefixes. Their names end in 4 and 6.
func AddressSets(name string, prefixes []netip.Prefix) []Set {
	v4, v6 := Set{Name: name + "4"}, Set{Name: name + "6", IPv6: true}
	for _, r := range Ranges(prefixes) {
		if r.From().Is4() {
			v4.Elements = append(v4.Elements, Element{Addresses: r})
		} else {
			v6.Elements = append(v6.Elements, Element{Addresses: r})
		}
	}
	return slices.DeleteFunc([]Set{v4, v6}, func(s Set) bool { return len(s.Elements) == 0 })
}

var notInName = regexp.MustCompile(`[^A-Za-z0-9/_.-]`)

// Name returns a name for a chain or a set that nft can read. Different subjects get different names.
func Name(kind, subject string) string {
	plain := notInName.ReplaceAllString(subject, "_")
	if plain != subject {
		plain = fmt.Sprintf("%s-%.4x", plain, sha256.Sum256([]byte(subject)))
	}
	return kind + "-" + plain
}

// maxComment is the length of the longest comment that nft reads.
const maxComment = 128

func clip(comment string) string { return comment[:min(len(comment), maxComment)] }

func (c *Chain) encode(table *nftables.Table) *nftables.Chain {
	chain := &nftables.Chain{Table: table, Name: c.Name}
	if c.Hook != nil {
		chain.Type, chain.Hooknum, chain.Priority, chain.Policy = nftables.ChainTypeFilter, c.Hook, &c.Priority, new(nftables.ChainPolicyAccept)
	}
	return chain
}

func (c *Chain) encodeRules(table *nftables.Table) []*nftables.Rule {
	rules := make([]*nftables.Rule, len(c.Rules))
	for i, r := range c.Rules {
		rules[i] = &nftables.Rule{Table: table, Chain: &nftables.Chain{Name: c.Name}, Exprs: r.Exprs}
		if r.Comment != "" {
			rules[i].UserData = userdata.AppendString(nil, userdata.TypeComment, clip(r.Comment))
		}
	}
	return rules
}

func (s *Set) encode(table *nftables.Table) *nftables.Set {
	// Sets are found by name. With no ID, the library would take one from a global that has no lock.
	set := &nftables.Set{Table: table, ID: 1, Name: s.Name, Interval: true, KeyType: nftables.TypeIPAddr}
	if s.IPv6 {
		set.KeyType = nftables.TypeIP6Addr
	}
	if s.Ports {
		set.Concatenation, set.KeyType = true, nftables.MustConcatSetType(set.KeyType, nftables.TypeInetService)
	}
	if s.Verdicts {
		set.IsMap, set.DataType = true, nftables.TypeVerdict
	}
	return set
}

func (s *Set) encodeElements() []nftables.SetElement {
	// Each field of a key is padded to four bytes.
	key := func(a netip.Addr, port uint16) []byte {
		return binary.BigEndian.AppendUint32(a.AsSlice(), uint32(port)<<16)
	}
	var elements []nftables.SetElement
	for _, e := range s.Elements {
		first, last := e.Addresses.From(), e.Addresses.To()
		start := nftables.SetElement{Key: first.AsSlice(), Comment: clip(e.Comment)}
		if s.Verdicts {
			start.VerdictData = &expr.Verdict{Kind: expr.VerdictGoto, Chain: e.Goto}
		}
		if s.Ports {
			start.Key, start.KeyEnd = key(first, e.Ports.First), key(last, e.Ports.Last)
		}
		elements = append(elements, start)
		// A range of addresses alone ends with an element of its own, unless it runs to the last address.
		if !s.Ports && last.Next().IsValid() {
			elements = append(elements, nftables.SetElement{Key: last.Next().AsSlice(), IntervalEnd: true})
		}
	}
	return elements
}
