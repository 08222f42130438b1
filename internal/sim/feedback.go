package sim

import (
	"math"
	"math/rand/v2"
	"slices"
	"time"

	"fairlead/internal/decide"
	"fairlead/internal/site"
	"fairlead/internal/snapshot"
)

// Feedback is a run of load feedback from a fresh table, on backends whose speeds differ fourfold.
type Feedback struct {
	Seed              uint64
	Backends, Buckets int
	Rounds            int
	// PerBucket is the mean number of connections in a bucket, and Long the share of them that live for hours.
	PerBucket, Long float64
	// Noise is the relative standard deviation of a measured load, and Lag its age in rounds.
	Noise float64
	Lag   int
}

// StandardFeedback returns the run that the manual shows.
func StandardFeedback() Feedback {
	return Feedback{Seed: 1, Backends: 200, Buckets: 65536, Rounds: 60, PerBucket: 30, Long: 0.01, Noise: 0.02, Lag: 1}
}

// Round is the state at the end of a round.
type Round struct {
	// Loads are as measured, relative to their mean.
	Loads []float64
	// SecondHop is the share of connections that are on a holder.
	SecondHop float64
	Broken    int
}

const (
	roundTime = 30 * time.Second
	tickTime  = 5 * time.Second
	// mostBackground is the most load that a backend has from other work, as a share of the service's mean.
	mostBackground = 0.2
)

// held is a connection that is followed one by one: a long-lived one, or one that a move of its bucket left behind.
// The short ones on current backends are far more, and are only counted.
type held struct {
	bucket, backend int
	ends            time.Time
	long            bool
}

type feedback struct {
	Feedback
	r                 *rand.Rand
	now               time.Time
	speed, background []float64
	in                decide.Inputs
	s                 *snapshot.Snapshot
	held              []held
	broken            int
}

// Run carries the run out.
func (f Feedback) Run() (rounds []Round) {
	w := &feedback{Feedback: f, r: newRand(f.Seed, 1), now: epoch}
	for n := range f.Backends {
		w.speed = append(w.speed, 1+3*float64(n)/float64(f.Backends-1))
		w.background = append(w.background, mostBackground*w.r.Float64())
	}
	w.in = decide.Inputs{Spec: configure(site.Adaptive, f.Buckets, slices.Repeat([]int{1}, f.Backends))}
	w.s = decide.Next(nil, w.in, w.now)
	for range int(f.Long * f.PerBucket * float64(f.Buckets)) {
		w.held = append(w.held, w.openLong(remaining(w.r, longLife)))
	}

	for round := range f.Rounds {
		rounds = append(rounds, w.measure())
		if round >= f.Lag {
			w.in.Load = &decide.Load{Values: map[string]float64{}}
			for n, load := range rounds[round-f.Lag].Loads {
				w.in.Load.Values[backendName(n)] = load
			}
		}
		for range roundTime / tickTime {
			w.tick()
		}
	}
	return rounds
}

func (w *feedback) slots() *snapshot.Slots { return w.s.Services[0].AllSlots() }

func (w *feedback) openLong(life time.Duration) held {
	bucket := w.r.IntN(w.Buckets)
	return held{bucket, int(w.slots().Current[bucket]), w.now.Add(life), true}
}

func (w *feedback) shortPerBucket() float64 { return w.PerBucket * (1 - w.Long) }

// tick lasts a grace period, within which every agent applies a snapshot.
func (w *feedback) tick() {
	w.now = w.now.Add(tickTime)
	for i, c := range w.held {
		if c.long && !c.ends.After(w.now) {
			w.held[i] = w.openLong(lifetime(w.r, longLife))
		}
	}
	w.held = slices.DeleteFunc(w.held, func(c held) bool { return !c.ends.After(w.now) })
	w.report(w.in.Settled)
	w.in.Settled = w.s.Sequence

	before := w.slots()
	w.s, w.in.Load = decide.Next(w.s, w.in, w.now), nil
	after := w.slots()
	for bucket, was := range before.Current {
		if was != after.Current[bucket] {
			mean := w.shortPerBucket()
			for range int(mean + math.Sqrt(mean)*w.r.NormFloat64() + 0.5) {
				w.held = append(w.held, held{bucket: bucket, backend: int(was), ends: w.now.Add(remaining(w.r, shortLife))})
			}
		}
	}
	w.held = slices.DeleteFunc(w.held, func(c held) bool {
		stranded := !slices.Contains(after.AppendBackends(make([]uint16, 0, 8), c.bucket), uint16(c.backend))
		if stranded {
			w.broken++
		}
		return stranded
	})
}

func (w *feedback) report(settled uint64) {
	lists := make([]map[int]uint32, w.Backends)
	w.in.Redirectors = make(map[string]decide.Redirector, w.Backends)
	for n := range lists {
		lists[n] = make(map[int]uint32, 2*w.Buckets/w.Backends)
		usage := &site.Usage{Settled: settled, Services: map[string]map[int]uint32{serviceName: lists[n]}}
		w.in.Redirectors[backendName(n)] = decide.Redirector{Usage: usage}
	}
	for bucket, backend := range w.slots().Current {
		lists[backend][bucket] = uint32(w.shortPerBucket())
	}
	for _, c := range w.held {
		lists[c.backend][c.bucket]++
	}
}

func (w *feedback) measure() Round {
	current, total := w.slots().Current, w.PerBucket*float64(w.Buckets)
	connections, round := make([]float64, w.Backends), Round{Broken: w.broken}
	for _, backend := range current {
		connections[backend] += w.shortPerBucket()
	}
	for _, c := range w.held {
		if !c.long {
			// The bucket's new backend is still filling up.
			connections[current[c.bucket]]--
		}
		if connections[c.backend]++; c.backend != int(current[c.bucket]) {
			round.SecondHop += 1 / total
		}
	}
	var capacity, sum float64
	for _, speed := range w.speed {
		capacity += speed
	}
	for n, count := range connections {
		load := (count/w.speed[n]*capacity/total + w.background[n]) * (1 + w.Noise*w.r.NormFloat64())
		round.Loads, sum = append(round.Loads, load), sum+load
	}
	for n := range round.Loads {
		round.Loads[n] *= float64(w.Backends) / sum
	}
	return round
}

// Spread returns how far from the mean the furthest backend is, with each one's load averaged over the rounds.
func Spread(rounds []Round) (worst float64) {
	for n := range rounds[0].Loads {
		var sum float64
		for _, round := range rounds {
			sum += round.Loads[n]
		}
		worst = max(worst, math.Abs(sum/float64(len(rounds))-1))
	}
	return worst
}
