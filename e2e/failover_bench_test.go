package e2e

import (
	"fmt"
	"math/rand/v2"
	"net/netip"
	"os/exec"
	"runtime"
	"slices"
	"strings"
	"testing"
	"time"

	"fairlead/internal/lab"
	"fairlead/internal/report"
)

// withDefaults returns the options of a site that has BFD at 100 ms × 3, and none of the tests' shorter timers.
func withDefaults(tb testing.TB, router string) lab.Options {
	return lab.Options{
		NewSpeaker: speaker(tb, router), BFD: fastBFD,
		AgentKeys: lab.Keys{"grace": "", "linger": "", "repair_interval": ""}, ConductorKeys: lab.Keys{"agent_timeout": ""},
	}
}

// BenchmarkFailover measures a backend's failures under long-lived connections and 100 new ones a second. BIRD's sites
// have a maglev table, and FRR's an adaptive one.
func BenchmarkFailover(b *testing.B) {
	for _, event := range []struct {
		name    string
		measure func(b *testing.B, s *testSite, conductor bool)
	}{{"applications-restart", measureRollingRestart}, {"backend-loses-power", measurePowerLoss}} {
		for _, conductor := range []bool{true, false} {
			for i, router := range routers {
				b.Run(fmt.Sprintf("%s/conductor=%v/%s", event.name, conductor, router), func(b *testing.B) {
					b.ReportMetric(0, "ns/op")
					event.measure(b, failoverSite(b, withDefaults(b, router), lab.Service{Keys: []lab.Keys{{}, {"table": "adaptive"}}[i]}), conductor)
				})
			}
		}
	}
}

// measureRollingRestart kills one application under long-lived connections, and then restarts each in turn, twice.
func measureRollingRestart(b *testing.B, s *testSite, conductor bool) {
	if !conductor {
		s.Conductor.Kill()
	}
	victim, long, short := s.Host("a"), s.traffic(lab.Load{Busy: failoverLoad.Busy}), s.traffic(lab.Load{NewPerSecond: failoverLoad.NewPerSecond})
	time.Sleep(time.Second + rand.N(time.Second))
	victim.Server.Stop()
	time.Sleep(5 * time.Second)
	s.must(victim.Server.Start())
	s.survivorsWork(long.Finish(), victim)
	s.restartInTurn(3 * time.Second)
	s.restartInTurn(time.Second)
	r := short.Finish()
	b.ReportMetric(float64(r.Opened), "opened")
	b.ReportMetric(float64(r.Rejected), "refused")
	b.ReportMetric(float64(r.Refused-r.Rejected), "died-with-it")
	b.ReportMetric(r.SlowestNew.Seconds(), "slowest-new-s")
	if r.Rejected > 0 {
		b.Error(r.Err())
	}
}

func measurePowerLoss(b *testing.B, s *testSite, conductor bool) {
	victim, long := s.Host("a"), s.traffic(lab.Load{Busy: failoverLoad.Busy})
	short := s.traffic(lab.Load{NewPerSecond: failoverLoad.NewPerSecond, Timeout: 10 * time.Second})
	var times []time.Duration
	for range failovers {
		time.Sleep(time.Second + rand.N(time.Second))
		times = append(times, s.losePower(victim, conductor))
		if !conductor {
			s.must(s.Conductor.Start(s.ctx()))
			s.await(func() error { return s.Ready(b.Context()) })
			s.awaitProbes()
		}
	}
	slices.Sort(times)
	s.survivorsWork(long.Finish(), victim)
	r := short.Finish()
	b.ReportMetric(times[len(times)/2].Seconds(), "median-s")
	b.ReportMetric(slices.Max(times).Seconds(), "slowest-s")
	b.ReportMetric(float64(r.Opened), "opened")
	b.ReportMetric(float64(r.Rejected), "refused")
	b.ReportMetric(float64(r.Refused-r.Rejected), "died-with-it")
}

// BenchmarkSaturation has four busy loops compete for each processor for five minutes.
func BenchmarkSaturation(b *testing.B) {
	for _, router := range routers {
		b.Run(router, func(b *testing.B) {
			s := failoverSite(b, withDefaults(b, router), lab.Service{})
			s.awaitBFD(s.Balancers()...)
			traffic, routes, logged := s.traffic(failoverLoad), s.watchRoutes(), len(s.Conductor.Log())
			for range 4 * runtime.NumCPU() {
				loop, err := s.Conductor.Namespace.Start(exec.CommandContext(b.Context(), "sh", "-c", "while :; do :; done"))
				s.must(err)
				defer loop.Kill()
			}
			time.Sleep(5 * time.Minute)
			var failures uint64
			for _, h := range s.Balancers() {
				failures += s.report(h).Peers[0].BFDFailures
			}
			log := s.Conductor.Log()[logged:]
			b.ReportMetric(float64(failures), "bfd-failures")
			b.ReportMetric(float64(strings.Count(log, "is down")), "taken-out")
			if err := routes.Quiet(s.ctx(), bothVIPs...); err != nil || strings.Contains(log, "no backend is healthy") {
				b.Errorf("routes have changed, or the site went dark: %v\n%s", err, log)
			}
			reportConnections(b, traffic)
		})
	}
}

// BenchmarkProbes measures an idle balancer's agent with 1,000 backends, which are addresses of one host, with and
// without probes. The kernel charges it for the whole trip of each probe, through the router and the backend.
func BenchmarkProbes(b *testing.B) {
	options := withDefaults(b, "BIRD")
	options.BFD = 0
	s := newSite(b, options)
	lb, sink, network := s.addBalancers("lb1")[0], s.addBackends("sink")[0], netip.MustParsePrefix("198.19.0.0/22")
	s.must(sink.AddAddress("lo", network), s.Router.SetRoute(network, sink.IPv4))
	backends := []string{fmt.Sprintf("{name: sink, address: %v}", sink.IPv4)}
	for address := network.Addr().Next(); len(backends) < 1000; address = address.Next() {
		backends = append(backends, address.String())
	}
	web := lab.Service{Name: "web", Keys: lab.Keys{"backends": "[" + strings.Join(backends, ", ") + "]", "health": "none", "table": "adaptive"}}
	s.start(web)
	b.ReportMetric(0, "ns/op")
	b.ReportMetric(s.processorShare(lb, 20*time.Second), "%core-without")

	web.Keys["health"] = "{tunnel: true, tcp: false, interval: 1m, fall: 10}"
	s.apply(web)
	s.awaitProbes()
	b.ReportMetric(s.processorShare(lb, 20*time.Second), "%core-with")
	s.awaitReport(lb, func(r report.Report) error {
		return atLeast("answers", 1000-len(r.Probes.Silent)-len(r.Probes.Unanswered), 1000)
	})
}
