package api

import (
	"context"
	"time"

	"fairlead/internal/decide"
	"fairlead/internal/site"
)

// Proposal is a services file to plan or to apply.
type Proposal struct {
	// Name is what messages call the file.
	Name    string `json:"name"`
	Content []byte `json:"content"`
	Force   bool   `json:"force,omitempty"`
}

// Outcome is what a Proposal would do or has done.
type Outcome struct {
	decide.Plan
	Applied bool `json:"applied"`
	// Sequence is the newest snapshot.
	Sequence uint64 `json:"sequence"`
}

// DrainRequest starts or lifts a drain. Host is a name or a backend's address.
type DrainRequest struct {
	Host    string    `json:"host"`
	Role    site.Role `json:"role,omitempty"`
	Service string    `json:"service,omitempty"`
	Reason  string    `json:"reason,omitempty"`
	// Within is the time to the deadline, or 0 for each service's own.
	Within time.Duration `json:"within,omitempty"`
	Force  bool          `json:"force,omitempty"`
}

// DrainResult is the state of a host after a DrainRequest.
type DrainResult struct {
	Host    string `json:"host"`
	Changed bool   `json:"changed"`
	// Drains are those of the host that are in force.
	Drains []DrainStatus `json:"drains"`
	Notes  []string      `json:"notes,omitempty"`
}

// DrainStatus is the progress of a drain.
type DrainStatus struct {
	site.Drain
	// Connections counts those that the host is known still to hold.
	Connections uint64 `json:"connections"`
	// Pinned counts the buckets that cannot move, in the services where the host still takes new connections.
	Pinned int `json:"pinned"`
	// Done says that no packet is sent to the host any more, as far as the drain goes.
	Done bool `json:"done"`
	// Waiting says what keeps it from being done, besides the connections.
	Waiting string `json:"waiting,omitempty"`
	// Overdue says that a balancer has not withdrawn its routes by the deadline.
	Overdue bool `json:"overdue,omitempty"`
	// Expired says that a deadline cut the drain short, and Evicted how many connections that cost.
	Expired bool   `json:"expired,omitempty"`
	Evicted uint64 `json:"evicted,omitempty"`
}

// StageRequest sets a service's stage.
type StageRequest = site.StageOverride

// StageResult is the state of a service, and of those that share an address with it, after a StageRequest.
type StageResult struct {
	Services []string   `json:"services"`
	Stage    site.Stage `json:"stage"`
	Canary   []string   `json:"canary,omitempty"`
	Changed  bool       `json:"changed"`
}

// Progress is what a command needs to wait for a change.
type Progress struct {
	Sequence uint64 `json:"sequence"`
	Settled  uint64 `json:"settled"`
	// Behind names the agents that changes wait for.
	Behind []string `json:"behind,omitempty"`
	// Abandoned names those that are behind too, and that changes no longer wait for.
	Abandoned []string `json:"abandoned,omitempty"`
	// Services has those whose tables are not where they are heading.
	Services map[string]decide.Progress `json:"services,omitempty"`
	Drains   []DrainStatus              `json:"drains,omitempty"`
}

// Plan says what a services file would change.
func (c *Client) Plan(ctx context.Context, p *Proposal) (Outcome, error) {
	return call[Outcome](ctx, c, RoutePlan, p)
}

// Apply makes a services file the accepted one, unless the outcome has refusals and there is no force.
func (c *Client) Apply(ctx context.Context, p *Proposal) (Outcome, error) {
	return call[Outcome](ctx, c, RouteApply, p)
}

// Drain starts a drain, or moves its deadline.
func (c *Client) Drain(ctx context.Context, r *DrainRequest) (DrainResult, error) {
	return call[DrainResult](ctx, c, RouteDrain, r)
}

// Undrain lifts the drains that match.
func (c *Client) Undrain(ctx context.Context, r *DrainRequest) (DrainResult, error) {
	return call[DrainResult](ctx, c, RouteUndrain, r)
}

// Stage sets a service's stage.
func (c *Client) Stage(ctx context.Context, r *StageRequest) (StageResult, error) {
	return call[StageResult](ctx, c, RouteStage, r)
}

// Progress says how far the site's changes have come.
func (c *Client) Progress(ctx context.Context) (Progress, error) {
	return call[Progress, None](ctx, c, RouteProgress, nil)
}
