package api

import (
	"context"
	"time"

	"fairlead/internal/report"
	"fairlead/internal/site"
)

// The routes of the drop filter.
const (
	RouteFilter     = "GET /v1/filter"
	RouteAddRule    = "POST /v1/filter/add"
	RouteRemoveRule = "POST /v1/filter/remove"
)

// AddRuleRequest adds a rule, in place of any with the same name that was added before.
type AddRuleRequest struct {
	Rule site.Rule `json:"rule"`
	// For, if set, makes the rule expire after so long by the conductor's clock.
	For time.Duration `json:"for,omitempty"`
}

// RemoveRuleRequest removes a rule that an AddRuleRequest added.
type RemoveRuleRequest struct {
	Name string `json:"name"`
}

// RuleStatus describes a rule in force.
type RuleStatus struct {
	site.Rule
	report.RuleCounters
	// InFile says that the rule comes from the services file.
	InFile bool `json:"in_file"`
	// Balancers counts those that report the rule.
	Balancers int `json:"balancers"`
}

// Filter is the state of the drop filter.
type Filter struct {
	Rules []RuleStatus `json:"rules"`
	// Balancers counts those that have reported.
	Balancers int `json:"balancers"`
}

// Filter returns the rules in force, with their counters.
func (c *Client) Filter(ctx context.Context) (Filter, error) {
	return call[Filter, None](ctx, c, RouteFilter, nil)
}

// AddRule returns the rule as it was added.
func (c *Client) AddRule(ctx context.Context, request *AddRuleRequest) (site.Rule, error) {
	return call[site.Rule](ctx, c, RouteAddRule, request)
}

// RemoveRule returns the rule that was removed.
func (c *Client) RemoveRule(ctx context.Context, name string) (site.Rule, error) {
	return call[site.Rule](ctx, c, RouteRemoveRule, &RemoveRuleRequest{name})
}
