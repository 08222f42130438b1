package ipvs

import (
	"fmt"
	"net/netip"
	"testing"
	"time"

	"fairlead/internal/site"
	"fairlead/internal/snapshot"
)

// BenchmarkGuestPass times the first pass and one with no change, per pair of service and backend. The guest may be
// emulated, so only the ratios between sizes count.
func BenchmarkGuestPass(b *testing.B) {
	for _, size := range []struct{ services, backends int }{{10, 100}, {100, 100}, {10, 1000}, {100, 1000}} {
		b.Run(fmt.Sprintf("%d services of %d backends", size.services, size.backends), func(b *testing.B) {
			lb := newRig(b).addBalancer(b, "lb")
			services := copiesOf(service("", site.TCP, imaginary(size.backends)...), size.services)
			start := time.Now()
			lb.apply(b, services...)
			first := time.Since(start)
			for b.Loop() {
				lb.apply(b, services...)
			}
			pairs := float64(size.services * size.backends)
			b.ReportMetric(float64(first.Microseconds())/pairs, "first-µs/pair")
			b.ReportMetric(float64(b.Elapsed().Microseconds())/float64(b.N)/pairs, "steady-µs/pair")
		})
	}
}

// copiesOf returns copies of s, each with a name and an IPv4 VIP of its own.
func copiesOf(s snapshot.Service, n int) []snapshot.Service {
	services := make([]snapshot.Service, n)
	for i := range services {
		s.Name, s.Addresses = fmt.Sprint("s", i), []netip.Prefix{single(netip.AddrFrom4([4]byte{192, 0, 2, byte(1 + i)}))}
		services[i] = s
	}
	return services
}
