package sim

import (
	"slices"
	"testing"
	"time"

	"fairlead/internal/decide"
	"fairlead/internal/site"
	"fairlead/internal/snapshot"
)

func TestUnequalBackendsConvergeAndStay(t *testing.T) {
	rounds := StandardFeedback().Run()
	if first := Spread(rounds[:1]); first < 0.5 {
		t.Fatalf("the run starts only %.0f%% from the mean", 100*first)
	}
	for end := 30; end <= len(rounds); end++ {
		spread, last := Spread(rounds[end-10:end]), rounds[end-1]
		if end%10 == 0 {
			t.Logf("round %d: within %.1f%% of the mean, %.2f%% on the second hop", end, 100*spread, 100*last.SecondHop)
		}
		if spread > 0.05 || last.SecondHop > 0.01 || last.Broken > 0 {
			t.Errorf("round %d: %.1f%% from the mean, %.2f%% on the second hop, %d broken", end, 100*spread, 100*last.SecondHop, last.Broken)
		}
	}
}

// Every backend fails its checks while it has more than it can do, so taking one out only makes the rest fail.
func TestOverloadEndsWithoutOscillation(t *testing.T) {
	const backends, fall, rise = 20, 6, 4
	for _, kind := range []site.Table{site.Adaptive, site.Maglev} {
		t.Run(string(kind), func(t *testing.T) {
			in := decide.Inputs{Spec: configure(kind, 4096, slices.Repeat([]int{1}, backends)), Health: map[site.Membership]site.Verdict{}}
			in.Spec.Services[0].Health = &site.HealthCheck{}
			in.Redirectors = map[string]decide.Redirector{}
			s, streak, flips, fewest := decide.Next(nil, in, epoch), make([]int, backends), make([]int, backends), backends

			for second := range 900 {
				now, demand := epoch.Add(time.Duration(second)*time.Second), 0.7
				if second >= 60 && second < 600 {
					demand = 1.3
				}
				for n, share := range sharesOf(&s.Services[0]) {
					m := site.Membership{Service: serviceName, Backend: backendAddress(n)}
					state, needed := site.Up, rise
					if capacity := 0.9 + 0.2*float64(n)/backends; demand*share*backends > capacity {
						state, needed = site.Failing, fall+n/2
					}
					if streak[n]++; second == 0 {
						in.Health[m] = site.Verdict{State: state}
					} else if state == in.Health[m].State {
						streak[n] = 0
					} else if streak[n] >= needed {
						in.Health[m], streak[n] = site.Verdict{State: state, Since: now}, 0
					}
					usage := &site.Usage{Settled: s.Sequence, Services: map[string]map[int]uint32{serviceName: {}}}
					in.Redirectors[backendName(n)] = decide.Redirector{Usage: usage}
				}
				in.Settled = s.Sequence
				next, serving := decide.Next(s, in, now), 0
				for n, b := range next.Services[0].Backends {
					if b.Down != s.Services[0].Backends[n].Down {
						flips[n]++
					}
					if !b.Down {
						serving++
					}
				}
				if s, fewest = next, min(fewest, serving); second == 300 && (!s.Services[0].Overwhelmed || serving < backends) {
					t.Errorf("in mid-overload %d backends serve, and overwhelmed is %v", serving, s.Services[0].Overwhelmed)
				}
			}
			svc := &s.Services[0]
			if slices.Max(flips) > 2 || fewest < backends/2 {
				t.Errorf("backends went out or in %v times, and at worst %d served", flips, fewest)
			}
			if shares := sharesOf(svc); svc.Overwhelmed || slices.Min(shares) < 0.95/backends {
				t.Errorf("after demand fell, overwhelmed is %v and the shares are %v", svc.Overwhelmed, shares)
			}
		})
	}
}

func sharesOf(svc *snapshot.Service) []float64 {
	current, _ := svc.Columns()
	shares := make([]float64, len(svc.Backends))
	for _, backend := range current {
		shares[backend] += 1 / float64(len(current))
	}
	return shares
}
