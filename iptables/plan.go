package iptables

import (
	"fmt"
	"slices"
	"strings"
)

// spellings maps a rule's tag to how iptables prints that rule when it is intact.
type spellings map[string]string

// batch is the input of one run of iptables-restore.
type batch struct {
	lines   []string
	changes uint64 // chains created, rewritten or deleted, shared ones included
	repairs uint64 // those that were right before and are wanted as they were
}

func (b batch) script() string { return strings.Join(b.lines, "\n") + "\n" }

// planner works out the difference between one family's rules and those wanted.
type planner struct {
	owner    owner
	known    spellings
	previous []wantedTable // the last state that was applied in full
}

func (p planner) plan(have ruleset, want []wantedTable) batch {
	var b batch
	for _, table := range want {
		p.planTable(&b, have.table(table.name), table)
	}
	for _, table := range have {
		if findTable(want, table.name) == nil {
			p.planTable(&b, table, wantedTable{name: table.name})
		}
	}
	return b
}

func findTable(tables []wantedTable, name Table) *wantedTable {
	for i := range tables {
		if tables[i].name == name {
			return &tables[i]
		}
	}
	return nil
}

func (p planner) planTable(b *batch, have *liveTable, want wantedTable) {
	// Declaring a chain creates or empties it, and must precede any mention of it.
	var declare, edit, remove []string
	wanted := map[string]bool{}
	for _, chain := range want.chains {
		wanted[chain.name] = true
		if p.intact(have, chain) {
			continue
		}
		b.changes++
		if p.unchanged(want.name, chain) {
			b.repairs++
		}
		live := have.chains[chain.name]
		if chain.shared {
			edit = append(edit, p.deletions(chain.name, live)...)
		} else {
			declare = append(declare, ":"+chain.name+" - [0:0]")
		}
		edit = append(edit, additions(chain, live)...)
	}
	for _, name := range have.names {
		if wanted[name] {
			continue
		}
		live := have.chains[name]
		switch deletions := p.deletions(name, live); {
		case !p.owner.ownsChain(name):
			if len(deletions) == 0 {
				continue
			}
			edit = append(edit, deletions...)
		case !p.heldByOthers(have, name):
			declare = append(declare, ":"+name+" - [0:0]")
			remove = append(remove, "-X "+name)
		case len(live) > 0:
			// Deleting it would take an operator's rule with it, so it stays, empty.
			declare = append(declare, ":"+name+" - [0:0]")
		default:
			continue
		}
		b.changes++
	}
	if lines := slices.Concat(declare, edit, remove); len(lines) > 0 {
		b.lines = slices.Concat(b.lines, []string{"*" + string(want.name)}, lines, []string{"COMMIT"})
	}
}

// placed returns our rules in the chain, if their tags and positions are right.
func (o owner) placed(have *liveTable, want wantedChain) ([]liveRule, bool) {
	live, exists := have.chains[want.name]
	if want.shared {
		var ours []liveRule
		overtaken := false
		for _, rule := range live {
			switch {
			case o.ownsTag(rule.tag):
				if overtaken {
					return nil, false
				}
				ours = append(ours, rule)
			case rule.tag == "":
				// Another owner's jump does not count, or the two would fight for the top.
				overtaken = true
			}
		}
		live = ours
	}
	return live, exists && slices.EqualFunc(live, want.rules, func(l liveRule, w wantedRule) bool { return l.tag == w.tag })
}

func (p planner) intact(have *liveTable, want wantedChain) bool {
	live, ok := p.owner.placed(have, want)
	return ok && !slices.ContainsFunc(live, func(rule liveRule) bool { return p.known[rule.tag] != rule.text })
}

func (p planner) unchanged(table Table, chain wantedChain) bool {
	before := findTable(p.previous, table)
	if before == nil {
		return false
	}
	old := before.chain(chain.name)
	return old != nil && slices.EqualFunc(old.rules, chain.rules, func(a, b wantedRule) bool { return a.tag == b.tag })
}

// deletions names rules by their text, never by number: if the chain has changed
// since it was read, the batch fails instead of deleting a neighbour.
func (p planner) deletions(chain string, live []liveRule) []string {
	var lines []string
	for _, rule := range live {
		if p.owner.ownsTag(rule.tag) {
			lines = append(lines, "-D "+chain+" "+rule.text)
		}
	}
	return lines
}

// additions writes the chain's rules. Those that were there keep their counters.
func additions(chain wantedChain, live []liveRule) []string {
	old := make(map[string]liveRule, len(live))
	for _, rule := range live {
		old[rule.tag] = rule
	}
	lines := make([]string, len(chain.rules))
	for i, rule := range chain.rules {
		command := "-A " + chain.name
		if chain.shared {
			command = fmt.Sprintf("-I %s %d", chain.name, i+1)
		}
		lines[i] = fmt.Sprintf("[%d:%d] %s %s", old[rule.tag].packets, old[rule.tag].bytes, command, rule.text)
	}
	return lines
}

func (p planner) heldByOthers(have *liveTable, chain string) bool {
	for name, rules := range have.chains {
		if !p.owner.ownsChain(name) && slices.ContainsFunc(rules, func(rule liveRule) bool {
			return rule.target == chain && !p.owner.ownsTag(rule.tag)
		}) {
			return true
		}
	}
	return false
}
