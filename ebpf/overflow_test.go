package ebpf

import (
	"errors"
	"fmt"
	"net/netip"
	"testing"

	"fairlead/ebpf/internal/image"
	"fairlead/internal/lab/labtest"
)

// crowdedService has n backends, and a port of its own on the rig's VIPs.
func crowdedService(n int) Service {
	s := rigService("crowd")
	s.Ports, s.Backends = []PortRange{{80, 80}}, rigBackends(n)
	return s
}

// expectOnlyRefused fails unless err is about this one service, and says that the image is full.
func expectOnlyRefused(t *testing.T, err error, service string) {
	t.Helper()
	var parts []error
	if joined, ok := err.(interface{ Unwrap() []error }); ok {
		parts = joined.Unwrap()
	}
	refusal, _ := errors.AsType[*ServiceError](err)
	if len(parts) != 1 || refusal == nil || refusal.Service != service || !errors.Is(err, image.ErrFull) {
		t.Fatalf("got %v, want only that %s does not fit", err, service)
	}
}

func TestBalancerLeavesOutOnlyTheServiceThatOverfillsIt(t *testing.T) {
	t.Parallel()
	r := newXDPRig(t, 1500)
	r.apply(rigState(rigService("web", rigA4)))

	want := rigState(crowdedService(image.MaxCounters), rigService("web", rigB4))
	expectOnlyRefused(t, r.Apply(t.Context(), want), "crowd")
	r.expectBackend(flowPacket(TCP, rigClient4, rigVIP4, nil), rigB4)

	writes := r.stats().Writes
	expectOnlyRefused(t, r.Apply(t.Context(), want), "crowd")
	if again := r.stats().Writes; again != writes {
		t.Errorf("the same state took %d more writes", again-writes)
	}
	r.apply(rigState(crowdedService(3), rigService("web", rigB4)))
	if _, runs := r.stats().Services["crowd"]; !runs {
		t.Error("the service stays out although it fits now")
	}
}

func TestRedirectorLeavesOutOnlyTheServiceThatOverfillsIt(t *testing.T) {
	t.Parallel()
	rig := newXDPRig(t, 1500)
	var r *Redirector
	labtest.Must(t, rig.host.Do(func() (err error) {
		r, err = NewRedirector(RedirectorConfig{Interfaces: []string{"eth0"}, StateDir: t.TempDir()})
		return err
	}))
	defer r.Close()

	expectOnlyRefused(t, r.Apply(t.Context(), rigState(crowdedService(NoBackend), rigService("web", rigA4))), "crowd")
	stats, err := r.Stats()
	labtest.Must(t, err)
	if _, runs := stats.Services["web"]; !runs || len(stats.Interfaces) != 1 {
		t.Errorf("the other service is not received: %+v", stats)
	}
}

func TestTablesBeyondTheImagesSizeCostOnlyTheLastService(t *testing.T) {
	t.Parallel()
	r := newXDPRig(t, 1500)
	// Each of these tables takes half of the image, so there is room for one.
	const buckets = image.MaxSize / 2 / 4
	column := randomColumn(1, buckets, 100)
	services := []Service{rigService("web", rigA4)}
	for i := range 2 {
		s := rigService(fmt.Sprint("huge", i))
		s.Addresses = []netip.Prefix{netip.PrefixFrom(netip.AddrFrom4([4]byte{192, 0, 2, byte(200 + i)}), 32)}
		s.Table, s.Backends, s.Current, s.Previous = Adaptive, rigBackends(100 + i)[i:], column, column
		services = append(services, s)
	}
	r.apply(rigState(services[0]))
	expectOnlyRefused(t, r.Apply(t.Context(), rigState(services...)), "huge1")
	r.expectBackend(flowPacket(TCP, rigClient4, rigVIP4, nil), rigA4)
}
