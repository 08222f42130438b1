// Package report defines what an agent tells its conductor, and what it is told in return.
package report

import (
	"net/netip"
	"slices"
	"time"

	"fairlead/internal/site"
	"fairlead/internal/snapshot"
)

// Feature is something that an agent can do. A conductor relies on it only where every agent concerned reports it.
type Feature string

// The features.
const (
	// KeepsIntent says that the agent stores a snapshot's site and intent, and offers them back.
	KeepsIntent Feature = "intent"
	// DetailsEntries says that its services have EntriesByAddress and OldEntries.
	DetailsEntries Feature = "entry-details"
	// NamesSources says that its reports have Sources.
	NamesSources Feature = "tunnel-sources"
	// FollowsHolders says that as a backend it follows lists of holders, and as a balancer leaves that to them.
	FollowsHolders Feature = "holders"
	// FailsOver says that as a backend it judges itself and answers probes, and as a balancer probes and uses stand-ins.
	FailsOver Feature = "failover"
	// TakesViews says that unless it is a balancer, it needs only its own view of a snapshot.
	TakesViews Feature = "views"
	// FollowsPolicy says that as a balancer it heeds a service's Announce.
	FollowsPolicy Feature = "announce"
	// TakesFragments says that as a backend it collects UDP fragments, and passes them on as it would their datagram.
	TakesFragments Feature = "fragments"
)

// Features returns those of this version.
func Features() []Feature {
	return []Feature{KeepsIntent, DetailsEntries, NamesSources, FollowsHolders, FailsOver, TakesViews, FollowsPolicy, TakesFragments}
}

// Report is what an agent tells the conductor.
type Report struct {
	Name    string      `json:"name"`
	Roles   []site.Role `json:"roles"`
	Version string      `json:"version"`
	// Run is chosen at random by each run of an agent.
	Run string `json:"run,omitempty"`
	// Serial rises with each report of a run, so that one which was held up cannot undo a later one.
	Serial uint64 `json:"serial,omitempty"`
	// Clock is the host's time when it sent the report, by which its other times are to be read.
	Clock time.Time `json:"clock,omitzero"`
	// Engines are those that a balancer has.
	Engines []site.Engine `json:"engines,omitempty"`
	// Features are what the agent can do beyond what those of format 1 could.
	Features []Feature `json:"features,omitempty"`
	// Sources are the addresses that a balancer's tunnel packets come from.
	Sources []netip.Addr `json:"sources,omitempty"`
	// Applied is the snapshot that the agent last put into its kernel.
	Applied snapshot.ID `json:"applied"`
	// OwnView says that it was sent only a backend's view of that snapshot. Later ones may well have the same.
	OwnView bool `json:"own_view,omitempty"`
	// Addresses are those of a backend that no service lists by its name.
	Addresses []netip.Addr `json:"addresses,omitempty"`
	// Diverged says why the kernel's tables are not those of the newest snapshot that the agent has.
	Diverged string `json:"diverged,omitempty"`
	// Lingering says that routers may still be acting on a route that the agent has just withdrawn.
	Lingering bool `json:"lingering,omitempty"`
	// Synced says that the agent has heard from a conductor since it started.
	Synced   bool      `json:"synced"`
	Services []Service `json:"services"`
	Peers    []Peer    `json:"peers,omitempty"`
	// Peerless says that the agent is to speak BGP, and that none of its peers is for this node.
	Peerless bool `json:"peerless,omitempty"`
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
	// Verdicts are a backend's on itself, by service.
	Verdicts map[string]Verdict `json:"verdicts,omitempty"`
	// Receiving names the services in which a backend is drained and still gets packets.
	Receiving []string `json:"receiving,omitempty"`
	// Probes is what a balancer's probes show.
	Probes Probes `json:"probes,omitzero"`
	// Closed has the flows of the last Receipt.WaitedFor that a balancer has seen close.
	Closed []Entry `json:"closed,omitempty"`
	// Load is the host's CPU use, from 0 to 1.
	Load *float64 `json:"load,omitempty"`
}

// Verdict is the outcome of a backend's own checks of a service. See site.Verdict.
type Verdict struct {
	State   site.HealthState `json:"state"`
	Since   time.Time        `json:"since,omitzero"`
	Cause   string           `json:"cause,omitempty"`
	Suspect bool             `json:"suspect,omitempty"`
	// Unproven says that the check which fails has never passed since the agent started.
	Unproven bool `json:"unproven,omitempty"`
}

// Probes lists the backends that do not answer a balancer. All others that the snapshot has it probe do.
type Probes struct {
	// Sequence is that snapshot.
	Sequence uint64 `json:"sequence"`
	// Silent are those that should answer. Unanswered are those that never have, which may be for a firewall.
	Silent     []netip.Addr `json:"silent,omitempty"`
	Unanswered []netip.Addr `json:"unanswered,omitempty"`
	// Answering says that some other host does answer.
	Answering bool `json:"answering,omitempty"`
}

// TrustTime is how long Receipt.Fresh holds. It outlasts the pause between two reports, and is shorter than default checks take from their
// first failure to a verdict.
const TrustTime = 2500 * time.Millisecond

