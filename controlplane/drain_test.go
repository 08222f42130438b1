package controlplane

import (
	"fmt"
	"net/http"
	"slices"
	"strings"
	"testing"
	"time"

	"fairlead/internal/api"
	"fairlead/internal/lab/labtest"
	"fairlead/internal/report"
	"fairlead/internal/site"
)

func TestUndrainLiftsOnlyItsOwnReason(t *testing.T) {
	c := startLone(t, webWith("abc"))
	c.drain(api.DrainRequest{Host: "a", Reason: "disk"})
	c.drain(api.DrainRequest{Host: "198.51.100.97", Reason: "kernel"})
	c.restart()
	for _, step := range []struct{ reason, serving string }{{"", "bc"}, {"kernel", "bc"}, {"disk", "abc"}} {
		result, err := c.Undrain(t.Context(), &api.DrainRequest{Host: "a", Reason: step.reason})
		labtest.Must(t, err)
		if result.Changed != (step.reason != "") || c.serving() != step.serving {
			t.Errorf("after undrain for %q: %+v, and %q serve", step.reason, result, c.serving())
		}
	}
}

func TestDrainRefusesSlipsAndTheLastCapacity(t *testing.T) {
	c := startLone(t, webWith("ab"))
	c.report("lb1", site.RoleBalancer, announcing)
	c.drain(api.DrainRequest{Host: "a"})
	for name, want := range map[string]struct {
		request api.DrainRequest
		code    int
	}{
		"unknown host":    {api.DrainRequest{Host: "z"}, http.StatusNotFound},
		"unknown service": {api.DrainRequest{Host: "b", Service: "wbe"}, http.StatusNotFound},
		"wrong role":      {api.DrainRequest{Host: "b", Role: site.RoleBalancer}, http.StatusNotFound},
		"last backend":    {api.DrainRequest{Host: "b"}, api.StatusRefused},
		"last balancer":   {api.DrainRequest{Host: "lb1"}, api.StatusRefused},
	} {
		if _, err := c.Drain(t.Context(), &want.request); !api.HasCode(err, want.code) {
			t.Errorf("%s: error %v, want code %d", name, err, want.code)
		}
	}
	if result := c.drain(api.DrainRequest{Host: "lb1", Force: true}); len(c.status().Drains) != 2 || result.Drains[0].Done {
		t.Errorf("a forced drain of a balancer that still announces: %+v", result)
	}
	if c.report("lb1", site.RoleBalancer); !c.status().Drains[1].Done {
		t.Error("the drain goes on after the balancer has withdrawn")
	}
}

func TestChangesWaitForASilentAgentEvenAcrossARestart(t *testing.T) {
	c := startLone(t, webWith("ab"))
	all := func() bool {
		c.report("a", site.RoleBackend)
		c.report("b", site.RoleBackend)
		progress, err := c.Progress(t.Context())
		return err == nil && slices.Equal(progress.Behind, []string{"lb1"})
	}
	all()
	c.report("lb1", site.RoleBalancer)
	c.drain(api.DrainRequest{Host: "a"})
	c.restart()
	labtest.Eventually(t, "a wait for lb1 alone", all)
	if c.serving() != "ab" {
		t.Fatal("buckets were swapped before every balancer had them prepared")
	}

	c.write("conductor.yaml", "services: services.yaml\nstate: state\nagent_timeout: 1s\n")
	c.reload <- struct{}{}
	labtest.Eventually(t, "the swap, and a warning", func() bool {
		all()
		return c.serving() == "b" && c.warned("lb1 has been silent")
	})
	if progress, err := c.Progress(t.Context()); err != nil || !slices.Contains(progress.Abandoned, "lb1") {
		t.Errorf("progress is %+v, %v", progress, err)
	}
}

func TestStageMovesServicesThatShareAnAddress(t *testing.T) {
	more := "- {name: %s, addresses: %s, ports: 53, health: none, backends: {name: a, address: 198.51.100.97}}\n"
	c := startLone(t, webWith("ab")+fmt.Sprintf(more, "dns", "192.0.2.10")+fmt.Sprintf(more, "mail", "192.0.2.11"))
	if _, err := c.Stage(t.Context(), &api.StageRequest{Service: "web", Stage: site.Canary}); !api.HasCode(err, http.StatusBadRequest) {
		t.Errorf("canary on no balancer: %v", err)
	}
	c.report("lb1", site.RoleBalancer)
	_, err := c.Stage(t.Context(), &api.StageRequest{Service: "web", Stage: site.Canary, Canary: []string{"lb1"}})
	labtest.Must(t, err)
	c.restart()
	for _, svc := range c.snapshot().Services {
		if !svc.AnnouncedBy("lb1") || svc.AnnouncedBy("lb2") != (svc.Name == "mail") {
			t.Errorf("%s is at stage %s on %v", svc.Name, svc.Stage, svc.Canary)
		}
	}
}

