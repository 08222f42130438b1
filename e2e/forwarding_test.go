package e2e

import (
	"context"
	"encoding/binary"
	"fmt"
	"net"
	"net/netip"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"golang.org/x/net/ipv4"

	"fairlead/internal/lab"
	"fairlead/internal/lab/netns"
	"fairlead/internal/site"
	"fairlead/internal/snapshot"
)

func TestEveryPairOfFamiliesReachesEveryBackend(t *testing.T) {
	t.Parallel()
	for name, overIPv6 := range map[string]bool{"tunnels over IPv4": false, "tunnels over IPv6": true} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			s := newSite(t, lab.Options{})
			s.addBalancers("lb1", "lb2")
			s.addBackends("a", "b", "c")
			s.start(
				lab.Service{Name: "web", OverIPv6: overIPv6, Keys: lab.Keys{"health": "{http: /healthz, tunnel: true}"}},
				lab.Service{Name: "game", OverIPv6: overIPv6, Protocol: site.UDP, Keys: adaptive()})
			for _, vip := range bothVIPs {
				if served := s.sample(60, vip); len(served) != 3 {
					t.Errorf("%s is served by %v", vip, served)
				}
				_, httpErr := s.Client.Download(s.ctx(), vip, 1<<20)
				_, udpErr := s.Client.Ask(s.ctx(), site.UDP, vip, 1000)
				s.must(httpErr, udpErr)
			}
		})
	}
}

// sinkNet holds backends that are only addresses of one host.
var sinkNet = netip.MustParsePrefix("198.51.100.192/26")

// sinkBackends returns the "backends" key for the addresses of sinkNet with these numbers.
func sinkBackends(from, to int) string {
	var backends []string
	for i := from; i <= to; i++ {
		backends = append(backends, fmt.Sprintf("{address: 198.51.100.%d, weight: %d}", 192+i, 1+i%3))
	}
	return "[" + strings.Join(backends, ", ") + "]"
}

// trace sends a datagram from each of many source ports, and returns the address of the tunnel that each came out of.
func (s *testSite) trace(client net.PacketConn, tunnel *ipv4.PacketConn, port uint16, sources []uint16) map[uint16]string {
	s.t.Helper()
	// A packet from XDP takes up a whole page of the socket's buffer.
	const batch = 25
	arrivals, packet := map[uint16]string{}, make([]byte, 256)
	for i, source := range sources {
		s.must(sendRaw(client, lab.VIP4, datagram(source, port, 0, "")))
		for (i+1)%batch == 0 && len(arrivals) <= i {
			n, control, _, err := tunnel.ReadFrom(packet)
			s.must(err)
			arrivals[binary.BigEndian.Uint16(packet[n-8:])] = control.Dst.String()
		}
	}
	return arrivals
}

