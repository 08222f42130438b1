package decide

import (
	"slices"
	"time"

	"fairlead/internal/site"
)

func ruleNamed(name string) func(site.Rule) bool {
	return func(r site.Rule) bool { return r.Name == name }
}

// AddRule adds a rule to the drop filter, in place of any with the same name that was added before.
func (s *State) AddRule(rule site.Rule, now time.Time) error {
	filed := unexpired(s.Spec.Filter, now)
	if slices.ContainsFunc(filed, ruleNamed(rule.Name)) {
		return refuse(Invalid, "the services file has a rule %q; change it there, or choose another name", rule.Name)
	}
	added := append(slices.DeleteFunc(slices.Clone(s.Overrides.Rules), ruleNamed(rule.Name)), rule)
	if problems := checkFilter(added, filed); problems != nil {
		return refuse(Invalid, "%v", problems)
	}
	if rule.Expired(now) {
		return refuse(Invalid, "rule %q has expired already; the conductor's time is %s", rule.Name, now.Format(time.RFC3339))
	}
	s.Overrides.Rules = added
	return nil
}

// checkFilter validates the rules that would be in force together. An added rule hides the file's of the same name.
func checkFilter(added, filed []site.Rule) site.Problems {
	filed = slices.DeleteFunc(slices.Clone(filed), func(r site.Rule) bool { return slices.ContainsFunc(added, ruleNamed(r.Name)) })
	return (&site.Spec{Tunnel: site.Tunnel{Ports: site.DefaultTunnelPorts()}, Filter: slices.Concat(added, filed)}).Validate()
}

// RemoveRule removes a rule that AddRule added, and returns it.
func (s *State) RemoveRule(name string, now time.Time) (site.Rule, error) {
	rules := s.Overrides.Rules
	if i := slices.IndexFunc(rules, ruleNamed(name)); i >= 0 {
		s.Overrides.Rules = slices.Delete(slices.Clone(rules), i, i+1)
		return rules[i], nil
	}
	if slices.ContainsFunc(unexpired(s.Spec.Filter, now), ruleNamed(name)) {
		return site.Rule{}, refuse(Invalid, "rule %q is in the services file; remove it there", name)
	}
	return site.Rule{}, refuse(Unknown, "no rule is named %.80q; 'fairlead filter list' shows them", name)
}
