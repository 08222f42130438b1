package ebpf

import (
	"fmt"
	"math/rand/v2"
	"net/netip"
	"testing"

	"fairlead/ebpf/internal/abi"
	"fairlead/ebpf/internal/image"
	"fairlead/internal/lab/labtest"
	"fairlead/internal/site"
)

func TestModelsLimitsAreThoseOfTheImage(t *testing.T) {
	for name, c := range map[string]struct{ model, driver int }{
		"port ranges":    {site.MaxPortRanges, int(image.MaxPortRanges)},
		"maglev buckets": {site.MaglevBuckets, MaglevBuckets},
		"session length": {site.MaxSessionLength, int(abi.BalancerLimitMAX_SESSION_LENGTH)},
	} {
		if c.model != c.driver {
			t.Errorf("%s: the model allows %d, and the driver %d", name, c.model, c.driver)
		}
	}
	labtest.Must(t,
		image.Check(site.MaxImageSize, len(dropReasons)+site.MaxCounted),
		image.Check(site.MaxImageSize, len(redirectorDrops)+2*site.MaxServices))
}

// scatteredPrefixes come in pairs that differ in the last bit alone, and so take the most nodes of a trie.
func scatteredPrefixes(random *rand.Rand, n int) (prefixes []netip.Prefix) {
	for range n / 2 {
		address := [16]byte{0x20, 0x01, 0x0d, 0xb8}
		for i := 4; i < 15; i++ {
			address[i] = byte(random.IntN(2)) << random.IntN(2)
		}
		even := netip.AddrFrom16(address)
		prefixes = append(prefixes, netip.PrefixFrom(even, 128), netip.PrefixFrom(even.Next(), 128))
	}
	return prefixes
}

func TestModelNeverUnderestimatesAServicesPartOfTheImage(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	for name, c := range map[string]struct{ buckets, addresses, ranges, clients int }{
		"a large table":    {site.MaxBuckets, 2, 1, 0},
		"many addresses":   {256, 2000, 1, 0},
		"many port ranges": {256, 2, site.MaxPortRanges, 0},
		"many clients":     {256, 2, 1, 2000},
	} {
		s := Service{
			Name: "web", Protocol: UDP, Table: Adaptive, Hash: HashQUIC, Backends: rigBackends(100),
			Addresses: scatteredPrefixes(random, c.addresses), Clients: scatteredPrefixes(random, c.clients),
			Current: randomColumn(1, c.buckets, 100), Previous: randomColumn(2, c.buckets, 100),
		}
		for i := range uint16(c.ranges) {
			s.Ports = append(s.Ports, PortRange{2*i + 1, 2*i + 1})
		}
		model := site.Service{Backends: make([]site.Backend, len(s.Backends))}
		model.Addresses, model.Clients, model.Ports = s.Addresses, s.Clients, make([]site.PortRange, c.ranges)
		model.Buckets, model.Hash = c.buckets, site.HashQUIC

		l := newLayout(rigState(s))
		labtest.Must(t, l.refused...)
		if size := len(l.image(nil, 0)) - headerSize - len(s.Backends)*backendSize; size > model.ImageSize() {
			t.Errorf("%s: the service takes %d bytes, and the model counts %d", name, size, model.ImageSize())
		}
	}
}

func TestModelNeverUnderestimatesNestedVIPs(t *testing.T) {
	wide := netip.MustParsePrefix("2001:db8::/32")
	for name, ranges := range map[string]uint16{"the pieces of the wide prefix": 1, "the copies of its ports": 4000} {
		services := []Service{{Name: "wide", Protocol: TCP, Pass: true, Addresses: []netip.Prefix{wide}}}
		for i := range ranges {
			services[0].Ports = append(services[0].Ports, PortRange{1000 + 2*i, 1000 + 2*i})
		}
		counted := 0
		for i, vip := range scatteredPrefixes(rand.New(rand.NewPCG(1, 2)), 50) {
			services = append(services, Service{Name: fmt.Sprint("s", i), Protocol: TCP, Pass: true, Addresses: []netip.Prefix{vip}, Ports: []PortRange{{80, 80}}})
			counted += site.NestedSize(vip, wide, int(ranges))
		}
		for _, s := range services {
			model := site.Service{Frontend: site.Frontend{Addresses: s.Addresses, Ports: make([]site.PortRange, len(s.Ports)), Buckets: 1}}
			counted += model.ImageSize()
		}
		l := newLayout(rigState(services...))
		labtest.Must(t, l.refused...)
		if size := len(l.image(nil, 0)) - headerSize; size > counted {
			t.Errorf("%s: the services take %d bytes, and the model counts %d", name, size, counted)
		}
	}
}
