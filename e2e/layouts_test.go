package e2e

import (
	"errors"
	"fmt"
	"net/netip"
	"strings"
	"syscall"
	"testing"

	"fairlead/internal/lab"
	"fairlead/internal/lab/guest"
	"fairlead/internal/lab/labtest"
	"fairlead/internal/lab/netns"
	"fairlead/internal/lab/qemu"
	"fairlead/internal/lab/testlab"
	"fairlead/internal/site"
)

// checkLargeTransfers sends what must be cut into many packets. The first datagram must arrive, unless it is the
// client's to cut, as one of IPv6 is for IPVS.
func (s *testSite) checkLargeTransfers(vip netip.Addr, firstMayBeRefused bool) {
	s.t.Helper()
	if _, err := s.Client.Upload(s.ctx(), vip, 5<<20); err != nil {
		s.t.Fatalf("upload to %v: %v", vip, err)
	}
	// The client forgets the path's MTU, if the upload has taught it that.
	for _, family := range []string{"-4", "-6"} {
		_, err := s.Client.Run(s.ctx(), labtest.NeedTool(s.t, "ip"), family, "route", "flush", "cache")
		s.must(err)
	}
	_, err := s.Client.Ask(s.ctx(), site.UDP, vip, 4000)
	if firstMayBeRefused && errors.Is(err, syscall.EMSGSIZE) {
		_, err = s.Client.Ask(s.ctx(), site.UDP, vip, 4000)
	}
	if err != nil {
		s.t.Fatalf("datagram to %v: %v", vip, err)
	}
}

func TestUploadPassesGenericXDPOnABridgeOverACardWithGRO(t *testing.T) {
	t.Parallel()
	s := newSite(t, lab.Options{})
	lb := s.addBalancers("lb1")[0]
	s.addBackends("a")
	s.must(testlab.Bridged(s.Lab, lb, netns.Veth))
	wantGRO := func(state string) {
		t.Helper()
		s.must(contains("the card's features", s.exec(lb, "ethtool", "-k", "card"), "generic-receive-offload: "+state))
	}
	wantGRO("on")
	s.start(lab.Service{Name: "web"}, udpEcho("echo", nil))
	for _, vip := range bothVIPs {
		s.checkLargeTransfers(vip, false)
	}

	s.must(lb.Stop(s.ctx()))
	wantGRO("off") // Forwarding outlives the agent.
	s.must(lb.Fairlead(s.ctx(), "cleanup", "-c", lb.ConfigFile()).Err())
	wantGRO("on")
}

type wiring func(*lab.Lab, *lab.Host, testlab.Cable) error

// layout is how a balancer and a backend are plugged in. The client has the same MTU, so full packets fit no tunnel.
type layout struct {
	name              string
	balancer, backend wiring
	mtu               int
	// virtio gives the balancer virtio-net cards, which leave a VLAN's tag in the frame. A veth takes it out.
	virtio bool
	// stock has the backend run no agent.
	stock bool
	// mode is what `ip link` says of the balancer's first interface.
	mode string
}

var layouts = []layout{
	{name: "virtio-net", balancer: testlab.Bonded, backend: testlab.Bridged, mtu: 1500, virtio: true, mode: " xdp "},
	{name: "bonds", balancer: testlab.Bonded, backend: testlab.Bonded, mtu: 1500, mode: " xdp "},
	{name: "bonds", balancer: testlab.Bonded, backend: testlab.Bonded, mtu: 9000, mode: " xdp "},
	{name: "bridges", balancer: testlab.Bridged, backend: testlab.Bridged, mtu: 1500, mode: " xdpgeneric "},
	{name: "bridges", balancer: testlab.Bridged, backend: testlab.Bridged, mtu: 9000, mode: " xdpgeneric "},
	{name: "stock", balancer: testlab.Bridged, backend: testlab.Bonded, mtu: 1500, stock: true, mode: " xdpgeneric "},
}

func TestGuestLayoutsCarryUploadsAndLargeDatagrams(t *testing.T) {
	guest.Need(t)
	for _, l := range layouts[:labtest.Repeats(1, len(layouts))] {
		t.Run(fmt.Sprint(l.name, " at ", l.mtu), l.check)
	}
}

func (l layout) check(t *testing.T) {
	cable := testlab.Cable(netns.Veth)
	if l.virtio {
		cable = qemu.Cable
		loadDriver(t, "virtio_net")
	}
	options := emulated("10m")
	options.MTU, options.ClientMTU = l.mtu, l.mtu
	s := newSite(t, options)
	lb, backend := s.addBalancers("lb")[0], s.add(lab.HostSpec{Name: "a", Roles: []site.Role{site.RoleBackend}, Stock: l.stock})
	s.must(l.balancer(s.Lab, lb, cable), l.backend(s.Lab, backend, netns.Veth))
	// There a bond's tunnels carry less than the datagram.
	capped := l.mtu == 9000 && l.mode == " xdp " && strings.HasPrefix(s.exec(lb, "uname", "-r"), "6.1.")

	vips := map[site.Engine][]netip.Addr{site.XDP: bothVIPs, site.IPVS: {lab.VIP4.Next(), lab.VIP6.Next()}}
	var services []lab.Service
	for engine := range vips {
		web, echo := lab.Service{Name: "web-" + string(engine), Keys: lab.Keys{"health": "none"}}, udpEcho("echo-"+string(engine), lab.Keys{"health": "none"})
		web.Engine, web.VIPs, echo.Engine, echo.VIPs = engine, vips[engine], engine, vips[engine]
		services = append(services, web, echo)
	}
	s.start(services...)
	s.must(contains("the balancer's links", s.exec(lb, "ip", "link"), l.mode))
	for engine := range vips {
		s.awaitEngine(lb, "echo-"+string(engine), engine)
		for _, vip := range vips[engine] {
			s.checkLargeTransfers(vip, (engine == site.IPVS && vip.Is6()) || (engine == site.XDP && capped))
		}
	}
}