// Receipt is the conductor's answer to a Report.
type Receipt struct {
	// Settled is the newest snapshot that every agent has applied.
	Settled uint64 `json:"settled"`
	// Applied is the newest snapshot that has the agent's view.
	Applied uint64 `json:"applied,omitempty"`
	// AtRest says that no decision waits for the backend's list of connections.
	AtRest bool `json:"at_rest,omitempty"`
	// Respite is how much longer than usual the agent may wait with a report that has no news.
	Respite time.Duration `json:"respite,omitempty"`
	// Fresh says that the agent has the newest snapshot, and that none of its tables is about to change unprepared.
	// For TrustTime from when it sent the report, its redirector may reset a connection that no backend claims.
	Fresh bool `json:"fresh,omitempty"`
	// Covered says that some other balancer announces every live service, is up to date and has no trouble.
	Covered bool `json:"covered,omitempty"`
	// WaitedFor has the flows of every balancer's Service.WaitedFor.
	WaitedFor []site.Flow `json:"waited_for,omitempty"`
	// Labels are those of the Kubernetes node that has the agent's name. They are nil if no such node is known.
	Labels map[string]string `json:"labels,omitzero"`
}

// Pause returns how long an agent waits with a report that has no news.
func (r *Receipt) Pause(now time.Time) time.Duration {
	if r.Respite == 0 {
		return time.Second
	}
	return ToTick(now, time.Second+r.Respite)
}

// ToTick lengthens a wait so that it ends at a tick of the clock, since a conductor spends less on a burst of agents than
// on waking for each.
func ToTick(now time.Time, wait time.Duration) time.Duration {
	const tick = 200 * time.Millisecond
	return now.Add(wait + tick).Truncate(tick).Sub(now)
}

// Service is the state of a service on one balancer.
type Service struct {
	Name   string      `json:"name"`
	Engine site.Engine `json:"engine,omitempty"`
	// Announced says that a router has been sent a route to the service, on a session that is up.
	Announced bool `json:"announced"`
	// Error says why the service is not forwarded.
	Error string `json:"error,omitempty"`
	// Trouble says why the balancer has withdrawn its routes or, if it is still Announced, made them less attractive.
	Trouble string `json:"trouble,omitempty"`
	// StandInsFor names the backends whose buckets it sends to stand-ins.
	StandInsFor []string `json:"stand_ins_for,omitempty"`
	// Note says why it runs otherwise than configured.
	Note    string `json:"note,omitempty"`
	Packets uint64 `json:"packets"`
	Bytes   uint64 `json:"bytes"`
	// Entries counts IPVS's connection entries by backend, leaving out those with none.
	Entries map[string]uint64 `json:"entries,omitempty"`
	// EntriesByAddress counts the same by the backend's address, which tells apart two that have one name.
	EntriesByAddress map[netip.Addr]uint64 `json:"entries_by_address,omitempty"`
	// OldEntries counts those that were made under an earlier table, and so may lead elsewhere than today's does.
	OldEntries uint64 `json:"old_entries,omitempty"`
	// WaitedFor lists the established entries of draining backends, up to a limit.
	WaitedFor []Entry `json:"waited_for,omitempty"`
}

// Entry is a flow in IPVS's table, and the time of its last packet.
type Entry struct {
	Flow    site.Flow  `json:"flow"`
	Backend netip.Addr `json:"backend,omitzero"`
	Heard   time.Time  `json:"heard"`
}

// PeerEstablished is the state of a BGP session that is up.
const PeerEstablished = "established"

// BFDUp is the state of a BFD session that is up.
const BFDUp = "up"

// Peer is the state of a BGP session.
type Peer struct {
	// Group is the name that the agent's file gives the peer, if any.
	Group string `json:"group,omitempty"`
	// Address is invalid while no router is found on Interface, which only an unnumbered peer has.
	Address    netip.Addr `json:"address"`
	Interface  string     `json:"interface,omitempty"`
	State      string     `json:"state"`
	Advertised int        `json:"advertised"`
	// Received counts the routes that the router sends, none of which is used.
	Received int `json:"received,omitempty"`
	// BFD is "up", "down", or empty for a peer without BFD. BFDFailures counts the times that it has gone down.
	BFD         string `json:"bfd,omitempty"`
	BFDFailures uint64 `json:"bfd_failures,omitempty"`
	Problem     string `json:"problem,omitempty"`
}

// Name is what the agent's file calls the peer.
func (p Peer) Name() string {
	if p.Interface != "" {
		return p.Interface
	}
	return p.Address.String()
}

// Takes reports whether a service's policy lets its routes go to the peer.
func (p Peer) Takes(policy site.Announce) bool {
	return policy.Reaches(p.Group, p.Interface, p.Address.WithZone("").String())
}

// Attracts reports whether packets for a service that the balancer has reported come to it. Without BGP, they come by
// routes that someone else keeps.
func (r *Report) Attracts(svc *Service) bool {
	return svc.Announced || (svc.Error == "" && r.Is(site.RoleBalancer) && len(r.Peers) == 0 && !r.Peerless)
}

// RuleCounters are a rule's counters on one balancer, or their sum.
type RuleCounters struct {
	Dropped      uint64 `json:"dropped"`
	DroppedBytes uint64 `json:"dropped_bytes"`
	// Passed counts the packets that were within the rule's rate.
	Passed uint64 `json:"passed"`
}

// Is reports whether the agent has a role.
func (r *Report) Is(role site.Role) bool { return slices.Contains(r.Roles, role) }

// Has reports whether the agent has a feature.
func (r *Report) Has(feature Feature) bool { return slices.Contains(r.Features, feature) }

// Brief returns the report without the long lists that only decisions need.
func (r *Report) Brief() Report {
	brief := *r
	brief.Usage, brief.Verdicts, brief.Closed, brief.Services = nil, nil, nil, slices.Clone(r.Services)
	for i := range brief.Services {
		brief.Services[i].WaitedFor = nil
	}
	return brief
}
