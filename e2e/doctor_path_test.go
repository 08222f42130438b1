package e2e

import (
	"fmt"
	"net/netip"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/asm"
	"github.com/vishvananda/netlink"

	"fairlead/internal/cli/doctor"
	"fairlead/internal/host/nft"
	"fairlead/internal/host/tcx"
	"fairlead/internal/lab"
	"fairlead/internal/lab/guest"
	"fairlead/internal/lab/labtest"
	"fairlead/internal/lab/netns"
	"fairlead/internal/lab/testlab"
	"fairlead/internal/site"
)

// withoutPrograms returns a fairlead that finds no other program.
func withoutPrograms(t *testing.T) string {
	t.Helper()
	path := filepath.Join(t.TempDir(), "fairlead")
	output(t, "sh", "-c", `printf '#!/bin/sh\nPATH=/nowhere exec "%s" "$@"\n' "$1" >"$2" && chmod +x "$2"`, "sh", programPath(t), path)
	return path
}

func TestDoctorFollowsAPacketThroughXDPAndDisturbsNothing(t *testing.T) {
	t.Parallel()
	s := newSite(t, lab.Options{})
	lb := s.add(lab.HostSpec{Name: "lb1", Roles: []site.Role{site.RoleBalancer}, Program: withoutPrograms(t)})
	backends := s.addBackends("a", "b")
	s.exec(lb, "nft", "table inet filter { chain input { type filter hook input priority 0; policy drop; ct state established,related accept; ct state invalid drop; meta l4proto ipv6-icmp accept; }; }")
	s.start(
		lab.Service{Name: "web", Keys: adaptive()},
		lab.Service{Name: "dns", VIPs: []netip.Addr{otherVIP}, Protocol: site.UDP, Ports: []uint16{lab.EchoPort}, Keys: lab.Keys{"health": "none"}},
		lab.Service{Name: "idle", VIPs: []netip.Addr{otherVIP}, Ports: []uint16{sparePort}, Keys: lab.Keys{"health": "none", "clients": "[203.0.113.0/24]"}},
	)
	s.await(func() error {
		if probes := s.report(lb).Probes; !probes.Answering || probes.Unanswered != nil {
			return fmt.Errorf("the probes are not answered: %+v", probes)
		}
		return nil
	})
	traffic := s.traffic(lab.Load{Busy: 8, NewEvery: 20 * time.Millisecond})
	s.wantContent(lb, "ok path: web at a, b: a SYN goes through XDP and the tunnel, and its answer comes back", "ok tunnel: a, b: gue port 19523 carries",
		"ok path: dns: a packet goes through XDP into a tunnel", "ok path: idle: a packet goes through XDP into a tunnel")
	s.await(func() error { // The resets have taken the SYNs back.
		if open := s.exec(backends[0], "ss", "-Htn", "state", "syn-recv", "dst", lb.IPv4.String()); open != "" {
			return fmt.Errorf("half-open connections are left: %s", open)
		}
		return nil
	})
	s.must(traffic.Finish().Err())

	// a refuses a VIP, and the router drops what b sends from the other, as a filter against spoofing does.
	s.exec(backends[0], "nft", fmt.Sprintf("table ip6 t { chain c { type filter hook input priority 0; ip6 daddr %s iif eth0 meta l4proto tcp reject with tcp reset; }; }", lab.VIP6))
	_, err := s.Router.Run(s.ctx(), "ip", "rule", "add", "from", lab.VIP4.String(), "iif", "net2", "blackhole")
	s.must(err)
	s.diagnose(lb, "failure path: web at b: stops at backend: the tunnel works, and a SYN for IPv4 port 80 gets no answer", "warning path: web at a: stops at application")
}

func TestDoctorsRemediesForXDPWork(t *testing.T) {
	t.Parallel()
	s := newSite(t, lab.Options{})
	lb, a := s.addBalancers("lb1")[0], s.addBackends("a")[0]
	s.must(testlab.Bridged(s.Lab, lb, netns.Veth))
	s.start(lab.Service{Name: "web", Keys: lab.Keys{"health": "none"}})
	s.steer(lb)
	s.must(lb.Stop(s.ctx()), a.Stop(s.ctx())) // They would mend these faults themselves.

	s.exec(lb, "ethtool", "-K", "card", "gro", "on")
	s.applyRemedy(lb, s.examine(lb), "failure offloads: card merges packets by rx-gro before generic XDP on eth0")
	_, err := s.Client.Upload(s.ctx(), lab.VIP4, 5<<20)
	s.must(err, found(s.examine(lb), "ok path: web at a"))

	s.attachDropper(a)
	s.awaitSilence(lab.VIP4)
	s.applyRemedy(a, s.examine(a), `failure path: stops at xdp: program "theirs" on eth0`)
	s.sample(2)
}

