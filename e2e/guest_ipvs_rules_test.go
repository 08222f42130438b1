package e2e

import (
	"fmt"
	"strings"
	"syscall"
	"testing"
	"time"

	"fairlead/internal/api"
	"fairlead/internal/lab"
	"fairlead/internal/lab/guest"
	"fairlead/internal/site"
)

func TestGuestIPVSRulesChangeUnderTraffic(t *testing.T) {
	guest.Need(t)
	// Only the agent's own notice of a flush can repair it in time.
	s := newSite(t, lab.Options{Standalone: true, AgentKeys: lab.Keys{"firewall": "nftables", "repair_interval": "1h"}})
	lb := s.add(lab.HostSpec{Name: "lb", Roles: []site.Role{site.RoleBalancer, site.RoleBackend}, Engines: []site.Engine{site.IPVS}})
	s.start(lab.Service{Name: "shop/web", Engine: site.IPVS, Keys: lab.Keys{"health": "none"}})
	traffic := s.traffic(lab.Load{Busy: 4, Idle: 4, Interval: 200 * time.Millisecond, NewEvery: 200 * time.Millisecond})

	var marks []string
	kernel := lb.Fairlead(s.ctx(), "status", "--kernel", "--json", "--agent", lb.StateDir())
	for _, g := range decode[api.Kernel](t, kernel.Stdout).Generations {
		s.must(contains("ipvsadm", s.exec(lb, "ipvsadm", "-Ln"), fmt.Sprint("FWM  ", g.Mark), g.Destinations[0].Alias.String()))
		s.must(contains("status", lb.Fairlead(s.ctx(), "status", "--kernel", "--conductor", lb.StateDir()).Stdout,
			fmt.Sprintf("Mark %#x (FWM %d): service shop/web", g.Mark, g.Mark), g.Destinations[0].Alias.String(), lb.IPv4.String()))
		marks = append(marks, fmt.Sprintf("%#x", g.Mark))
	}
	s.must(atLeast("marks", len(marks), 2))

	listings := map[string]string{"iptables": "iptables -t raw -S; ip6tables -t raw -S", "nftables": "nft list ruleset inet"}
	awaitRulesIn := func(firewall string) {
		t.Helper()
		s.await(func() error {
			for name, list := range listings {
				if rules := s.shell(lb, list); name == firewall {
					if err := contains(name, rules, append(marks, "shop/web")...); err != nil {
						return err
					}
				} else if strings.Contains(rules, "shop/web") {
					return fmt.Errorf("%s still has rules", name)
				}
			}
			return nil
		})
		s.must(traffic.Check().Err())
	}
	for _, firewall := range []string{"iptables", "nftables"} {
		lb.Keys = lab.Keys{"firewall": firewall}
		s.must(lb.Reload())
		awaitRulesIn(firewall)
		// Open connections do not wait for the repair, though their backend is this host.
		s.must(lb.Signal(syscall.SIGSTOP))
		s.exec(lb, "nft", "flush", "ruleset")
		s.must(traffic.Check().Err(), lb.Signal(syscall.SIGCONT))
		awaitRulesIn(firewall)
		s.awaitLog(lb, `in the kernel" driver=`+firewall)
	}
	s.shell(lb, "nft add table inet theirs; { echo flush ruleset; "+docsBlock(t, "firewalls.md", "nftables: save")+"\n} | nft -f -; nft list table inet theirs")
	awaitRulesIn("nftables")
	s.must(traffic.Finish().Err())
}
