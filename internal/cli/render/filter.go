package render

import (
	"cmp"
	"fmt"
	"io"
	"time"

	"fairlead/internal/api"
	"fairlead/internal/site"
)

// Filter writes the rules of the drop filter.
func Filter(w io.Writer, filter *api.Filter, now time.Time) error {
	p := newPage(w)
	if len(filter.Rules) == 0 {
		p.line("The filter has no rules.")
		return p.flush()
	}
	p.row("RULE", "FROM", "ACTION", "EXPIRES", "BALANCERS", "DROPPED", "PASSED", "MATCH")
	for i := range filter.Rules {
		r := &filter.Rules[i]
		from, expires, passed := "command", "-", "-"
		if r.InFile {
			from = "file"
		}
		if !r.Expires.IsZero() {
			expires = fmt.Sprint("in ", max(0, r.Expires.Sub(now)).Round(time.Second))
		}
		if r.Rate != 0 {
			passed = fmt.Sprint(r.Passed)
		}
		p.row(r.Name, from, ruleAction(&r.Rule), expires, fmt.Sprintf("%d of %d", r.Balancers, filter.Balancers),
			fmt.Sprint(r.Dropped), passed, ruleMatch(&r.Rule))
	}
	return p.flush()
}

// Rule writes what was done to a rule.
func Rule(w io.Writer, done string, r *site.Rule) error {
	p, until := newPage(w), ""
	if !r.Expires.IsZero() {
		until = ", until " + r.Expires.Format(time.RFC3339)
	}
	p.line("%s rule %q: %s %s%s", done, r.Name, ruleAction(r), ruleMatch(r), until)
	return p.flush()
}

func ruleAction(r *site.Rule) string {
	if r.Rate == 0 {
		return "drop"
	}
	return fmt.Sprintf("limit to %d/s", r.Rate)
}

func ruleMatch(r *site.Rule) string { return cmp.Or(r.Conditions(), "all") }
