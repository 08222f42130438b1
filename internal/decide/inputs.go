package decide

import (
	"net/netip"

	"fairlead/internal/site"
)

// Inputs is all that a decision depends on besides the previous snapshot and the time.
type Inputs struct {
	Config    *site.Spec
	Overrides site.Overrides
	// Origin goes into the next snapshot's ID.
	Origin string
	// Key becomes the site's key unless it has one.
	Key     site.Key
	Probers []netip.Addr

	Health map[site.Membership]site.Verdict
	// Settled is the newest snapshot that every agent has applied.
	Settled uint64
	// Redirectors are the backends that run the agent, by name. Any other is a stock backend.
	Redirectors map[string]Redirector
	// Entries counts the connection entries that IPVS holds for each backend, over all balancers.
	Entries map[site.Membership]uint64
	// OnXDP has the services that some balancer runs on XDP although they name IPVS.
	OnXDP map[string]bool
	// Load is set for one decision in each round of load feedback.
	Load *Load

	// instant moves every table straight to where it is heading.
	instant bool
}

// Redirector is what is known of a backend's agent.
type Redirector struct {
	// Silent says that it has not reported for longer than planned changes wait.
	Silent bool
	// Usage is its last list of connections, however old, or nil.
	Usage *site.Usage
}

// Load is one round's measure of the backends.
type Load struct {
	// Values has the fresh ones only, by backend name.
	Values map[string]float64
	// Floor is the mean below which a service is so idle that differences are noise.
	Floor float64
}
