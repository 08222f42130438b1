package e2e

import (
	"net/netip"
	"os/exec"
	"testing"
	"time"

	"fairlead/internal/lab"
	"fairlead/internal/lab/guest"
	"fairlead/internal/lab/labtest"
	"fairlead/internal/lab/netns"
	"fairlead/internal/lab/qemu"
	"fairlead/internal/lab/testlab"
	"fairlead/internal/site"
)

func TestGuestDoctorsRemediesForABondAndItsCardsWorkInFull(t *testing.T) {
	guest.Need(t)
	s := newSite(t, lab.Options{})
	lb, a := s.addBalancers("lb1")[0], s.addBackends("a")[0]
	s.must(testlab.Bonded(s.Lab, lb, netns.Veth), testlab.Bonded(s.Lab, a, netns.Veth))
	none := lab.Keys{"health": "none"}
	s.start(lab.Service{Name: "web", Engine: site.IPVS, Keys: none}, lab.Service{Name: "fast", VIPs: []netip.Addr{otherVIP}, Keys: none})
	s.wantContent(lb, "ok path: web at a: a SYN goes through IPVS", "ok path: fast at a: a SYN goes through XDP", "ok spread")
	s.wantNoFailure(s.diagnose(a, "ok path: a tunnel packet is unwrapped"))

	s.steer(lb)
	s.must(testlab.Steer(s.Lab, otherVIP, lb), lb.Stop(s.ctx()))
	// portsInUse counts those by which the packets of many flows leave.
	portsInUse := func() (n int) {
		const flows = 24
		sent := func(card string) uint64 {
			link, err := lb.Link(card)
			s.must(err)
			return link.Attrs().Statistics.TxPackets
		}
		before := map[string]uint64{"card0": sent("card0"), "card1": sent("card1")}
		s.sample(flows, lab.VIP4)
		for card := range before {
			if sent(card)-before[card] > flows/4 {
				n++
			}
		}
		return n
	}
	s.exec(lb, "ip", "link", "set", "bond0", "type", "bond", "xmit_hash_policy", "layer2")
	if n := portsInUse(); n != 1 {
		t.Errorf("%d ports are in use before the remedy", n)
	}
	s.applyRemedy(lb, s.examine(lb), "warning spread: bond bond0")
	s.must(atLeast("ports in use", portsInUse(), 2))

	if s.pings(otherVIP, 1, time.Second) > 0 {
		t.Error("a ping is answered before the remedy")
	}
	for _, card := range []string{"card0", "card1"} {
		s.applyRemedy(lb, s.examine(lb), "warning offloads: "+card+" takes VLAN tags")
	}
	// A veth ignores rxvlan, and carries the tag as its sender gave it. This makes it do what a card now would.
	_, err := s.Router.Run(s.ctx(), "sh", "-ec", "for d in lb1-0 lb1-1; do ethtool -K $d txvlan off; done")
	s.must(err)
	s.must(atLeast("answers to pings", s.pings(otherVIP, 1, labtest.Patience), 1))
}

// loadDriver makes the guest's cards of that driver show until the test ends.
func loadDriver(t *testing.T, module string) {
	modprobe := labtest.NeedTool(t, "modprobe")
	labtest.Must(t, exec.Command(modprobe, module).Run())
	t.Cleanup(func() { labtest.Must(t, exec.Command(modprobe, "-r", module).Run()) })
}

func TestGuestDoctorsRemedyTurnsOffLROInFull(t *testing.T) {
	guest.Need(t)
	loadDriver(t, "vmxnet3")
	loadDriver(t, "virtio_net")
	s := newSite(t, lab.Options{Standalone: true, AgentKeys: lab.Keys{"interfaces": "[eth0, lro0]"}})
	h := s.add(lab.HostSpec{Name: "lb", Roles: []site.Role{site.RoleBalancer, site.RoleBackend}, Engines: []site.Engine{site.IPVS}})
	s.must(qemu.OffloadCards(h.Namespace, "lro0", "rss0", 1600))
	s.shell(h, "ip link set lro0 up; ethtool -K lro0 lro on")
	s.start(lab.Service{Name: "web", Engine: site.IPVS, Keys: lab.Keys{"health": "none"}})

	s.applyRemedy(h, s.examine(h), "failure offloads: lro0 merges packets by LRO")
	s.must(contains("the card's offloads", s.exec(h, "ethtool", "-k", "lro0"), "large-receive-offload: off"))
	s.diagnose(h, "ok offloads")
}
