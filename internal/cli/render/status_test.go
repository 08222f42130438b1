package render

import (
	"slices"
	"testing"

	"fairlead/internal/api"
)

func TestServicesWithOneCauseShareANote(t *testing.T) {
	report := api.Report{Name: "lb1", Version: "1", Synced: true, Services: []api.ServiceReport{
		{Name: "dns", Note: "runs on xdp"}, {Name: "fine"}, {Name: "mail", Error: "no route"}, {Name: "web", Note: "runs on xdp"},
	}}
	want := []string{"lb1: service dns runs on xdp; likewise web", "lb1: service mail is not forwarded: no route"}
	if got := Notes(&api.Status{Agents: []api.AgentStatus{{Report: report}}}); !slices.Equal(got, want) {
		t.Errorf("notes are %q, want %q", got, want)
	}
}