func TestBalancersDrainOutlastsItsRestartAndSaysWhenItIsOverdue(t *testing.T) {
	c := startLone(t, webWith("ab"))
	c.report("lb1", site.RoleBalancer, func(r *report.Report) { r.Synced = false })
	if d := c.drain(api.DrainRequest{Host: "lb1", Within: time.Nanosecond}).Drains[0]; d.Done || d.Overdue || d.Waiting == "" {
		t.Errorf("while routers may hold the routes of its last run: %+v", d)
	}
	labtest.Eventually(t, "an overdue drain", func() bool { return c.status().Drains[0].Overdue })
	if c.report("lb1", site.RoleBalancer); !c.status().Drains[0].Done || c.status().Drains[0].Overdue {
		t.Errorf("once it has withdrawn: %+v", c.status().Drains[0])
	}
}

func TestDrainSaysWhatItCannotDoAndWhatItWaitsFor(t *testing.T) {
	more := "- {name: dns, addresses: 192.0.2.10, ports: 53, health: none, backends: {name: z, address: 198.51.100.1}}\n"
	c := startLone(t, webWith("abc", "protocol: udp", "hash: quic")+more)
	c.report("lb1", site.RoleBalancer)
	for want, r := range map[string]api.DrainRequest{
		"has no BGP peer":                {Host: "lb1", Service: "web"},
		"web shares with dns":            {Host: "lb1", Service: "web"},
		"nothing shows its flows of web": {Host: "a"},
		"dns has no other backend":       {Host: "z", Force: true},
	} {
		if result := c.drain(r); !strings.Contains(fmt.Sprint(result.Notes, result.Drains[0].Waiting), want) {
			t.Errorf("%+v does not say %q", result, want)
		}
	}
	result, err := c.Undrain(t.Context(), &api.DrainRequest{Host: "a", Reason: "another"})
	if err != nil || !strings.Contains(fmt.Sprint(result.Notes), "still drained") {
		t.Errorf("an undrain that lifts nothing: %+v, %v", result, err)
	}
}

func TestDrainInsideABackendsAgentIsRefused(t *testing.T) {
	c := startLone(t, webWith("ab"))
	c.inside = true
	c.write("conductor.yaml", "services: services.yaml\nstate: state\ninterfaces: eth0\nname: a\nroles: backend")
	c.restart()
	c.report("a", site.RoleBackend)
	if _, err := c.Drain(t.Context(), &api.DrainRequest{Host: "a"}); !api.HasCode(err, api.StatusRefused) {
		t.Errorf("a drain that no balancer would hear of: %v", err)
	}
}

const maglevWeb = `services:
- name: web
  addresses: 192.0.2.10
  ports: 80
  health: none
  backends: [{name: a, address: 198.51.100.1}, {name: b, address: 198.51.100.2}, {name: c, address: 198.51.100.3}]
`

func TestDrainPromisesNoIPVSEntriesWhereXDPStandsIn(t *testing.T) {
	c := startLone(t, maglevWeb)
	c.report("lb1", site.RoleBalancer, func(r *report.Report) {
		r.Services = []report.Service{{Name: "web", Engine: site.XDP, Note: "runs on xdp"}}
	})
	labtest.Eventually(t, "a note that nothing protects the drain", func() bool {
		return strings.Contains(fmt.Sprint(c.drain(api.DrainRequest{Host: "a"}).Notes), "nothing in XDP protects")
	})
}

func TestOnlyTheDrainThatIsHeldShowsPinnedBuckets(t *testing.T) {
	c := startLone(t, maglevWeb)
	c.report("a", site.RoleBackend)
	c.drain(api.DrainRequest{Host: "a"})
	labtest.Eventually(t, "the swap", func() bool { c.report("a", site.RoleBackend); return c.serving() == "bc" })
	c.drain(api.DrainRequest{Host: "b"})
	if d := c.status().Drains; d[0].Pinned != 0 || d[1].Pinned == 0 || !strings.Contains(d[1].Waiting, "still takes new connections") {
		t.Errorf("drains are %+v", d)
	}
}
