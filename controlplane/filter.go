package controlplane

import (
	"context"
	"net/http"
	"slices"
	"time"

	"fairlead/internal/api"
	"fairlead/internal/site"
)

func ruleNamed(name string) func(site.Rule) bool {
	return func(r site.Rule) bool { return r.Name == name }
}

// fileRules returns the rules in force that come from the services file.
func (d *draft) fileRules() []site.Rule { return d.Snapshot.Filter[len(d.Snapshot.Overrides.Rules):] }

func (c *conductor) addRule(ctx context.Context, r *api.AddRuleRequest) (site.Rule, error) {
	rule, now := r.Rule, time.Now()
	if r.For != 0 {
		rule.Expires = now.Add(r.For).UTC()
	}
	if err := site.CheckName(rule.Name); err != nil {
		return rule, api.Errorf(http.StatusBadRequest, "the rule's name %.80q %v", rule.Name, err)
	}
	if err := rule.Check(); err != nil {
		return rule, api.Errorf(http.StatusBadRequest, "rule %q: %v", rule.Name, err)
	}
	if rule.Expired(now) {
		return rule, api.Errorf(http.StatusBadRequest, "rule %q has expired already; the conductor's time is %s", rule.Name, now.Format(time.RFC3339))
	}
	return rule, c.update(ctx, func(d *draft) error {
		if slices.ContainsFunc(d.fileRules(), ruleNamed(rule.Name)) {
			return api.Errorf(http.StatusBadRequest, "the services file has a rule %q; change it there, or choose another name", rule.Name)
		}
		d.overrides.Rules = append(slices.DeleteFunc(slices.Clone(d.overrides.Rules), ruleNamed(rule.Name)), rule)
		if err := site.CheckFilter(slices.Concat(d.overrides.Rules, d.fileRules())); err != nil {
			return api.Errorf(http.StatusBadRequest, "rule %q: %v", rule.Name, err)
		}
		return nil
	})
}

func (c *conductor) removeRule(ctx context.Context, r *api.RemoveRuleRequest) (removed site.Rule, err error) {
	err = c.update(ctx, func(d *draft) error {
		i := slices.IndexFunc(d.overrides.Rules, ruleNamed(r.Name))
		switch {
		case i >= 0:
			removed, d.overrides.Rules = d.overrides.Rules[i], slices.Delete(slices.Clone(d.overrides.Rules), i, i+1)
			return nil
		case slices.ContainsFunc(d.fileRules(), ruleNamed(r.Name)):
			return api.Errorf(http.StatusBadRequest, "rule %q is in the services file; remove it there", r.Name)
		}
		return api.Errorf(http.StatusNotFound, "no rule is named %.80q; 'fairlead filter list' shows them", r.Name)
	})
	return removed, err
}

func (c *conductor) filter(context.Context, *api.None) (api.Filter, error) {
	s, balancers := c.current().state.Snapshot, slices.DeleteFunc(c.agents(), func(a api.AgentStatus) bool { return !isBalancer(a) })
	result, listed := api.Filter{Rules: []api.RuleStatus{}, Balancers: len(balancers)}, map[string]bool{}
	for i, rule := range s.Filter {
		status := api.RuleStatus{Rule: rule, InFile: i >= len(s.Overrides.Rules)}
		for _, a := range balancers {
			// Of two rules with one name, balancers apply the first.
			if counters, applies := a.Rules[rule.Name]; applies && !listed[rule.Name] {
				status.Balancers++
				status.Dropped += counters.Dropped
				status.DroppedBytes += counters.DroppedBytes
				status.Passed += counters.Passed
			}
		}
		result.Rules, listed[rule.Name] = append(result.Rules, status), true
	}
	return result, nil
}
