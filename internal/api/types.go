// Package api is the HTTP interface of conductors and agents: its messages, its client, and the listeners and
// access rules of its servers.
package api

import (
	"net/netip"

	"fairlead/internal/site"
	"fairlead/internal/snapshot"
)

// The sockets in a state directory.
const (
	// ConductorSocket is served by a conductor, whether on its own or inside an agent.
	ConductorSocket = "api.sock"
	// AgentSocket is served by every agent. It relays to the conductor, and gives the agent's own status without one.
	AgentSocket = "agent.sock"
)

// The routes, as patterns for http.ServeMux.
const (
	RoutePage     = "GET /{$}"
	RouteStatus   = "GET /v1/status"
	RouteSnapshot = "GET /v1/snapshot"
	RouteOffer    = "POST /v1/offer"
	RouteReport   = "POST /v1/report"
	RouteProgress = "GET /v1/progress"
	RoutePlan     = "POST /v1/plan"
	RouteApply    = "POST /v1/apply"
	RouteDrain    = "POST /v1/drain"
	RouteUndrain  = "POST /v1/undrain"
	RouteStage    = "POST /v1/stage"
)

// Report is what an agent tells the conductor.
type Report struct {
	Name    string      `json:"name"`
	Roles   []site.Role `json:"roles"`
	Version string      `json:"version"`
	// Run is chosen at random by each run of an agent.
	Run string `json:"run,omitempty"`
	// Engines are those that a balancer has.
	Engines []site.Engine `json:"engines,omitempty"`
	// Applied is the snapshot that the agent last put into its kernel.
	Applied snapshot.ID `json:"applied"`
	// Diverged says why the kernel's tables are not those of the newest snapshot that the agent has.
	Diverged string `json:"diverged,omitempty"`
	// Lingering says that routers may still be acting on a route that the agent has just withdrawn.
	Lingering bool `json:"lingering,omitempty"`
	// Synced says that the agent has heard from a conductor since it started.
	Synced   bool            `json:"synced"`
	Services []ServiceReport `json:"services"`
	Peers    []PeerReport    `json:"peers,omitempty"`
	// Drift counts, by driver, the passes that found the kernel changed by someone else and repaired it.
	Drift map[string]uint64 `json:"drift,omitempty"`
	// Drops counts dropped packets by reason.
	Drops map[string]uint64 `json:"drops,omitempty"`
	// Rules holds the counters of the filter's rules that a balancer applies, by name.
	Rules map[string]RuleCounters `json:"rules,omitempty"`
	// Problems are those that belong to no one service.
	Problems []string `json:"problems,omitempty"`
	// Usage is set by a backend once it has listed its connections.
	Usage *site.Usage `json:"usage,omitempty"`
	// Load is the host's CPU use, from 0 to 1.
	Load *float64 `json:"load,omitempty"`
}

// Receipt is the conductor's answer to a Report.
type Receipt struct {
	// Settled is the newest snapshot that every agent has applied.
	Settled uint64 `json:"settled"`
	// Labels are those of the Kubernetes node that has the agent's name. They are nil if no such node is known.
	Labels map[string]string `json:"labels,omitzero"`
}

// ServiceReport is the state of a service on one balancer.
type ServiceReport struct {
	Name      string      `json:"name"`
	Engine    site.Engine `json:"engine,omitempty"`
	Announced bool        `json:"announced"`
	// Error says why the service is not forwarded.
	Error string `json:"error,omitempty"`
	// Note says why it runs otherwise than configured.
	Note    string `json:"note,omitempty"`
	Packets uint64 `json:"packets"`
	Bytes   uint64 `json:"bytes"`
	// Entries counts IPVS's connection entries by backend, leaving out those with none.
	Entries map[string]uint64 `json:"entries,omitempty"`
}

// PeerEstablished is the state of a BGP session that is up.
const PeerEstablished = "established"

// PeerReport is the state of a BGP session.
type PeerReport struct {
	Address    netip.Addr `json:"address"`
	State      string     `json:"state"`
	Advertised int        `json:"advertised"`
	Problem    string     `json:"problem,omitempty"`
}