func (s *testSite) loadProgram(kind ebpf.ProgramType, verdict int32) *ebpf.Program {
	s.t.Helper()
	program, err := ebpf.NewProgram(&ebpf.ProgramSpec{Name: "theirs", Type: kind, Instructions: asm.Instructions{asm.Mov.Imm(asm.R0, verdict), asm.Return()}})
	s.must(err)
	s.t.Cleanup(func() { _ = program.Close() })
	return program
}

// attachDropper gives a host an XDP program that drops everything.
func (s *testSite) attachDropper(h *lab.Host) {
	s.t.Helper()
	link, err := h.Link(lab.Device)
	s.must(err, h.Do(func() error { return netlink.LinkSetXdpFd(link, s.loadProgram(ebpf.XDP, 1).FD()) }))
}

// pathSite has a balancer with a service on each engine, and a backend with the agent.
type pathSite struct {
	*testSite
	lb, a *lab.Host
}

const closedInput = "table inet filter { chain input { type filter hook input priority 0; policy drop; iif lo accept; ct state established,related accept; meta l4proto ipv6-icmp accept; %s }; }"

// pathFaults each leave the site as they found it, but for nftables' table "filter".
var pathFaults = []struct {
	name string
	test func(s pathSite)
}{
	{"a firewall that admits some clients", func(s pathSite) {
		routes := s.watchRoutes()
		s.exec(s.lb, "nft", fmt.Sprintf(closedInput, fmt.Sprintf("ip saddr %s accept; ip6 saddr %s accept;", s.Client.IPv4, s.Client.IPv6)))
		// A closed VIP beside them shows that the agent has had its time.
		s.exec(s.lb, "nft", "insert rule inet filter input ip daddr 192.0.2.30 drop")
		s.awaitClosed(s.lb, "handle", udpVIP)
		s.wantNoFailureBut(s.diagnose(s.lb, "unknown path: web: stops at input"), "dns")
		result := s.lb.Fairlead(s.ctx(), "doctor", "-c", s.lb.ConfigFile(), "--client", s.Client.IPv4.String(), "--client", s.Client.IPv6.String())
		s.must(contains("doctor's output", result.Stdout, "web at a: a SYN goes through IPVS"), routes.Quiet(s.ctx(), bothVIPs...))
		s.sample(2)
	}},
	{"a backend's firewall", func(s pathSite) {
		s.wantContent(s.a, "ok path: a tunnel packet is unwrapped")
		s.exec(s.a, "nft", fmt.Sprintf(closedInput, "udp dport 9 accept;"))
		s.diagnose(s.lb, "failure path: fast, web at a: stops at backend")
		s.mend(s.a, "stops at input: the policy of chain input")
		s.sample(3, otherVIP, lab.VIP4, lab.VIP6)
	}},
	{"a short reload", func(s pathSite) {
		routes := s.watchRoutes()
		before := s.generation()
		s.exec(s.lb, "nft", fmt.Sprintf(closedInput, ""))
		s.await(func() error { return atLeast("changes, the agent's test among them", s.generation()-before, 3) })
		s.exec(s.lb, "nft", "insert rule inet filter input ip daddr != 192.0.2.30 accept; insert rule inet filter input meta nfproto ipv6 accept")
		s.awaitClosed(s.lb, "policy", udpVIP)
		s.must(routes.Quiet(s.ctx(), bothVIPs...))
	}},
	{"a strict reverse-path filter", func(s pathSite) {
		routes := s.watchRoutes()
		s.exec(s.lb, "ip", "route", "add", "unreachable", "198.18.0.0/15")
		s.must(s.lb.Sysctl("net/ipv4/conf/all/rp_filter", "1"))
		s.exec(s.lb, "nft", fmt.Sprintf(closedInput, "meta nfproto ipv4 accept;"))
		s.awaitClosed(s.lb, "not announced on 2001:db8:f::10/128", lab.VIP6)
		s.must(routes.Quiet(s.ctx(), lab.VIP4), found(s.examine(s.lb), "unknown path: stops at routing: the reverse-path filter"))
		s.sample(1)
		s.exec(s.lb, "ip", "route", "del", "unreachable", "198.18.0.0/15")
	}},
	{"closed input and output", func(s pathSite) {
		s.exec(s.lb, "nft", fmt.Sprintf(closedInput, "")+"; add chain inet filter out { type filter hook output priority 0; policy drop; }"+
			"; add rule inet filter out ct state new,established accept; add rule inet filter out meta l4proto ipv6-icmp accept")
		s.awaitClosed(s.lb, "chain input", bothVIPs...)
		s.applyRemedy(s.lb, s.examine(s.lb), "failure path: stops at input")
		s.ready()
		s.sample(2)
	}},
	{"closed tunnel ports", func(s pathSite) {
		s.exec(s.lb, "nft", "table inet filter { chain out { type filter hook output priority 0; udp dport { 5555, 5556 } ct state untracked drop; }; }")
		s.awaitClosed(s.lb, "chain out", bothVIPs...)
		s.mend(s.lb, "stops at output")
		s.ready()
		s.sample(2)
	}},
	{"iptables", func(s pathSite) {
		for flavor, finding := range map[string]string{"nft": "the policy of chain INPUT", "legacy": "legacy iptables drops it"} {
			each := func(args string) {
				s.shell(s.lb, "for p in iptables ip6tables; do "+strings.ReplaceAll(args, "IPT", "$p-"+flavor)+"; done")
			}
			each("IPT -A INPUT -m conntrack --ctstate ESTABLISHED,RELATED -j ACCEPT; IPT -A INPUT -p 58 -j ACCEPT; IPT -P INPUT DROP")
			s.mend(s.lb, "stops at input: "+finding)
			s.ready()
			s.sample(2)
			each("IPT -P INPUT ACCEPT; IPT -F INPUT")
		}
	}},
	{"a driver that does not send", func(s pathSite) {
		s.must(s.Router.SetOffload("lb1", "rx-gro", false))
		s.awaitSilence(otherVIP)
		s.diagnose(s.lb, "warning path: fast at a: stops at transmit")
		s.must(s.Router.SetOffload("lb1", "rx-gro", true))
		s.sample(1, otherVIP)
	}},
	{"a TC filter", func(s pathSite) {
		s.shell(s.lb, "tc qdisc add dev eth0 clsact; tc filter add dev eth0 ingress protocol ip u32 match ip dst 192.0.2.10 action drop")
		s.awaitSilence(lab.VIP4)
		s.diagnose(s.lb, "failure path: web: stops at ingress")
		s.exec(s.lb, "tc", "filter", "del", "dev", "eth0", "ingress")
		s.sample(2)
	}},
	{"a program before the redirector", func(s pathSite) {
		s.must(s.a.Stop(s.ctx()))
		if tcx.Missing() {
			labtest.ClearIngress(s.t, s.a.Namespace, lab.Device)
			s.diagnose(s.a, "failure path: stops at ingress: the redirector on eth0 does not unwrap it")
		} else {
			labtest.AcceptAllByTCX(s.t, s.a.Namespace, lab.Device)
			s.diagnose(s.a, `failure path: stops at ingress: tcx program "theirs"`)
		}
		s.diagnose(s.lb, "failure path: stops at tunnel")
		s.must(s.a.Start(s.ctx()))
		s.diagnose(s.a, "ok path: a tunnel packet is unwrapped")
		s.awaitServing()
		s.sample(2)
	}},
}

