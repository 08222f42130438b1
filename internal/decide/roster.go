package decide

import (
	"maps"
	"net/netip"
	"slices"
	"strings"
	"time"

	"fairlead/internal/report"
	"fairlead/internal/site"
)

// forgetTime is how long a silent agent stays in the roster once no service lists it.
const forgetTime = 24 * time.Hour

// Roster holds the last report of each agent. It is the one part of a conductor's knowledge that changes between
// decisions, and is not safe for concurrent use.
type Roster struct {
	agents map[string]*Agent
	// sorted has the agents in order of name, and index their places in the last Roll. Both are nil once one has come or gone.
	sorted []*Agent
	index  map[string]int
	// strangers are the agents whose snapshots are another site's.
	strangers map[offer]Stranger
}

// Agent is what is known of an agent.
type Agent struct {
	// Report is its last. It is never changed, since every Roll shares it.
	*report.Report
	// Seen is the time of its last report.
	Seen time.Time
	// Silent says that it has not reported for longer than planned changes wait.
	Silent bool

	quiet bool
	// applied is the newest snapshot that is known to have the agent's view, or 0 if that is not one of this site's.
	applied uint64
	// advanced is the time of the last report that showed it up to date or catching up.
	advanced time.Time
	// rejoined is when it last caught up after changes had gone on without it.
	rejoined time.Time
	// stoodIn has, by service, when it last reported that it used stand-ins. It is never changed.
	stoodIn map[string]time.Time
	// earlierRun is the one before the report's, and twinned is when such a run last reported again.
	earlierRun string
	twinned    time.Time
}

// KnownAgent is what is stored of an agent, so that the next conductor waits for it.
type KnownAgent struct {
	Name     string           `json:"name"`
	Roles    []site.Role      `json:"roles"`
	Features []report.Feature `json:"features,omitempty"`
	// Lost is when it was last heard, if it is silent.
	Lost time.Time `json:"lost,omitzero"`
}

// NewRoster waits for the agents that an earlier conductor knew as if they had just been heard.
func NewRoster(known []KnownAgent, now time.Time) *Roster {
	r := &Roster{agents: map[string]*Agent{}, strangers: map[offer]Stranger{}}
	for _, a := range known {
		seen := now
		if !a.Lost.IsZero() {
			seen = a.Lost
		}
		r.agents[a.Name] = &Agent{Report: &report.Report{Name: a.Name, Roles: a.Roles, Features: a.Features}, Seen: seen, advanced: seen}
	}
	return r
}

// Record takes a report, and says whether it is likely to let a change go on.
func (r *Roster) Record(s *State, sent *report.Report, now time.Time) (news bool, err error) {
	old, known := r.agents[sent.Name]
	if !known {
		if err := site.CheckName(sent.Name); err != nil {
			return false, refuse(Invalid, "the agent's name %.80q %v", sent.Name, err)
		}
	}
	if err := r.Admit(sent.Applied, sent.Name, now); err != nil {
		return false, err
	}
	published := s.Snapshot.Sequence
	a := Agent{Report: new(*sent), Seen: now, advanced: now, applied: s.applied(sent)}
	if a.Usage != nil && a.Usage.Settled > published {
		// It counts in the numbers of a conductor that has lost its state.
		a.Usage = nil
	}
	a.shareFeatures()
	switch {
	case !known:
		old, r.sorted, r.index = &Agent{Report: &report.Report{}}, nil, nil
		r.agents[a.Name] = old
	case a.Run == old.Run && a.Serial < old.Serial:
		return false, nil
	default:
		if a.Applied == old.Applied && a.applied > 0 {
			a.applied = max(a.applied, old.applied)
		}
		a.carryOn(old, a.applied < published && now.Sub(old.Seen) <= s.AgentTimeout)
	}
	if (known && a.advanced.Sub(old.advanced) > s.AgentTimeout) || (!known && 0 < a.applied && a.applied < published) {
		a.rejoined = now
	}
	a.noteStandIns(old.stoodIn)
	news = !known || a.applied != old.applied || a.listedAt() != old.listedAt() || !a.sameFindings(old)
	*old = a
	return news, nil
}

// applied returns the newest snapshot that is known to have the view which an agent reports.
func (s *State) applied(r *report.Report) uint64 {
	switch {
	case s.Lacks(r.Applied):
		return 0
	case r.OwnView && r.Applied.Sequence >= s.Views.Since(r.Name):
		return max(r.Applied.Sequence, s.Snapshot.Sequence)
	}
	return r.Applied.Sequence
}

