package e2e

import (
	"errors"
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"syscall"
	"testing"
	"time"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/asm"
	"github.com/cilium/ebpf/link"

	"fairlead/internal/lab"
	"fairlead/internal/lab/labtest"
	"fairlead/internal/report"
	"fairlead/internal/site"
	"fairlead/internal/snapshot"
)

// refuses returns a check that a balancer has a BGP session, and yet does not announce a service that has failed.
func refuses(service string) func(report.Report) error {
	return func(r report.Report) error {
		if !slices.ContainsFunc(r.Peers, func(p report.Peer) bool { return p.State == report.PeerEstablished }) ||
			!slices.ContainsFunc(r.Services, func(s report.Service) bool { return s.Name == service && s.Error != "" && !s.Announced }) {
			return fmt.Errorf("%s does not report a session and the failure of %s: %+v", r.Name, service, r)
		}
		return nil
	}
}

// occupy attaches someone else's XDP program to a host.
func (s *testSite) occupy(h *lab.Host) (attached link.Link) {
	s.t.Helper()
	const pass = 2
	program, err := ebpf.NewProgram(&ebpf.ProgramSpec{
		Name: "foreign", Type: ebpf.XDP, License: "MIT", Instructions: asm.Instructions{asm.Mov.Imm(asm.R0, pass), asm.Return()},
	})
	s.must(err)
	defer program.Close()
	device, err := h.Link(lab.Device)
	s.must(err)
	s.must(h.Do(func() (err error) {
		attached, err = link.AttachXDP(link.XDPOptions{Program: program, Interface: device.Attrs().Index})
		return err
	}))
	s.t.Cleanup(func() { _ = attached.Close() })
	return attached
}

func TestVIPIsAnnouncedOnlyWhileItIsForwarded(t *testing.T) {
	t.Parallel()
	const linger = time.Second + slack
	s := newSite(t, lab.Options{AgentKeys: lab.Keys{"linger": linger.String()}})
	lb := s.addBalancers("lb1")[0]
	s.addBackends("a")
	other := lab.Service{Name: "other", VIPs: []netip.Addr{otherVIP}}

	// The data plane cannot come up until the hook is free.
	foreign, routes := s.occupy(lb), s.watchRoutes()
	s.must(s.WriteServices(lab.Service{Name: "web"}, other), s.Start(s.ctx()))
	s.awaitReport(lb, refuses("web"))
	s.must(routes.Quiet(s.ctx(), bothVIPs...), foreign.Close())
	s.awaitServing()
	s.sample(2)

	s.steer(lb) // a router that is slow to hear of the withdrawal
	conn := s.dial(site.TCP, lab.VIP4, 0)
	s.must(s.WriteServices(other))
	s.run(0, "apply", "--force", s.ServicesFile())
	s.awaitRoute(lab.VIP4)
	s.must(conn.Exchange(s.ctx(), 100))
	s.sample(2)
	s.awaitSilence(lab.VIP4)
	s.sample(1, otherVIP)
}

func TestServiceWithoutATunnelIsNotAnnounced(t *testing.T) {
	t.Parallel()
	s := newSite(t, lab.Options{})
	lb := s.addBalancers("lb1")[0]
	backends := s.addBackends("a", "b")
	lb.Keys = lab.Keys{"addresses": lb.IPv4.String()}
	s.must(lb.Sysctl("net/ipv6/conf/all/disable_ipv6", "1"))
	routes := s.watchRoutes()
	s.must(s.WriteServices(
		lab.Service{Name: "cut-off", VIPs: []netip.Addr{otherVIP}, Backends: backends[:1], OverIPv6: true},
		lab.Service{Name: "web", VIPs: []netip.Addr{lab.VIP4}, Backends: backends[1:]},
	), s.Start(s.ctx()))

	s.awaitReport(lb, refuses("cut-off"))
	s.awaitRoute(lab.VIP4, lb)
	s.sample(4, lab.VIP4)
	s.must(routes.Quiet(s.ctx(), otherVIP), contains("status", s.run(0, "status").Stdout, "cut-off is not forwarded", "(kernel differs)", backends[0].IPv6.String()))
}

