package agent

import (
	"fmt"
	"net/netip"
	"testing"

	"fairlead/internal/snapshot"
)

func TestTunnelSourcesAreTheConfiguredOnesOrTheKernels(t *testing.T) {
	var svc snapshot.Service
	for _, text := range []string{"10.0.0.1", "10.0.0.2", "10.0.1.2", "2001:db8::2"} {
		svc.Backends = append(svc.Backends, snapshot.Backend{Address: netip.MustParseAddr(text)})
	}
	// The host has the first address of each network, and so is itself the first backend.
	kernel := func(backend netip.Addr) (netip.Addr, error) {
		a := backend.As4()
		return netip.AddrFrom4([4]byte{a[0], a[1], a[2], 1}), nil
	}
	got := tunnelSources([]netip.Addr{netip.MustParseAddr("2001:db8:9::1")}, &snapshot.Snapshot{Services: []snapshot.Service{svc}}, kernel)
	if want := "[10.0.0.1 10.0.1.1 2001:db8:9::1]"; fmt.Sprint(got) != want {
		t.Errorf("got %v, want %s", got, want)
	}
}
