package kube

import (
	"fmt"
	"slices"
	"testing"

	"fairlead/controlplane/internal/source"
	"fairlead/internal/config"
	"fairlead/internal/decide"
	"fairlead/internal/report"
	"fairlead/internal/site"
	"fairlead/internal/snapshot"
)

func TestARestingNodeAnnouncesOnlyWhatNoOtherCan(t *testing.T) {
	balancer := func(name, peer string) decide.Agent {
		return decide.Agent{Report: &report.Report{
			Name: name, Roles: []site.Role{site.RoleBalancer}, Peers: []report.Peer{{Group: peer, State: report.PeerEstablished}},
		}}
	}
	whole := &source.Site{
		Config: &config.Conductor{Kubernetes: &config.Kubernetes{DrainCordoned: true}},
		Agents: []decide.Agent{balancer("n1", "edge"), balancer("n2", "tor")},
		Snapshot: &snapshot.Snapshot{Services: []snapshot.Service{
			{Frontend: site.Frontend{Name: "inner"}}, {Frontend: site.Frontend{Name: "public", Announce: site.Announce{Peers: []string{"edge"}}}},
		}},
	}
	for cordoned, want := range map[[2]bool]string{
		{false, false}: "[]",
		{false, true}:  `[n2 as balancer (reason "kubernetes")]`,
		{true, false}:  `[n1 as balancer in inner (reason "kubernetes")]`,
		{true, true}:   `[n2 as balancer in public (reason "kubernetes")]`,
	} {
		var got []string
		for _, d := range balancerDrains(whole, []node{{name: "n1", cordoned: cordoned[0]}, {name: "n2", cordoned: cordoned[1]}}, nil, false) {
			got = append(got, d.Subject())
		}
		if fmt.Sprint(got) != want {
			t.Errorf("cordoned %v: %v, want %s", cordoned, got, want)
		}
	}
	have := []site.Drain{{Host: "n2", Role: site.RoleBalancer, Reason: drainReason}}
	if got := balancerDrains(whole, []node{{name: "n1"}}, have, false); !slices.Equal(got, have) {
		t.Errorf("once n2 has been deleted, the drains are %v", got)
	}
}
