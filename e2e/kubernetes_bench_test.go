package e2e

import (
	"fmt"
	"net/http"
	"net/netip"
	"slices"
	"strings"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"

	"fairlead/internal/lab/kubelab"
	"fairlead/internal/report"
)

// BenchmarkKubernetesAddresses times Services from the first request to create one until the last has its address in
// its status, and until a balancer announces them all. The time that the API server takes to create them is the floor.
func BenchmarkKubernetesAddresses(b *testing.B) {
	for _, n := range []int{100, 1000} {
		b.Run(fmt.Sprint("services=", n), func(b *testing.B) {
			var created, addressed, announced time.Duration
			for range b.N {
				s := newKubeSite(b, "10.200.0.0/20")
				for i := range 50 {
					s.user.CreateNode(fmt.Sprint("n", i), "", netip.AddrFrom4([4]byte{198, 51, 100, byte(70 + i)}))
				}
				balancer := s.addBalancers("lb")[0]
				s.must(s.Start(s.ctx()))
				s.awaitFirstPass("first")

				start := time.Now()
				s.createServices(n)
				created += time.Since(start)
				s.await(func() error {
					return atLeast("Services written", countWith(s.clusterWrites(), "patch services shop/s"), n)
				})
				addressed += time.Since(start)
				s.awaitReport(balancer, func(r report.Report) error {
					announced := slices.DeleteFunc(r.Services, func(svc report.Service) bool { return !svc.Announced })
					return atLeast("announced services", len(announced), n+1)
				})
				announced += time.Since(start)

				s.wantDistinctAddresses(n + 1)
				s.await(func() error { return atLeast("Events", countWith(s.clusterWrites(), "create events"), 2*(n+1)) })
				before := len(s.clusterWrites())
				s.must(s.Conductor.Stop(s.ctx()), s.Conductor.Start(s.ctx()))
				s.awaitFirstPass("last")
				// The state is left out: each term claims it, and the new Service changes it.
				writes := slices.DeleteFunc(s.clusterWrites()[before:], func(write string) bool {
					return strings.Contains(write, "shop/last") || strings.Contains(write, " secrets ")
				})
				if len(writes) > 0 {
					b.Fatalf("the restart wrote %v", writes)
				}
			}
			b.ReportMetric(0, "ns/op")
			b.ReportMetric(created.Seconds()/float64(b.N), "s-created")
			b.ReportMetric(addressed.Seconds()/float64(b.N), "s-addressed")
			b.ReportMetric(announced.Seconds()/float64(b.N), "s-announced")
			b.ReportMetric(float64(addressed)/float64(created), "addressed/created")
		})
	}
}

// awaitFirstPass waits until a starting conductor has been through every Service, by making one more.
func (s *kubeSite) awaitFirstPass(name string) {
	s.t.Helper()
	s.user.CreateService(name, "", "ports: [{port: 80}]")
	s.await(func() error {
		published, err := s.Conductor.Snapshot(s.t.Context())
		if err == nil && published.Service("shop/"+name) == nil {
			return fmt.Errorf("%s is not served", name)
		}
		return err
	})
}

func (s *kubeSite) createServices(n int) {
	s.t.Helper()
	group, ctx := errgroup.WithContext(s.t.Context())
	group.SetLimit(8)
	for i := range n {
		group.Go(func() error {
			body := kubelab.ServiceYAML(fmt.Sprint("s", i), "", "allocateLoadBalancerNodePorts: false, ports: [{port: 80}]")
			return s.user.Do(ctx, http.MethodPost, s.user.Path("services"), body, nil)
		})
	}
	s.must(group.Wait())
}

func (s *kubeSite) wantDistinctAddresses(n int) {
	s.t.Helper()
	seen := map[netip.Addr]bool{}
	for _, svc := range s.user.Services() {
		for _, addr := range svc.Addresses() {
			seen[addr] = true
		}
	}
	if len(seen) != n {
		s.t.Fatalf("%d Services have %d addresses", n, len(seen))
	}
}

func countWith(lines []string, prefix string) int {
	return len(slices.DeleteFunc(lines, func(line string) bool { return !strings.HasPrefix(line, prefix) }))
}
