package failover

import (
	"net/netip"
	"time"

	"fairlead/internal/site"
	"fairlead/internal/snapshot"
)

// Tick is the step of a Tracker. It counts in ticks and not by the clock, so a balancer that stalls blames no backend.
const Tick = 100 * time.Millisecond

const (
	// budget is how many backends a balancer probes in a tick, besides those that have just missed one.
	budget = 50
	// fewestTicks is the time between a backend's probes in a site that is within the budget.
	fewestTicks = 2
	// misses is how many probes in a row, a tick apart, a backend must miss to count as silent.
	misses = 4
	// returnTicks is how long it must then answer. That keeps a link that flaps from moving its buckets to and fro, and lets
	// a host that has just booted judge its application.
	returnTicks = 20
	// firstTicks is how long a backend has for its first answer, since its agent may only just have learnt of the service.
	firstTicks = 50
)

// Target is a backend to probe.
type Target struct {
	Address netip.Addr
	Encap   site.Encap
	// Name is its host's.
	Name string
}

// Tracker says whom to probe when, and turns answers and their absence into Findings.
type Tracker struct {
	sequence uint64
	order    []*target
	targets  map[netip.Addr]*target
	tick     int
	// redirectorsAnswer says, by whether the family is IPv6, that some redirector's answer has reached this balancer.
	redirectorsAnswer map[bool]bool
	findings          *Findings
}

type target struct {
	Target
	// redirector says that it is known to have one that answers.
	redirector bool
	answer     Answer
	// unanswered counts the probes since its last answer.
	unanswered int
	// known says that it has ever answered, and local that it is this host.
	known, local, silent bool
	// overdue says that it has had its time for a first answer, which is none if it is expected.
	expected, overdue bool
	// since is the tick in which it was added, or in which it last missed probes while it was silent.
	since int
}

// Findings is what a balancer's probes show. It is never changed.
type Findings struct {
	// Sequence is the snapshot whose backends are probed.
	Sequence uint64
	// Silent has the backends that have stopped answering, or that do not answer though others of their kind do.
	Silent map[netip.Addr]bool
	// Unanswered has the others that have never answered, and says whether they have had their time.
	Unanswered map[netip.Addr]bool
	// Answering says that some other host answers.
	Answering bool

	// answers has those that say a service is out.
	answers map[netip.Addr]*Answer
	// newest is the newest snapshot that a backend has, and covered whether any passes on report.Receipt.Covered.
	newest  uint64
	covered bool
}

// Follow makes the snapshot's backends the targets.
func (t *Tracker) Follow(s *snapshot.Snapshot) {
	old := t.targets
	t.sequence, t.order, t.targets, t.findings = s.Sequence, nil, make(map[netip.Addr]*target, len(old)), nil
	for i := range s.Services {
		svc := &s.Services[i]
		for _, b := range svc.Backends {
			if b.ProbedSince == 0 {
				continue
			}
			kept := t.targets[b.Address]
			if kept == nil {
				kept = old[b.Address]
				if kept == nil {
					kept = &target{since: t.tick}
				}
				kept.Target, kept.redirector = Target{b.Address, svc.Encap, b.Name}, false
				t.order, t.targets[b.Address] = append(t.order, kept), kept
			}
			kept.redirector = kept.redirector || b.Agent != ""
		}
	}
}

// Expect says that the targets were answering before this agent started, so that they get no time for a first answer.
func (t *Tracker) Expect() {
	for _, b := range t.order {
		b.expected = true
	}
}

// Has reports whether a target is still one.
func (t *Tracker) Has(target Target) bool {
	b := t.targets[target.Address]
	return b != nil && b.Target == target
}

// Next moves on by a tick, and calls probe for each backend that is due. Answers must have been recorded before.
//
// Each probe promises that the backend will not count as silent for so long, unless a probe with no promise warns it. So
// it can stop resetting unknown connections before any goes to a stand-in.
func (t *Tracker) Next(probe func(to Target, promise time.Duration)) {
	t.tick++
	period := max(fewestTicks, (len(t.order)+budget-1)/budget)
	for i, b := range t.order {
		switch {
		case b.known && b.unanswered >= misses:
			b.since = t.tick
			t.setSilent(b, true)
		case b.known && t.tick-b.since >= returnTicks && b.unanswered == 0:
			t.setSilent(b, false)
		case !b.known && !b.overdue && b.unanswered > 1 && (t.tick-b.since >= firstTicks || (b.expected && b.unanswered >= misses)):
			b.overdue, t.findings = true, nil
		}
		if (t.tick+i)%period == 0 || (b.unanswered > 0 && !b.silent && (b.known || (b.expected && !b.overdue))) {
			promise := time.Duration(period+misses) * Tick
			if b.silent || b.unanswered >= misses/2 {
				promise = 0
			}
			b.unanswered++
			probe(b.Target, promise)
		}
	}
}

func (t *Tracker) setSilent(b *target, silent bool) {
	if b.silent != silent {
		b.silent, t.findings = silent, nil
	}
}

// Source is what an answer came from.
type Source uint8

// The sources.
const (
	// Kernel answers where there is no redirector, or an older one. It says nothing more.
	Kernel Source = iota
	Redirector
	// ThisHost needs no probe.
	ThisHost
)

// Heard records an answer.
func (t *Tracker) Heard(backend netip.Addr, from Source, answer Answer) {
	b := t.targets[backend]
	if b == nil {
		return
	}
	if from == Redirector && !t.redirectorsAnswer[backend.Is6()] {
		t.redirectorsAnswer, t.findings = map[bool]bool{backend.Is6(): true, backend.Is4(): t.redirectorsAnswer[backend.Is4()]}, nil
	}
	if !b.known || b.answer != answer {
		t.findings = nil
	}
	b.known, b.local, b.answer, b.unanswered = true, from == ThisHost, answer, 0
}

// Findings returns the same value for as long as nothing has changed.
func (t *Tracker) Findings() *Findings {
	if t.findings != nil {
		return t.findings
	}
	f := &Findings{Sequence: t.sequence, Silent: map[netip.Addr]bool{}, Unanswered: map[netip.Addr]bool{}, answers: map[netip.Addr]*Answer{}}
	for _, b := range t.order {
		switch {
		case b.silent, !b.known && b.overdue && b.redirector && t.redirectorsAnswer[b.Address.Is6()]:
			f.Silent[b.Address] = true
		case !b.known:
			f.Unanswered[b.Address] = b.overdue
		default:
			f.Answering, f.newest, f.covered = f.Answering || !b.local, max(f.newest, b.answer.sequence()), f.covered || b.answer.covered()
			if b.answer.anyOut() {
				f.answers[b.Address] = new(b.answer)
			}
		}
	}
	t.findings = f
	return f
}
