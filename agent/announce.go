package agent

import (
	"cmp"
	"context"
	"log/slog"
	"maps"
	"net/netip"
	"path/filepath"
	"slices"
	"time"

	"fairlead/agent/internal/engine"
	"fairlead/bgp"
	"fairlead/internal/config"
	"fairlead/internal/envelope"
	"fairlead/internal/failover"
	"fairlead/internal/report"
	"fairlead/internal/site"
	"fairlead/internal/snapshot"
	"fairlead/internal/statefile"
)

// announceable returns the services whose VIPs a balancer should attract: those that it forwards, unless their stage,
// their health or a drain says otherwise.
func announceable(s *snapshot.Snapshot, balancer string, outcomes map[string]engine.Outcome) []*snapshot.Service {
	var services []*snapshot.Service
	for i := range s.Services {
		svc := &s.Services[i]
		outcome, placed := outcomes[svc.Name]
		withdrawn := (svc.Dark && svc.WhenDown == site.Withdraw) || s.Overrides.Drained(balancer, site.RoleBalancer, svc.Name)
		if placed && outcome.Err == nil && svc.AnnouncedBy(balancer) && !withdrawn {
			services = append(services, svc)
		}
	}
	return services
}

// bgpState has a route for each address of the services. Services that share an address share its route.
func bgpState(cfg *config.BGP, services []*snapshot.Service, plan *failover.Plan) (bgp.State, error) {
	var state bgp.State
	for _, p := range cfg.Peers {
		state.Peers = append(state.Peers, bgp.Peer{
			Address: p.Address, Interface: p.Interface, ASN: p.ASN, External: p.ASN == 0, Port: p.Port, Source: p.Source,
			NextHops: p.NextHops, Password: bgp.Password(p.Password), Multihop: p.Multihop, TTLSecurity: p.TTLSecurity, BFD: bgp.BFD(p.BFD),
		})
	}
	canary, canaryErr := stageRoute(cfg.Communities, cfg.Stages.Canary)
	live, liveErr := stageRoute(cfg.Communities, cfg.Stages.Live)
	if err := cmp.Or(canaryErr, liveErr); err != nil {
		return state, err
	}
	seen, troubled := map[netip.Prefix]bool{}, map[netip.Prefix]bool{}
	for _, svc := range services {
		for _, prefix := range svc.Addresses {
			troubled[prefix] = troubled[prefix] || plan.Trouble[svc.Name] != ""
		}
	}
	for _, svc := range services {
		route := live
		if svc.Stage == site.Canary {
			route = canary
		}
		for _, route.Prefix = range svc.Addresses {
			switch {
			case seen[route.Prefix]:
			case !troubled[route.Prefix]:
				state.Routes = append(state.Routes, route)
			case !plan.Withdraw:
				state.Routes = append(state.Routes, lastResort(route))
			}
			seen[route.Prefix] = true
		}
	}
	return state, nil
}

// lastResort makes a route worse than any other balancer's, by each attribute that a router may go by.
func lastResort(route bgp.Route) bgp.Route {
	route.LocalPref, route.Prepend, route.MED = 1, max(route.Prepend, route.Prepend+3), max(route.MED, route.MED+1000)
	return route
}

// stageRoute returns all of a route but its prefix.
func stageRoute(communities []string, stage config.RouteAttributes) (bgp.Route, error) {
	route := bgp.Route{MED: stage.MED, LocalPref: stage.LocalPref, Prepend: stage.Prepend}
	for _, text := range slices.Concat(communities, stage.Communities) {
		community, err := bgp.ParseCommunity(text)
		if err != nil {
			return route, err
		}
		route.Communities = append(route.Communities, community)
	}
	return route, nil
}

// announcer announces services over BGP.
type announcer struct {
	driver   *bgp.Driver
	graceful bool
	// offered holds, by name, the addresses of the services that the driver has been given.
	offered map[string][]netip.Prefix
	// withdrew is when a service last stopped being offered.
	withdrew time.Time
	err      error
}

func newAnnouncer(cfg *config.BGP, log *slog.Logger) (*announcer, error) {
	driver, err := bgp.New(bgp.Config{
		ASN: cfg.ASN, RouterID: cfg.RouterID, HoldTime: cfg.HoldTime, Keepalive: cfg.Keepalive,
		GracefulRestart: cfg.GracefulRestart, Logger: log,
	})
	if err != nil {
		return nil, err
	}
	return &announcer{driver: driver, graceful: cfg.GracefulRestart > 0}, nil
}

