package e2e

import (
	"fmt"
	"net/netip"
	"os"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"fairlead/internal/api"
	"fairlead/internal/config"
	"fairlead/internal/lab"
	"fairlead/internal/lab/guest"
	"fairlead/internal/site"
)

func BenchmarkSite(b *testing.B) {
	for _, services := range []int{100, 1000} {
		b.Run(fmt.Sprintf("xdp/%d-services", services), func(b *testing.B) { measureSite(b, site.XDP, services) })
	}
}

func BenchmarkGuestSite(b *testing.B) {
	guest.Need(b)
	for _, services := range []int{10, 100} {
		b.Run(fmt.Sprintf("emulated/ipvs/%d-services", services), func(b *testing.B) { measureSite(b, site.IPVS, services) })
	}
}

// manyServices returns a file of maglev services with ten backends each, which the router takes packets for but
// which do not exist.
func manyServices(engine site.Engine, services, firstWeight int) string {
	var text strings.Builder
	text.WriteString("services:\n")
	for n := range services {
		fmt.Fprintf(&text, "- {name: s%d, addresses: 198.18.%d.%d, ports: 80, engine: %s, health: none, backends: [", n, n/250, 1+n%250, engine)
		for i := 10 * n; i < 10*n+10; i++ {
			weight := 1
			if i == 0 {
				weight = firstWeight
			}
			fmt.Fprintf(&text, "{address: 198.19.%d.%d, weight: %d}, ", i/250, 1+i%250, weight)
		}
		text.WriteString("]}\n")
	}
	return text.String()
}

// measureSite reports the time from a snapshot's creation until the conductor hears that it is in the kernel, the
// kernel writes of passes with no change, and the agent's peak memory.
func measureSite(b *testing.B, engine site.Engine, services int) {
	s := newSite(b, lab.Options{AgentKeys: lab.Keys{"metrics": "127.0.0.1:7471", "repair_interval": "5s"}})
	lb := s.addBalancers("lb1")[0]
	s.writeFile("services.yaml", manyServices(engine, services, 1))
	s.must(s.Start(s.ctx()))
	s.awaitRoute(netip.MustParseAddr("198.18.0.1"), lb)
	s.ready()
	client, err := api.NewClient(s.Conductor.Socket(), "", config.ClientTLS{})
	s.must(err)
	defer client.Close()

	var delays []time.Duration
	for change := range 5 {
		proposal := &api.Proposal{Name: "services.yaml", Content: []byte(manyServices(engine, services, 2+change))}
		outcome, err := client.Apply(s.ctx(), proposal)
		s.must(err)
		// Await's pauses would be too coarse to time this.
		for ctx, progress := s.ctx(), (api.Progress{}); progress.Settled < outcome.Sequence; time.Sleep(10 * time.Millisecond) {
			progress, err = client.Progress(ctx)
			s.must(err)
		}
		heard := time.Now()
		delays = append(delays, heard.Sub(s.snapshot().Created))
	}

	number := func(text, pattern string) (sum float64) {
		for _, match := range regexp.MustCompile(`(?m)^`+pattern+`\s+(\S+)`).FindAllStringSubmatch(text, -1) {
			n, err := strconv.ParseFloat(match[1], 64)
			s.must(err)
			sum += n
		}
		return sum
	}
	const writes, passes = `fairlead_kernel_writes_total\S*`, "fairlead_agent_passes_total"
	before := s.awaitMetrics(lb)
	s.must(atLeast("kernel writes", int(number(before, writes)), len(delays)))
	var after string
	s.await(func() error {
		after = s.awaitMetrics(lb)
		return atLeast("passes", int(number(after, passes)-number(before, passes)), 2)
	})
	process, err := os.ReadFile(fmt.Sprintf("/proc/%d/status", lb.Daemon().Pid()))
	s.must(err)

	slices.Sort(delays)
	b.ReportMetric(0, "ns/op")
	b.ReportMetric(float64(delays[len(delays)/2].Milliseconds()), "ms/change")
	b.ReportMetric(float64(delays[len(delays)-1].Milliseconds()), "slowest-ms/change")
	b.ReportMetric(number(after, writes)-number(before, writes), "idle-writes")
	b.ReportMetric(number(string(process), "VmHWM:")/1024, "agent-peak-MB")
}
