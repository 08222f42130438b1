package e2e

import (
	"fmt"
	"net"
	"net/netip"
	"slices"
	"testing"
	"time"

	"fairlead/internal/api"
	"fairlead/internal/lab"
	"fairlead/internal/lab/guest"
	"fairlead/internal/site"
)

// awaitRule waits until every balancer applies a rule, and it has dropped just so many packets.
func (s *testSite) awaitRule(name string, dropped uint64) (rule api.RuleStatus) {
	s.t.Helper()
	s.await(func() error {
		rules := decode[api.Filter](s.t, s.run(0, "filter", "list", "--json").Stdout).Rules
		i := slices.IndexFunc(rules, func(r api.RuleStatus) bool { return r.Name == name })
		if i < 0 || rules[i].Balancers != len(s.Balancers()) || rules[i].Dropped != dropped {
			return fmt.Errorf("want %s on every balancer with %d drops, among %+v", name, dropped, rules)
		}
		rule = rules[i]
		return nil
	})
	return rule
}

// filterProbe tells which datagrams get through to a backend.
type filterProbe struct {
	*testSite
	client, backend net.PacketConn
}

func (s *testSite) filterProbe(backend *lab.Host) filterProbe {
	return filterProbe{s, s.listen(s.Client, "udp", "[::]:0"), s.listen(backend, "udp", fmt.Sprint("[::]:", sparePort))}
}

// passes sends a payload and, in the same flow, one that no rule matches. That shows a drop without a time-out.
func (p filterProbe) passes(vip netip.Addr, payload string) (passed bool) {
	p.t.Helper()
	for _, text := range []string{payload, "end"} {
		_, err := p.client.WriteTo([]byte(text), net.UDPAddrFromAddrPort(netip.AddrPortFrom(vip, sparePort)))
		p.must(err)
	}
	for got := make([]byte, 100); ; passed = true {
		n, _, err := p.backend.ReadFrom(got)
		if p.must(err); string(got[:n]) == "end" {
			return passed
		}
	}
}

func (p filterProbe) want(passes bool, payload string) {
	p.t.Helper()
	for _, vip := range bothVIPs {
		if got := p.passes(vip, payload); got != passes {
			p.t.Fatalf("%q to %v passes: %t, want %t", payload, vip, got, passes)
		}
	}
}

func TestFilterFromFileAndCommands(t *testing.T) {
	t.Parallel()
	s := newSite(t, lab.Options{})
	s.addBalancers("lb1", "lb2")
	probe := s.filterProbe(s.addBackends("a")[0])
	s.ServicesKeys = lab.Keys{"filter": fmt.Sprintf(`[{name: filed, payload: "%x"}]`, "filed")}
	s.start(streamService(nil), lab.Service{Name: "web"})
	probe.want(false, "filed")
	probe.want(true, "..added")

	added := s.run(0, "filter", "add", "added", "--protocol", "udp", "--ports", "53,7000-7001", "--payload", "6164", "--payload-offset", "2")
	s.must(contains("the answer", added.Stdout, `"added": drop udp to port 53,7000-7001 payload 6164 at 2`))
	s.awaitRule("added", 0)
	probe.want(false, "..added")
	probe.want(false, "filed")
	if s.awaitRule("added", 2).InFile || !s.awaitRule("filed", 4).InFile {
		t.Error("the list mistakes where the rules come from")
	}

	s.must(contains("the refusal", s.run(1, "filter", "remove", "filed").Stderr, "services file"))
	s.must(contains("the refusal", s.run(1, "filter", "add", "filed", "--ports", "1").Stderr, "services file"))
	s.must(contains("the refusal", s.run(1, "filter", "remove", "absent").Stderr, "no rule is named"))
	s.must(contains("the refusal", s.run(2, "filter", "add", "all").Stderr, "every packet"))
	s.must(contains("the refusal", s.run(2, "filter", "add", "bad", "--sources", "203.0.113.300").Stderr, "not an IP address"))

	// An added rule outlasts the conductor and a new services file.
	s.must(s.Conductor.Stop(s.ctx()), s.Conductor.Start(s.ctx()))
	s.ready()
	s.ServicesKeys = nil
	s.apply(streamService(nil), lab.Service{Name: "web"})
	probe.want(true, "filed")
	probe.want(false, "..added")
	s.awaitRule("added", 4)
	s.run(0, "filter", "remove", "added")
	s.ready()
	probe.want(true, "..added")

	s.run(0, "filter", "add", "slow", "--payload", fmt.Sprintf("%x", "slow"), "--rate", "1")
	s.awaitRule("slow", 0)
	if !probe.passes(lab.VIP4, "slow") {
		t.Error("a limit dropped the first packet")
	}
	for range 20 {
		probe.passes(lab.VIP4, "slow")
	}
	s.await(func() error {
		rule := decode[api.Filter](t, s.run(0, "filter", "list", "--json").Stdout).Rules[0]
		if rule.Passed == 0 || rule.Dropped == 0 || rule.Passed+rule.Dropped != 21 {
			return fmt.Errorf("of 21 packets, the limit counts %+v", rule.RuleCounters)
		}
		return nil
	})
	s.must(contains("the list", s.run(0, "filter", "list").Stdout, "slow", "limit to 1/s", "2 of 2"))

	// The balancers' own traffic is not the filter's business: they still hear of the rule's removal.
	s.run(0, "filter", "add", "tcp", "--protocol", "tcp", "--sources", "0.0.0.0/0,::/0")
	s.awaitRule("tcp", 0)
	s.run(0, "filter", "remove", "tcp")
	s.ready()
	s.sample(4)
}

func TestRuleExpiresWithEveryDaemonDead(t *testing.T) {
	t.Parallel()
	s := newSite(t, lab.Options{})
	balancer := s.addBalancers("lb1")[0]
	probe := s.filterProbe(s.addBackends("a")[0])
	s.start(streamService(nil))
	s.steer(balancer)

	rule := decode[site.Rule](t, s.run(0, "filter", "add", "brief", "--payload", "62", "--for", (2*slack).String(), "--json").Stdout)
	s.ready()
	s.Conductor.Kill()
	balancer.Kill()
	probe.want(false, "brief")
	s.await(func() error {
		if !probe.passes(lab.VIP4, "brief") {
			return fmt.Errorf("the rule still applies %v after its end", time.Since(rule.Expires))
		}
		return nil
	})
	if late := time.Since(rule.Expires); late < 0 || late > slack {
		t.Errorf("the rule ended %v late", late)
	}
}

func TestGuestFilterCoversServicesOnIPVS(t *testing.T) {
	guest.Need(t)
	s := newSite(t, lab.Options{})
	balancer := s.addBalancers("lb1")[0]
	probe := s.filterProbe(s.addBackends("a")[0])
	service := streamService(nil)
	service.Engine = site.IPVS
	s.ServicesKeys = lab.Keys{"filter": fmt.Sprintf(`[{name: filed, payload: "%x"}]`, "filed")}
	s.start(service)
	probe.want(false, "filed")
	probe.want(true, "other")
	if report := s.report(balancer); report.Services[0].Engine != site.IPVS {
		t.Errorf("the service does not run on IPVS: %+v", report)
	}
}