var udpVIP = netip.MustParseAddr("192.0.2.30")

// generation counts the changes to the balancer's nftables.
func (s pathSite) generation() int {
	var n uint32
	s.must(s.lb.Do(func() (err error) {
		n, err = nft.Generation()
		return err
	}))
	return int(n)
}

// wantNoFailureBut wants failures only of one service.
func (s *testSite) wantNoFailureBut(report doctor.Report, service string) {
	s.t.Helper()
	report.Findings = slices.DeleteFunc(report.Findings, func(f doctor.Finding) bool { return strings.Contains(f.Message, service) })
	s.wantNoFailure(report)
}

func TestGuestDoctorAndAgentJudgeFaultsOnThePathInFull(t *testing.T) {
	guest.Need(t)
	s := newSite(t, lab.Options{AgentKeys: lab.Keys{"firewall": "nftables"}})
	lb, a := s.add(lab.HostSpec{Name: "lb1", Roles: []site.Role{site.RoleBalancer}}), s.addBackends("a")[0]
	none := lab.Keys{"health": "none"}
	s.start(
		lab.Service{Name: "web", Engine: site.IPVS, Ports: []uint16{lab.EchoPort}, Keys: none},
		lab.Service{Name: "fast", VIPs: []netip.Addr{otherVIP}, Ports: []uint16{lab.EchoPort}, Keys: none},
		lab.Service{Name: "dns", VIPs: []netip.Addr{udpVIP}, Engine: site.IPVS, Protocol: site.UDP, Ports: []uint16{lab.EchoPort}, Keys: none},
	)
	for _, fault := range pathFaults {
		if !t.Run(fault.name, func(t *testing.T) { fault.test(pathSite{s.on(t), lb, a}) }) {
			return
		}
		for _, h := range []*lab.Host{lb, a} {
			s.exec(h, "nft", "add table inet filter; delete table inet filter")
		}
		s.ready()
	}
}
