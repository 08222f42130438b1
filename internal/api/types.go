// Package api is the HTTP interface of conductors and agents: its routes, its messages and its client.
package api

import (
	"slices"

	"fairlead/internal/access"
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
	RoutePage      = "GET /{$}"
	RouteStatus    = "GET /v1/status"
	RouteSnapshot  = "GET /v1/snapshot"
	RouteOffer     = "POST /v1/offer"
	RouteReport    = "POST /v1/report"
	RouteReports   = "GET /v1/reports"
	RouteProgress  = "GET /v1/progress"
	RoutePlan      = "POST /v1/plan"
	RouteApply     = "POST /v1/apply"
	RouteDrain     = "POST /v1/drain"
	RouteUndrain   = "POST /v1/undrain"
	RouteStage     = "POST /v1/stage"
	RoutePlanStage = "POST /v1/stage/plan"
	RouteRekey     = "POST /v1/rekey"
	RouteForget    = "POST /v1/forget"
	RouteMetrics   = "GET /metrics"
	RouteLive      = "GET /livez"
	RouteReady     = "GET /readyz"
)

// Limits on what is read from the other side.
const (
	MaxRequestSize  = 32 << 20
	MaxSnapshotSize = 512 << 20
)

// None is the body of a request or an answer that has nothing to say.
type None struct{}

// commandRoutes are those by which an operator changes the site.
var commandRoutes = []string{
	RouteApply, RouteApplyPart, RouteRollback, RouteAddBackend, RouteRemoveBackend,
	RouteDrain, RouteUndrain, RouteStage, RouteRekey, RouteForget, RouteAddRule, RouteRemoveRule,
}

// AgentRoutes are those by which an agent follows the conductor.
var AgentRoutes = []string{RouteSnapshot, RouteOffer, RouteReport, RouteReports}

var (
	readingRoutes  = []string{RoutePage, RouteStatus, RouteProgress, RouteFilter, RouteHistory, RouteExport, RouteMetrics, RouteLive, RouteReady}
	steeringRoutes = []string{RouteDrain, RouteUndrain, RouteForget, RouteStage, RoutePlanStage}
	partRoutes     = []string{RoutePlan, RouteApply, RoutePlanPart, RouteApplyPart, RouteRollback, RouteAddBackend, RouteRemoveBackend}

	routesOf = map[access.Role][]string{
		access.Agent:    AgentRoutes,
		access.Viewer:   readingRoutes,
		access.Owner:    slices.Concat(readingRoutes, steeringRoutes, partRoutes),
		access.Operator: slices.Concat(readingRoutes, steeringRoutes, []string{RouteAddRule, RouteRemoveRule}),
	}
)

// Opens reports whether a role may use a route. One that is not listed here is for admins alone.
func Opens(role access.Role, route string) bool {
	return role == access.Admin || slices.Contains(routesOf[role], route)
}
