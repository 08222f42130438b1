package sim

import (
	"math"
	"math/rand/v2"
	"slices"
	"time"

	"fairlead/internal/decide"
	"fairlead/internal/site"
	"fairlead/internal/snapshot"
	"fairlead/internal/table"
)

// Policy is a way of spreading connections.
type Policy string

// The policies. Each of the last three is Adaptive with the conductor misled, so that one of its rules has no effect.
const (
	ECMP        Policy = "plain ECMP"
	MaglevAlone Policy = "Maglev alone"
	NoReports   Policy = "two slots without reports"
	Maglev      Policy = "Fairlead, maglev"
	Adaptive    Policy = "Fairlead, adaptive"

	NoPrepare   Policy = "swap without waiting for balancers"
	LateReports Policy = "trust late reports"
	NoGrace     Policy = "report without a grace period"
)

// Churn is a run of planned changes under traffic. It advances by the second.
type Churn struct {
	Seed     uint64
	Policy   Policy
	Buckets  int
	Backends int
	Changes  int
	// Between is the mean time between two changes.
	Between time.Duration
	// Rate is the number of new connections a second, and Long the share of them that live for hours.
	Rate int
	Long float64
	// AgentLag and ReportLag are the longest that a snapshot and a report take to arrive. Reports overtake each other.
	AgentLag, ReportLag time.Duration
}

// ChurnResult is what came of a Churn.
type ChurnResult struct {
	Connections, Broken int
	// LongLived counts the connections that were open during a change, and LongBroken those of them that broke.
	LongLived, LongBroken int
	// SecondHop is the share of packets that took one, if every connection sends at the same rate.
	SecondHop float64
	// Arrived says that once all connections had closed, the table reached its goal and every drain ended.
	Arrived bool
}

const (
	balancers = 3
	grace     = 5 * time.Second
	// handshake is the longest that a connection stays out of its backend's list of sockets.
	handshake = 5 * time.Second
)

type connection struct {
	hash          uint32
	backend       int
	visible, ends time.Time
	sawChange     bool
}

// published is a snapshot with its columns in terms of backend numbers, -1 for none.
type published struct {
	*snapshot.Snapshot
	current, previous []int
}

// delivery is something on its way.
type delivery struct {
	at time.Time
	do func()
}

type churn struct {
	Churn
	// Changes, traffic and delays each have their own stream, so that every policy meets the same changes and traffic.
	changes, traffic, delays *rand.Rand
	now                      time.Time

	weights  []int
	in       decide.Inputs
	latest   *published
	progress decide.Progress
	// agents are the balancers and then the backends. Each has a snapshot, and the conductor a belief about it.
	agents   []*published
	reported []uint64
	// settled is what was settled at each second.
	settled  []uint64
	inFlight []delivery

	open          []connection
	packets, hops int
	result        ChurnResult
}

// Run carries the run out.
func (c Churn) Run() ChurnResult {
	w := &churn{Churn: c, changes: newRand(c.Seed, 1), traffic: newRand(c.Seed, 2), delays: newRand(c.Seed, 3), now: epoch}
	w.weights = slices.Concat(slices.Repeat([]int{1}, c.Backends), slices.Repeat([]int{-1}, c.Backends/2))
	w.in.Redirectors = map[string]decide.Redirector{}
	for n := range w.weights {
		if c.Policy != ECMP && c.Policy != MaglevAlone {
			w.in.Redirectors[backendName(n)] = decide.Redirector{}
		}
	}
	w.configure()
	w.decide()
	w.agents = slices.Repeat([]*published{w.latest}, balancers+len(w.weights))
	w.reported = make([]uint64, len(w.agents))

	for left := c.Changes; left > 0; {
		if w.changes.Float64()*c.Between.Seconds() < 1 {
			w.change()
			left--
		}
		w.second(c.Rate)
	}
	for range 3 * (c.AgentLag + c.ReportLag + grace) / time.Second {
		w.second(c.Rate)
	}
	w.result.SecondHop = float64(w.hops) / float64(max(1, w.packets))

	w.open = nil
	for range 40 * (c.AgentLag + c.ReportLag + grace) / time.Second {
		if w.second(0); w.arrived() {
			w.result.Arrived = true
			break
		}
	}
	return w.result
}

func (w *churn) arrived() bool {
	draining := slices.ContainsFunc(w.latest.Services[0].Backends, func(b snapshot.Backend) bool { return b.Weight == 0 && !b.Drain.Done })
	return w.progress == decide.Progress{} && !draining
}

// change adds, removes or reweights a backend, or drains or undrains several.
func (w *churn) change() {
	r := w.changes
	for range 1 + r.IntN(3)*r.IntN(2) {
		n, active := r.IntN(len(w.weights)), 0
		for _, weight := range w.weights {
			active += min(1, max(0, weight))
		}
		if choice := r.IntN(3); w.weights[n] <= 0 || choice == 0 || 2*active <= w.Backends+1 {
			w.weights[n] = 1 + r.IntN(3)
		} else {
			w.weights[n] = 1 - choice
		}
	}
	w.configure()
	for i := range w.open {
		if c := &w.open[i]; !c.sawChange {
			c.sawChange = true
			w.result.LongLived++
		}
	}
}

