package e2e

import (
	"fmt"
	"net/netip"
	"slices"
	"testing"
	"time"

	"fairlead/internal/lab"
	"fairlead/internal/lab/guest"
	"fairlead/internal/site"
)

// BenchmarkGuestEmulatedXDPBesideIPVS sends the same UDP flows through each engine, and straight to a backend for a
// floor. A send returns once the packet has crossed the whole lab, so it is the time above the floor that an engine
// costs, with the extra trip through the router that either needs. Under emulation only the ratio means anything.
func BenchmarkGuestEmulatedXDPBesideIPVS(b *testing.B) {
	guest.Need(b)
	const flows, port = 2000, 53
	s := newSite(b, emulated("10m"))
	sink, balancers := s.addSink(), map[site.Engine]*lab.Host{}
	for _, engine := range []site.Engine{site.IPVS, site.XDP} {
		balancers[engine] = s.add(lab.HostSpec{Name: string(engine), Roles: []site.Role{site.RoleBalancer}, Engines: []site.Engine{engine}})
	}
	s.start(lab.Service{Name: "udp", Protocol: site.UDP, Ports: []uint16{port}, Keys: lab.Keys{"backends": sinkBackends(1, 50)}})
	// Nobody reads these, so the sink drops packets without an answer.
	s.listen(sink, "udp4", fmt.Sprint(":", port))
	s.listen(sink, "udp4", fmt.Sprint(":", site.DefaultTunnelPorts().FOU4))
	client := s.listen(s.Client, "ip4:udp", "")

	received := func() uint64 {
		link, err := sink.Link(lab.Device)
		s.must(err)
		return link.Attrs().Statistics.RxPackets
	}
	round := func(to netip.Addr) float64 {
		before, start := received(), time.Now()
		for i := range uint16(flows) {
			s.must(sendRaw(client, to, datagram(10000+i, port, 0, "")))
		}
		took := time.Since(start)
		return float64(took.Nanoseconds()) / float64(received()-before)
	}
	costs := map[site.Engine][]float64{}
	const floor = "floor"
	for b.Loop() {
		for range 9 {
			costs[floor] = append(costs[floor], round(sinkNet.Addr().Next()))
			for engine, h := range balancers {
				s.steer(h)
				costs[engine] = append(costs[engine], round(lab.VIP4))
			}
		}
	}
	median := func(engine site.Engine) float64 {
		return slices.Sorted(slices.Values(costs[engine]))[len(costs[engine])/2]
	}
	for engine := range costs {
		b.ReportMetric(median(engine), fmt.Sprintf("emulated-%s-ns/packet", engine))
	}
	b.ReportMetric((median(site.XDP)-median(floor))/(median(site.IPVS)-median(floor)), "xdp/ipvs")
	b.ReportMetric(0, "ns/op")
}
