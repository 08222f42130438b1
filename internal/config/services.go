package config

import (
	"net/netip"
	"time"

	"fairlead/internal/site"
)

// Services is a valid services file with every default filled in. Its JSON form is part of the conductor's stored state.
type Services struct {
	Tunnel   site.Tunnel `json:"tunnel"`
	Filter   []site.Rule `json:"filter,omitempty"`
	Services []Service   `json:"services"`
}

// Service is one service of the services file.
type Service struct {
	site.Frontend
	// Group names the group that Backends came from, if any.
	Group    string    `json:"group,omitempty"`
	Backends []Backend `json:"backends"`
	// Consul is set, in place of Backends, for a service whose backends the conductor looks up.
	Consul CatalogQuery `json:"consul,omitzero"`
	// Health is nil for a service whose backends are not checked.
	Health *Health `json:"health,omitempty"`
	// FixedShares keeps an adaptive table to the weights, whatever the load.
	FixedShares bool `json:"fixed_shares,omitempty"`
	// DrainDeadline is how long old connections are waited for, unless a drain sets its own. 0 stands for
	// DefaultDrainDeadline.
	DrainDeadline time.Duration `json:"drain_deadline,omitempty"`
}

// FromCatalog reports whether the service's backends, and verdicts on them, come from Consul.
func (s *Service) FromCatalog() bool { return s.Consul.Service != "" }

// DefaultDrainDeadline is the DrainDeadline of a service that sets none.
const DefaultDrainDeadline = time.Hour

// Backend is a server of a service. Site-wide, a name has one address and an address one name.
type Backend struct {
	Name    string     `json:"name"`
	Address netip.Addr `json:"address"`
	// Weight is 0 for a backend that the file drains, by either spelling.
	Weight uint32 `json:"weight"`
}
