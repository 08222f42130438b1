package e2e

import (
	"fmt"
	"math/rand/v2"
	"os"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"fairlead/internal/lab"
	"fairlead/internal/lab/testlab"
	"fairlead/internal/report"
)

// failovers is how many times a benchmark repeats its event.
const failovers = 5

var failoverLoad = lab.Load{Busy: 100, NewPerSecond: 100}

// BenchmarkBFD measures events with BFD at 100 ms × 3, under long-lived connections and 100 new ones a second.
func BenchmarkBFD(b *testing.B) {
	for _, event := range []struct {
		name    string
		measure func(*testing.B, string)
	}{
		{"balancer-hangs", measureHang}, {"uplink-goes-silent", measureSilentUplink}, {"agent-upgraded", measureUpgrade},
		{"agent-killed", measureKill},
	} {
		for _, router := range routers {
			b.Run(event.name+"/"+router, func(b *testing.B) { event.measure(b, router) })
		}
	}
}

// repeatFailover reports on an event that returns how long the router took to drop a route.
func repeatFailover(b *testing.B, s *testSite, event func(round int, traffic *lab.Traffic) time.Duration) {
	traffic := s.traffic(failoverLoad)
	var times []time.Duration
	for round := range failovers {
		// BFD's timers have settled after a second, and the event falls anywhere between two of its packets.
		time.Sleep(time.Second + rand.N(fastBFD))
		times = append(times, event(round, traffic))
	}
	slices.Sort(times)
	b.ReportMetric(times[len(times)/2].Seconds(), "median-s")
	b.ReportMetric(slices.Max(times).Seconds(), "slowest-s")
	reportConnections(b, traffic)
}

func reportConnections(b *testing.B, traffic *lab.Traffic) {
	r := traffic.Finish()
	b.ReportMetric(0, "ns/op")
	b.ReportMetric(float64(r.Broken), "broken")
	b.ReportMetric(float64(r.Refused), "refused")
	b.ReportMetric(float64(r.Opened), "opened")
	b.ReportMetric(r.LongestPause.Seconds(), "longest-pause-s")
	b.ReportMetric(r.SlowestNew.Seconds(), "slowest-new-s")
	if err := r.Err(); err != nil {
		b.Error(err)
	}
}

func measureHang(b *testing.B, router string) {
	s, balancers := newBFDSite(b, router, fastBFD)
	repeatFailover(b, s, func(round int, traffic *lab.Traffic) time.Duration { return s.hang(balancers[round%2], traffic) })
}

func measureSilentUplink(b *testing.B, router string) {
	s := newUplinkSite(b, router, fastBFD)
	repeatFailover(b, s.testSite, func(round int, traffic *lab.Traffic) time.Duration { return s.silence(s.leaves[round%2], traffic) })
}

// measureRestarts counts the datagrams that restarts lose, and the restarts in which the router's route changed.
func measureRestarts(b *testing.B, router string, restart func(*testSite, *lab.Host)) {
	s, balancers := newBFDSite(b, router, fastBFD)
	traffic, stream, moved := s.traffic(failoverLoad), s.packetStream(), 0
	for round := range failovers {
		routes := s.watchRoutes()
		restart(s, balancers[round%2])
		stream.flow()
		if routes.Quiet(s.ctx(), bothVIPs...) != nil {
			moved++
		}
	}
	stream.stop()
	stream.sender.Wait()
	reportConnections(b, traffic) // which gives the last datagrams time to arrive
	sent, missing, err := stream.state()
	s.must(err)
	b.ReportMetric(float64(sent), "packets")
	b.ReportMetric(float64(missing), "packets-lost")
	b.ReportMetric(float64(moved), "routes-moved")
}

func measureUpgrade(b *testing.B, router string) {
	measureRestarts(b, router, (*testSite).restartSlowly)
}

func measureKill(b *testing.B, router string) {
	measureRestarts(b, router, func(s *testSite, h *lab.Host) {
		h.Kill()
		time.Sleep(2 * time.Second) // the systemd unit's RestartSec
		s.must(h.Start(s.ctx()))
		s.ready()
		s.awaitBFD(h)
	})
}

// BenchmarkRouterSendsRoutes measures what an idle agent costs when a router sends it 200,000 routes.
func BenchmarkRouterSendsRoutes(b *testing.B) {
	const routes, window = 200_000, 30 * time.Second
	s := newSite(b, lab.Options{AgentKeys: lab.Keys{"repair_interval": ""}})
	lb, talker := s.addBalancers("lb1")[0], s.add(lab.HostSpec{Name: "talker"})
	s.addBackends("a")
	var conf strings.Builder
	fmt.Fprintf(&conf, "router id %v; protocol device { }\nprotocol bgp { local as 64999; neighbor %v as %d; passive; ipv4 { import none; export all; }; }\n",
		talker.IPv4, lb.IPv4, lab.BalancerASN)
	conf.WriteString("protocol static { ipv4;\n")
	for i := range routes {
		fmt.Fprintf(&conf, "route 10.%d.%d.%d/32 blackhole;\n", i>>16, i>>8&0xff, i&0xff)
	}
	s.must(testlab.RunBIRD(s.Lab, talker, conf.String()+"}\n"))
	s.start(lab.Service{Name: "web"})
	b.ReportMetric(0, "ns/op")
	b.ReportMetric(s.processorShare(lb, window/3), "%core-without")

	lb.BGP = lab.Keys{"peers": fmt.Sprintf("[{address: %v, asn: %d}, {address: %v, asn: 64999}]", lb.Gateway(), lab.RouterASN, talker.IPv4)}
	s.must(lb.Reload())
	s.awaitReport(lb, func(r report.Report) error {
		return atLeast("routes received", r.Peers[len(r.Peers)-1].Received, routes)
	})
	b.ReportMetric(s.processorShare(lb, window), "%core-with")
}

// processorShare returns the percentage of one processor that a host's daemon uses over the coming time.
func (s *testSite) processorShare(h *lab.Host, window time.Duration) float64 {
	ticks := func() (sum float64) {
		stat, err := os.ReadFile(fmt.Sprintf("/proc/%d/stat", h.Daemon().Pid()))
		s.must(err)
		const userTime = 13 // the system time follows it
		for _, field := range strings.Fields(string(stat))[userTime : userTime+2] {
			n, err := strconv.ParseFloat(field, 64)
			s.must(err)
			sum += n
		}
		return sum
	}
	before := ticks()
	time.Sleep(window)
	return (ticks() - before) / window.Seconds() // a tick is a hundredth of a second
}