func (w *churn) configure() {
	kind := site.Adaptive
	if w.Policy == Maglev || w.Policy == MaglevAlone || w.Policy == ECMP {
		kind = site.Maglev
	}
	w.in.Spec = configure(kind, w.Buckets, w.weights)
	if w.Policy == NoReports {
		// The conductor expects no reports for a session service.
		w.in.Spec.Services[0].Hash = site.HashSession
	}
}

func (w *churn) second(rate int) {
	w.now = w.now.Add(time.Second)
	due := w.inFlight
	w.inFlight = nil
	for _, d := range due {
		if d.at.After(w.now) {
			w.inFlight = append(w.inFlight, d)
		} else {
			d.do()
		}
	}
	w.decide()
	w.settled = append(w.settled, w.in.Settled)
	for range rate {
		w.connect()
	}
	w.forward()
	w.report()
}

// send delivers mostly at once and sometimes very late, as a network with a struggling host does.
func (w *churn) send(longest time.Duration, do func()) {
	delay := time.Duration(float64(longest) * math.Pow(w.delays.Float64(), 3))
	w.inFlight = append(w.inFlight, delivery{w.now.Add(delay), do})
}

func (w *churn) decide() {
	var prev *snapshot.Snapshot
	if w.latest != nil {
		prev, w.in.Settled = w.latest.Snapshot, slices.Min(w.reported)
		if w.Policy == NoPrepare {
			w.in.Settled = prev.Sequence
		}
	}
	next, progress := decide.Advance(prev, w.in, w.now)
	if w.progress = progress[serviceName]; next == prev {
		return
	}
	p := w.columns(next)
	w.latest = p
	for i := range w.agents {
		w.send(w.AgentLag, func() {
			if p.Sequence > w.agents[i].Sequence {
				w.agents[i] = p
			}
		})
	}
}

func (w *churn) columns(s *snapshot.Snapshot) *published {
	p, svc := &published{Snapshot: s}, &s.Services[0]
	if w.Policy == ECMP {
		for n, weight := range w.weights {
			p.current = append(p.current, slices.Repeat([]int{n}, max(0, weight))...)
		}
		p.previous = slices.Repeat([]int{-1}, len(p.current))
		return p
	}
	current, previous := svc.Columns()
	number := func(column []uint16, bucket int) int {
		if column == nil || column[bucket] == table.None {
			return -1
		}
		return backendNumber(svc.Backends[column[bucket]].Address)
	}
	for bucket := range current {
		p.current, p.previous = append(p.current, number(current, bucket)), append(p.previous, number(previous, bucket))
	}
	return p
}

func (p *published) bucket(hash uint32) int { return int(hash) % len(p.current) }

func (w *churn) connect() {
	r, life := w.traffic, shortLife
	if r.Float64() < w.Long {
		life = longLife
	}
	c := connection{hash: r.Uint32(), visible: w.now.Add(time.Duration(r.Int64N(int64(handshake)))), ends: w.now.Add(lifetime(r, life))}
	via := w.agents[r.IntN(balancers)]
	c.backend = via.current[via.bucket(c.hash)]
	w.open = append(w.open, c)
	w.result.Connections++
}

// forward sends a packet of every connection through every balancer, since routers may choose any.
func (w *churn) forward() {
	w.open = slices.DeleteFunc(w.open, func(c connection) bool {
		if !c.ends.After(w.now) {
			return true
		}
		for _, via := range w.agents[:balancers] {
			switch w.packets++; c.backend {
			case via.current[via.bucket(c.hash)]:
			case via.previous[via.bucket(c.hash)]:
				w.hops++
			default:
				if w.result.Broken++; c.sawChange {
					w.result.LongBroken++
				}
				return true
			}
		}
		return false
	})
}

// report has each agent report, on average every other second unless reports are prompt.
func (w *churn) report() {
	read := len(w.settled) - 1 - int(grace/time.Second)
	if w.Policy == NoGrace {
		read = len(w.settled) - 1
	}
	lists := make([]map[int]uint32, len(w.weights))
	for i, agent := range w.agents {
		if w.ReportLag > 0 && w.delays.IntN(2) == 0 {
			continue
		}
		w.send(w.ReportLag, func() { w.reported[i] = agent.Sequence })
		n := i - balancers
		if n < 0 || read < 0 || len(w.in.Redirectors) == 0 {
			continue
		}
		lists[n] = map[int]uint32{}
		usage := &site.Usage{Settled: w.settled[read], Services: map[string]map[int]uint32{serviceName: lists[n]}}
		if w.Policy == LateReports {
			usage.Settled = math.MaxUint64
		}
		w.send(w.ReportLag, func() { w.in.Redirectors[backendName(n)] = decide.Redirector{Usage: usage} })
	}
	for _, c := range w.open {
		if lists[c.backend] != nil && !c.visible.After(w.now) {
			lists[c.backend][w.latest.bucket(c.hash)]++
		}
	}
}