// todaysFeatures is never changed.
var todaysFeatures = report.Features()

// shareFeatures gives the agents of this version one list. Each decision reads every agent's, and would miss the cache for each word.
func (a *Agent) shareFeatures() {
	if slices.Equal(a.Features, todaysFeatures) {
		a.Features = todaysFeatures
	}
}

func (a *Agent) noteStandIns(before map[string]time.Time) {
	a.stoodIn = nil
	for _, svc := range a.Services {
		at := before[svc.Name]
		if svc.StandInsFor != nil {
			at = a.Seen
		}
		if a.Seen.Sub(at) > learnTime {
			continue
		}
		if a.stoodIn == nil {
			a.stoodIn = map[string]time.Time{}
		}
		a.stoodIn[svc.Name] = at
	}
}

func (a *Agent) sameFindings(old *Agent) bool {
	return slices.Equal(a.Probes.Silent, old.Probes.Silent) && slices.Equal(a.Probes.Unanswered, old.Probes.Unanswered) &&
		len(a.stoodIn) == len(old.stoodIn) &&
		maps.EqualFunc(a.Verdicts, old.Verdicts, func(a, b report.Verdict) bool { return a.State == b.State })
}

// carryOn keeps what only the agent's earlier reports show.
func (a *Agent) carryOn(old *Agent, behind bool) {
	a.earlierRun, a.twinned, a.rejoined = old.earlierRun, old.twinned, old.rejoined
	if a.Run != old.Run {
		a.earlierRun = old.Run
		if a.Run == old.earlierRun && a.Run != "" {
			a.twinned = a.Seen
		}
	}
	if a.Usage == nil {
		a.Usage = old.Usage
	}
	if behind && a.applied == old.applied {
		a.advanced = old.advanced
	}
}

// ourTime converts a time in the agent's report to the conductor's clock.
func (a *Agent) ourTime(theirs time.Time) time.Time {
	if theirs.IsZero() {
		return theirs
	}
	return a.Seen.Add(theirs.Sub(a.Clock))
}

func (a *Agent) listedAt() uint64 {
	if a.Usage == nil {
		return 0
	}
	return a.Usage.Settled
}

// Roll is a copy of a Roster at one time, for one call of Observe.
type Roll struct {
	agents    []Agent
	index     map[string]int
	strangers []Stranger
	now       time.Time
}

// Call drops the agents that are long gone, and returns the rest in order of name.
func (r *Roster) Call(s *State, now time.Time) Roll {
	if r.sorted == nil {
		r.sorted = slices.SortedFunc(maps.Values(r.agents), func(a, b *Agent) int { return strings.Compare(a.Name, b.Name) })
	}
	agents := make([]Agent, 0, len(r.sorted))
	for _, a := range r.sorted {
		if now.Sub(a.Seen) > max(forgetTime, s.AgentTimeout) && s.Views.Services(a.Name) == nil {
			r.Remove(a.Name)
			continue
		}
		if a.Name == s.Forgotten {
			continue
		}
		// Once its view changes, nothing else would tell how far it had kept up.
		if a.OwnView && 0 < a.applied && a.applied < s.Snapshot.Sequence {
			a.applied = max(a.applied, s.applied(a.Report))
		}
		agents = append(agents, *a)
	}
	if len(r.index) != len(agents) || s.Forgotten != "" {
		r.index = make(map[string]int, len(agents))
		for i := range agents {
			r.index[agents[i].Name] = i
		}
	}
	maps.DeleteFunc(r.strangers, func(_ offer, stranger Stranger) bool { return now.Sub(stranger.seen) > s.AgentTimeout })
	return Roll{agents, r.index, slices.Collect(maps.Values(r.strangers)), now}
}

// Remove drops an agent until it reports again.
func (r *Roster) Remove(name string) {
	delete(r.agents, name)
	r.sorted, r.index = nil, nil
}

// outside returns an address that the agent sends tunnel packets from and that the tunnel's sources do not admit.
func (a *Agent) outside(admitted []netip.Prefix) (netip.Addr, bool) {
	for _, source := range a.Sources {
		if len(admitted) > 0 && !slices.ContainsFunc(admitted, func(p netip.Prefix) bool { return p.Contains(source) }) {
			return source, true
		}
	}
	return netip.Addr{}, false
}