func TestBalancersAndLookupAgreeWhateverTheirHistory(t *testing.T) {
	t.Parallel()
	eachTable(t, func(t *testing.T, keys lab.Keys) {
		s := newSite(t, lab.Options{})
		veteran := s.addBalancers("veteran")[0]
		sink := s.add(lab.HostSpec{Name: "sink"})
		s.must(sink.AddAddress("lo", sinkNet), s.Router.SetRoute(sinkNet, sink.IPv4))
		keys["udp"], keys["drain_deadline"] = "datagram", "1s"
		with := func(from, to int) lab.Service {
			keys["backends"] = sinkBackends(from, to)
			return lab.Service{Name: "dns", Protocol: site.UDP, Ports: []uint16{53}, Keys: keys}
		}
		s.start(with(1, 40))
		s.apply(with(1, 55))
		s.apply(with(5, 55))
		s.run(0, "drain", "198.51.100.220", "--wait")
		s.awaitServing()
		newcomer := s.addBalancers("newcomer")[0]
		s.must(newcomer.Start(s.ctx()))
		s.ready()

		var sources []uint16
		var flows strings.Builder
		for port := uint16(20000); port < 30000; port++ {
			sources = append(sources, port)
			fmt.Fprintf(&flows, "%s:%d %s:53/udp\n", s.Client.IPv4, port, lab.VIP4)
		}
		lookup, tunnelPort := []string{"lookup", "--json", "--conductor", s.Conductor.Socket()}, site.DefaultTunnelPorts().GUE
		if keys["table"] == "" {
			// A maglev table has no history at all, so a file that says the same gives the same.
			text := strings.Replace(s.ServicesYAML(with(5, 55)), "198.51.100.220,", "198.51.100.220, drain: true,", 1)
			lookup, tunnelPort = []string{"lookup", "--json", "--services", s.writeFile("same.yaml", text)}, site.DefaultTunnelPorts().FOU4
		}
		result := s.Conductor.FairleadWithInput(s.ctx(), flows.String(), lookup...)
		s.must(result.Err())
		answers := strings.Split(strings.TrimSpace(result.Stdout), "\n")

		client, tunnel := s.listen(s.Client, "ip4:udp", ""), ipv4.NewPacketConn(s.listen(sink, "udp4", fmt.Sprint(":", tunnelPort)))
		s.must(tunnel.SetControlMessage(ipv4.FlagDst, true))
		for _, balancer := range []*lab.Host{veteran, newcomer} {
			s.steer(balancer)
			arrivals, used := s.trace(client, tunnel, 53, sources), map[string]bool{}
			for i, source := range sources {
				if want := decode[snapshot.Destination](t, answers[i]).Current; arrivals[source] != want {
					t.Fatalf("%s sends port %d to %s, and lookup says %s", balancer, source, arrivals[source], want)
				}
				used[arrivals[source]] = true
			}
			if len(used) != 50 {
				t.Errorf("%s uses %d backends, not 50", balancer, len(used))
			}
		}
	})
}

func TestConnectionsMoveToABalancerThatNeverSawThem(t *testing.T) {
	t.Parallel()
	s := newSite(t, lab.Options{})
	balancers, backends := s.addBalancers("lb1", "lb2"), s.addBackends("a", "b")
	for _, h := range append(backends, balancers...) {
		for _, tool := range []string{"iptables", "ip6tables"} {
			s.exec(h, tool, "-t", "mangle", "-A", "PREROUTING", "-m", "conntrack", "--ctstate", "INVALID", "-j", "DROP")
		}
		s.must(h.Sysctl("net/netfilter/nf_conntrack_tcp_loose", "0"))
	}
	s.start(lab.Service{Name: "web"})
	s.steer(balancers[0])
	traffic := s.traffic(lab.Load{Busy: 20, Idle: 80, Size: 4000})
	s.steer(balancers[1])
	s.must(balancers[0].Crash(), traffic.Check().Err())
	s.must(traffic.Finish().Err())
}

func TestVIPExposesNoneOfTheHostsOwnPorts(t *testing.T) {
	t.Parallel()
	s := newSite(t, lab.Options{AgentKeys: lab.Keys{"linger": "2s"}})
	// The second has the VIP as an address of its own, being a backend too.
	hosts := append(s.addBalancers("lb1"), s.addHybrids("lb2")...)
	for _, h := range hosts {
		listener, err := h.Listen("tcp", "[::]:2222")
		s.must(err)
		defer listener.Close()
		conn, err := s.Client.DialContext(s.ctx(), "tcp", netip.AddrPortFrom(h.IPv4, 2222).String())
		s.must(err)
		s.must(conn.Close())
	}

	var attempts atomic.Int64
	var knockers sync.WaitGroup
	knocking, stop := context.WithCancel(t.Context())
	defer knockers.Wait()
	defer stop()
	for i := range 4 {
		knockers.Go(func() {
			for target := netip.AddrPortFrom(bothVIPs[i%2], 2222); knocking.Err() == nil; attempts.Add(1) {
				ctx, cancel := context.WithTimeout(knocking, 20*time.Millisecond)
				if conn, err := s.Client.DialContext(ctx, "tcp", target.String()); err == nil {
					t.Errorf("%s is open", target)
					_ = conn.Close()
				}
				<-ctx.Done()
				cancel()
			}
		})
	}
	knock := func() {
		before := attempts.Load()
		s.await(func() error { return atLeast("attempts", int(attempts.Load()-before), 40) })
	}

	other := lab.Service{Name: "other", VIPs: []netip.Addr{otherVIP}}
	s.start(lab.Service{Name: "web"}, other)
	for _, h := range hosts {
		s.steer(h)
		s.sample(2)
		knock()
	}
	s.steer()
	s.apply(other)
	s.awaitRoute(lab.VIP4)
	s.awaitRoute(lab.VIP6)
	// Routers that are slow to hear of it.
	s.steer(hosts[0])
	knock()
}

