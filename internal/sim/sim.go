// Package sim runs the conductor's own decisions against modelled balancers, backends and connections. Every run
// follows from its seed.
package sim

import (
	"fmt"
	"math"
	"math/rand/v2"
	"net/netip"
	"time"

	"fairlead/internal/site"
)

const (
	serviceName = "web"
	// never is a drain deadline that no run reaches.
	never = 365 * 24 * time.Hour
	// The median lifetimes of connections, whose logarithms have a standard deviation of 1.
	shortLife = 15 * time.Second
	longLife  = 6 * time.Hour
)

var epoch = time.Date(2026, 1, 1, 0, 0, 0, 0, time.UTC)

func newRand(seed, stream uint64) *rand.Rand { return rand.New(rand.NewPCG(seed, stream)) }

func backendName(n int) string { return fmt.Sprint("b", n) }

func backendAddress(n int) netip.Addr { return netip.AddrFrom4([4]byte{10, 1, byte(n >> 8), byte(n)}) }

// backendNumber is the inverse of backendAddress.
func backendNumber(address netip.Addr) int {
	a := address.As4()
	return int(a[2])<<8 | int(a[3])
}

// configure returns a site of one service. Backend n has weights[n], and is absent if that is negative.
func configure(table site.Table, buckets int, weights []int) *site.Spec {
	svc := site.Service{DrainDeadline: never, Frontend: site.Frontend{
		Name: serviceName, Addresses: []netip.Prefix{netip.MustParsePrefix("192.0.2.10/32")}, Protocol: site.TCP,
		Ports: []site.PortRange{{First: 80, Last: 80}}, Engine: site.XDP, Table: table, Encap: site.GUE, Hash: site.HashFlow,
		Stage: site.Live, WhenDown: site.Keep,
	}}
	if table == site.Adaptive {
		svc.Buckets = buckets
	}
	for n, weight := range weights {
		if weight >= 0 {
			svc.Backends = append(svc.Backends, site.Backend{Name: backendName(n), Address: backendAddress(n), Weight: uint32(weight)})
		}
	}
	return &site.Spec{Tunnel: site.Tunnel{Ports: site.DefaultTunnelPorts()}, Services: []site.Service{svc}}
}

func lifetime(r *rand.Rand, median time.Duration) time.Duration {
	return time.Duration(float64(median) * math.Exp(r.NormFloat64()))
}

// remaining draws the time that a connection has left, given that it is open now. That favours the long ones.
func remaining(r *rand.Rand, median time.Duration) time.Duration {
	return time.Duration(r.Float64() * math.E * float64(lifetime(r, median)))
}
