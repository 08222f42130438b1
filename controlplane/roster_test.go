package controlplane

import (
	"testing"

	"fairlead/internal/report"
	"fairlead/internal/site"
)

func TestTwoAgentsOfOneNameAreToldFromARestart(t *testing.T) {
	c := startLone(t, webWith("ab"))
	for _, step := range []struct {
		run   string
		twins bool
	}{{"first", false}, {"second", false}, {"second", false}, {"third", false}, {"second", true}} {
		c.report("lb1", site.RoleBalancer, func(r *report.Report) { r.Run = step.run })
		if c.warned("two agents are named lb1") != step.twins {
			t.Fatalf("after a report of the %s run, the warnings are %q", step.run, c.status().Warnings)
		}
	}
}