func TestSharedVIPStaysUntilItsLastServiceIsDown(t *testing.T) {
	t.Parallel()
	s := newSite(t, lab.Options{})
	lb, a := s.addBalancers("lb1")[0], s.addBackends("a")[0]
	tcp := lab.Service{Name: "tcp", Keys: lab.Keys{"health": quickHealth}}
	udp := lab.Service{Name: "udp", Protocol: site.UDP}
	shy := lab.Service{Name: "shy", VIPs: []netip.Addr{otherVIP}, Keys: lab.Keys{"health": quickHealth, "when_down": "withdraw"}}
	s.start(tcp, udp, shy)
	routes := s.watchRoutes()
	traffic := s.traffic(lab.Load{Busy: 4})
	s.apply(tcp, shy)
	s.must(traffic.Finish().Err())

	a.Server.Stop()
	s.awaitRoute(otherVIP)
	s.await(func() error {
		if !s.snapshot().Service("tcp").Dark {
			return errors.New("tcp has not been found down")
		}
		return s.Ready(t.Context())
	})
	s.must(a.Server.Start())
	s.awaitRoute(otherVIP, lb)
	s.awaitServing()
	s.sample(3, lab.VIP4, lab.VIP6, otherVIP)
	s.must(routes.Quiet(s.ctx(), bothVIPs...))
}

func TestStoredSnapshotIsAnnouncedOnlyWithoutAConductor(t *testing.T) {
	t.Parallel()
	s := newSite(t, lab.Options{AgentKeys: lab.Keys{"sync_timeout": "10m"}})
	lb := s.addBalancers("lb1")[0]
	s.addBackends("a")
	s.start(lab.Service{Name: "old", VIPs: []netip.Addr{otherVIP}})
	reboot := func() {
		s.must(lb.Stop(s.ctx()))
		stored := filepath.Join(lb.StateDir(), "snapshot.json")
		data, err := os.ReadFile(stored)
		s.must(err)
		old, err := snapshot.Decode(data)
		s.must(err)
		old.Created = old.Created.AddDate(0, 0, -7)
		data, err = old.Encode()
		s.must(err, lb.Fairlead(s.ctx(), "cleanup", "-c", lb.ConfigFile()).Err(), os.WriteFile(stored, data, 0o600))
	}

	reboot()
	s.awaitRoute(otherVIP)
	s.apply(lab.Service{Name: "new"})
	routes, seen := s.watchRoutes(), len(lb.Log())
	s.must(s.Conductor.Signal(syscall.SIGSTOP), lb.Start(s.ctx()))
	s.await(func() error { return contains("the log", lb.Log()[seen:], "snapshot applied") })
	time.Sleep(5 * time.Second) // twice what a session takes to come up
	s.must(routes.Quiet(s.ctx(), otherVIP, lab.VIP4), s.Conductor.Signal(syscall.SIGCONT))
	s.awaitServing()
	s.sample(2)
	s.must(routes.Quiet(s.ctx(), otherVIP))

	s.must(s.Conductor.Stop(s.ctx()))
	reboot()
	s.awaitRoute(lab.VIP4)
	lb.Keys = lab.Keys{"sync_timeout": "1s"}
	s.must(lb.Start(s.ctx()))
	s.awaitRoute(lab.VIP4, lb)
	s.awaitRoute(lab.VIP6, lb)
	s.sample(2)
	status := lb.Fairlead(s.ctx(), "status", "--conductor", lb.StateDir())
	s.must(status.Err(), contains("the agent's own status", status.Stdout, "new", "no answer from the conductor"))
}

func TestGracefulRestartsLoseNoPacketAndADrainWithdrawsAtOnce(t *testing.T) {
	t.Parallel()
	s := newSite(t, lab.Options{})
	balancers, backends := s.addBalancers("lb1", "lb2"), s.addBackends("a", "b")
	for _, h := range balancers {
		h.BGP = lab.Keys{"graceful_restart": "120s"}
	}
	s.start(lab.Service{Name: "web"}, streamService(adaptive()))
	routes, stream := s.watchRoutes(), s.packetStream()
	traffic := s.traffic(lab.Load{Busy: 10})

	for round := range labtest.Repeats(6, 20) {
		// An upgrade is a clean stop, and a new process that puts its own programs in place of the running ones.
		for _, h := range []*lab.Host{balancers[0], backends[0]} {
			if round%2 == 0 {
				s.must(h.Stop(s.ctx()))
			} else {
				h.Kill()
			}
		}
		stream.flow()
		s.must(s.Start(s.ctx()))
		s.ready()
		s.awaitReport(balancers[0], func(r report.Report) error {
			if len(r.Peers) == 0 || r.Peers[0].State != report.PeerEstablished || r.Peers[0].Advertised != len(bothVIPs) {
				return fmt.Errorf("the session is not back: %+v", r.Peers)
			}
			return nil
		})
	}
	stream.flow()
	stream.finish()
	s.must(routes.Quiet(s.ctx(), bothVIPs...))

	// Far sooner than the two minutes for which the router would keep a stale route.
	began := time.Now()
	s.run(0, "drain", "lb1")
	for _, vip := range bothVIPs {
		s.awaitRoute(vip, balancers[1])
	}
	if took := time.Since(began); took > time.Second+slack {
		t.Errorf("the drained balancer's routes went after %s", took)
	}
	s.must(traffic.Finish().Err())
}
