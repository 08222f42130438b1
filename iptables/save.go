package iptables

import (
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strings"
)

// liveRule is a rule as iptables-save prints it.
type liveRule struct {
	text           string // what follows "-A CHAIN"
	tag            string // the comment of any owner, or empty
	target         string
	packets, bytes uint64
}

type liveTable struct {
	name   Table
	names  []string
	chains map[string][]liveRule
	// unreadable marks a table that holds native nftables rules which iptables
	// cannot print. It prints none of ours then, though they may be there.
	unreadable bool
}

// ruleset is one family's tables in one flavor.
type ruleset []*liveTable

func (r ruleset) table(name Table) *liveTable {
	if i := slices.IndexFunc(r, func(t *liveTable) bool { return t.name == name }); i >= 0 {
		return r[i]
	}
	return &liveTable{name: name}
}

// census counts the rules that Fairlead wrote, for any owner, and the rest.
func (r ruleset) census() (tagged, foreign int) {
	for _, table := range r {
		for _, rules := range table.chains {
			for _, rule := range rules {
				if rule.tag != "" {
					tagged++
				} else {
					foreign++
				}
			}
		}
	}
	return tagged, foreign
}

var incompatible = regexp.MustCompile("^# Table `(\\w+)' is incompatible")

// parseSave reads the output of "iptables-save -c".
func parseSave(text string) (ruleset, error) {
	var (
		tables ruleset
		open   *liveTable
	)
	for text != "" {
		line, rest, _ := strings.Cut(text, "\n")
		switch {
		case line == "":
		case line[0] == '#':
			if m := incompatible.FindStringSubmatch(line); m != nil {
				tables = append(tables, &liveTable{name: Table(m[1]), unreadable: true})
			}
		case line[0] == '*':
			open = &liveTable{name: Table(line[1:]), chains: map[string][]liveRule{}}
		case open == nil:
			return nil, fmt.Errorf("line %q is outside any table", line)
		case line == "COMMIT":
			tables, open = append(tables, open), nil
		case line[0] == ':':
			name, _, _ := strings.Cut(line[1:], " ")
			open.names = append(open.names, name)
			open.chains[name] = nil
		default:
			var err error
			if rest, err = open.parseRule(text); err != nil {
				return nil, fmt.Errorf("line %q: %w", line, err)
			}
		}
		text = rest
	}
	if open != nil {
		return nil, fmt.Errorf("table %s is cut short", open.name)
	}
	return tables, nil
}

// parseRule adds the rule at the start of text, and returns what follows it.
func (t *liveTable) parseRule(text string) (string, error) {
	words, end := splitRule(text)
	if len(words) < 3 || words[1] != "-A" {
		return "", errors.New("not a rule")
	}
	var rule liveRule
	if _, err := fmt.Sscanf(words[0], "[%d:%d]", &rule.packets, &rule.bytes); err != nil {
		return "", fmt.Errorf("counters: %w", err)
	}
	chain := words[2]
	rule.text = strings.Join(words[3:], " ")
	for i := 4; i < len(words); i++ {
		switch flag := words[i-1]; {
		case flag == "--comment" && rule.tag == "":
			if tag := strings.Trim(words[i], `"`); tagPattern.MatchString(tag) {
				rule.tag = tag
			}
		case isJumpFlag(flag):
			rule.target = words[i]
		}
	}
	t.chains[chain] = append(t.chains[chain], rule)
	return text[end:], nil
}

// splitRule splits the first rule of text into words, which keep their quotes.
// A rule may span lines: iptables prints a comment's line breaks as they are.
func splitRule(text string) (words []string, end int) {
	start, quoted := 0, false
	for i := 0; i < len(text); i++ {
		switch c := text[i]; {
		case quoted && c == '\\':
			i++
		case c == '"' && (quoted || i == start):
			quoted = !quoted
		case !quoted && (c == ' ' || c == '\n'):
			if i > start {
				words = append(words, text[start:i])
			}
			if c == '\n' {
				return words, i + 1
			}
			start = i + 1
		}
	}
	return nil, len(text)
}