func TestLargeUploadsArriveIntactOverOneHopAndTwo(t *testing.T) {
	t.Parallel()
	eachTable(t, func(t *testing.T, keys lab.Keys) {
		s := newSite(t, lab.Options{})
		s.addBalancers("lb1")
		backends := s.addBackends("a", "b")
		s.start(lab.Service{Name: "web", Keys: keys}, streamService(keys))
		twoHops := []*lab.Conn{s.dialTo(backends[0], lab.VIP4), s.dialTo(backends[0], lab.VIP6)}
		s.drainBackend(backends[0])
		client, server := s.listen(s.Client, "ip4:udp", ""), s.listen(backends[1], "udp4", fmt.Sprint(":", sparePort))

		for _, gro := range []bool{true, false} {
			for _, h := range backends {
				s.must(h.SetOffload(lab.Device, netns.GRO, gro))
			}
			for _, conn := range twoHops {
				_, err := s.Client.Upload(s.ctx(), conn.Flow.VIP.Addr(), 4<<20)
				s.must(err)
				for range 64 {
					s.must(conn.Exchange(s.ctx(), 64<<10))
				}
			}

			s.must(sendRaw(client, lab.VIP4, datagram(4000, sparePort, 0xbad, "damaged")), sendRaw(client, lab.VIP4, datagram(4000, sparePort, 0, "sound")))
			payload := make([]byte, 16)
			n, _, err := server.ReadFrom(payload)
			if s.must(err); string(payload[:n]) != "sound" {
				t.Errorf("GRO %t: the application got the datagram %q", gro, payload[:n])
			}
		}
	})
}

func TestHostsAreBalancerAndBackendAtOnce(t *testing.T) {
	t.Parallel()
	eachTable(t, func(t *testing.T, keys lab.Keys) {
		s := newSite(t, lab.Options{})
		hosts := s.addHybrids("h1", "h2")
		s.start(lab.Service{Name: "web", Keys: keys}, streamService(keys))
		s.steer(hosts[0])
		stream := s.packetStream()
		// Each round has buckets (host, none), and then (the other one, host) with connections on the previous.
		for _, h := range hosts {
			traffic := s.traffic(lab.Load{Busy: 10, Idle: 50, NewEvery: 10 * time.Millisecond})
			stream.flow()
			s.drainBackend(h)
			stream.flow()
			report := traffic.Finish()
			s.must(report.Err(), atLeast("connections on "+h.Name, report.ByBackend[h.Name], 1))
			s.run(0, "undrain", h.Name, "--role", "backend")
			s.awaitServing()
		}
		stream.finish()
	})
}

func TestOneHostIsAWholeSite(t *testing.T) {
	t.Parallel()
	s := newSite(t, lab.Options{Standalone: true, AgentKeys: lab.Keys{"metrics": "127.0.0.1:7471"}})
	solo := s.addHybrids("solo")[0]
	web := lab.Service{Name: "web", Keys: lab.Keys{"health": "{http: /healthz, tunnel: true, interval: 500ms}", "when_down": "withdraw"}}
	s.start(web)
	s.sample(10)
	s.must(contains("status", s.run(0, "status").Stdout, "web", "solo"))
	// Without this, the alert for a lost conductor would never stop.
	s.awaitMetrics(solo, "conductor_active 1")

	// Its own checks, through its own tunnel, decide whether it announces.
	solo.Server.SetHealthy(false)
	s.awaitRoute(lab.VIP4)
	solo.Server.SetHealthy(true)
	s.awaitRoute(lab.VIP4, solo)

	s.must(s.WriteServices(web, lab.Service{Name: "second", VIPs: []netip.Addr{otherVIP}}), s.reload())
	s.awaitRoute(otherVIP, solo)
	s.sample(4, lab.VIP4, otherVIP)
}