func (a *announcer) apply(ctx context.Context, cfg *config.BGP, services []*snapshot.Service, plan *failover.Plan) {
	state, err := bgpState(cfg, services, plan)
	if err == nil {
		err = a.driver.Apply(ctx, state)
	}
	a.err = err
	if err != nil {
		return
	}
	before := a.offered
	a.offered = make(map[string][]netip.Prefix, len(services))
	for _, svc := range services {
		a.offered[svc.Name] = svc.Addresses
		delete(before, svc.Name)
	}
	if len(before) > 0 {
		a.withdrew = time.Now()
	}
}

// describe puts the sessions in a report, and marks the services that a router has a route to. It reports whether that
// changed anything, and leaves the report's old lists as they were.
func (a *announcer) describe(r *report.Report) (changed bool) {
	stats := a.driver.Stats()
	var peers []report.Peer
	for _, p := range stats.Peers {
		peers = append(peers, report.Peer{
			Address: p.Address, Interface: p.Interface, State: string(p.State), Advertised: p.Advertised, Received: p.Received,
			BFD: p.BFD, BFDFailures: p.BFDFailures, Problem: p.Problem,
		})
	}
	changed, r.Peers = !slices.Equal(peers, r.Peers), peers

	announced := func(svc report.Service) bool {
		return slices.ContainsFunc(a.offered[svc.Name], func(p netip.Prefix) bool { return stats.Advertised[p] })
	}
	if !slices.ContainsFunc(r.Services, func(svc report.Service) bool { return svc.Announced != announced(svc) }) {
		return changed
	}
	r.Services = slices.Clone(r.Services)
	for i, svc := range r.Services {
		r.Services[i].Announced = announced(svc)
	}
	return true
}

// close takes every stop for a restart where graceful restart is on, since the kernel goes on forwarding.
func (a *announcer) close() error {
	if a.graceful {
		return a.driver.CloseForRestart()
	}
	return a.driver.Close()
}

const labelsFile = "labels.json"

var labelsFormat = envelope.Format[map[string]string]{Kind: "node labels", Version: 1}

// nodeLabels are those of the host's Kubernetes node, which choose its BGP peers. They come from the conductor, so
// agents need no access to the cluster, and are stored, so that an agent which boots alone still has its peers.
type nodeLabels struct {
	path string
	log  *slog.Logger
	// known is nil until a conductor has told them.
	known map[string]string
}

func loadLabels(stateDir string, log *slog.Logger) nodeLabels {
	l := nodeLabels{path: filepath.Join(stateDir, labelsFile), log: log}
	if stored, err := statefile.Read(l.path, labelsFormat.Decode, log); err != nil {
		log.Warn("cannot read the node's labels; waiting for the conductor's", "cause", err)
	} else if stored != nil {
		l.known = *stored
	}
	return l
}

func selectsNodes(cfg *config.BGP) bool {
	return cfg != nil && slices.ContainsFunc(cfg.Peers, func(p config.Peer) bool { return len(p.Nodes) > 0 })
}

// update takes the conductor's word, if it has one and it matters, and reports whether that is news.
func (l *nodeLabels) update(cfg *config.BGP, told map[string]string) bool {
	if told == nil || !selectsNodes(cfg) || l.known != nil && maps.Equal(l.known, told) {
		return false
	}
	l.known = told
	if err := statefile.Save(l.path, labelsFormat, &told); err != nil {
		l.log.Error("cannot store the node's labels", "cause", err)
	}
	return true
}

// narrow returns the settings with only this node's peers.
func (l *nodeLabels) narrow(cfg *config.BGP) *config.BGP {
	own := *cfg
	own.Peers = slices.DeleteFunc(slices.Clone(cfg.Peers), func(p config.Peer) bool { return !p.Nodes.Matches(l.known) })
	return &own
}

// problem explains why peers may be missing, if the agent cannot tell.
func (l *nodeLabels) problem(cfg *config.BGP) string {
	if l.known != nil || !selectsNodes(cfg) {
		return ""
	}
	return `peers with "nodes" are left out, since the conductor knows no Kubernetes node of this agent's name`
}
