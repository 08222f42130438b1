package render

import (
	"slices"
	"strings"
	"testing"
	"time"

	"fairlead/internal/api"
	"fairlead/internal/report"
)

func TestServicesWithOneCauseShareANote(t *testing.T) {
	report := report.Report{Name: "lb1", Version: "1", Synced: true, Services: []report.Service{
		{Name: "dns", Note: "runs on xdp"}, {Name: "fine"}, {Name: "mail", Error: "no route"}, {Name: "web", Note: "runs on xdp"},
	}}
	want := []string{"lb1: service dns runs on xdp; likewise web", "lb1: service mail is not forwarded: no route"}
	if got := Notes(&api.Status{Agents: []api.AgentStatus{{Report: report}}}); !slices.Equal(got, want) {
		t.Errorf("notes are %q, want %q", got, want)
	}
}

func TestPastDropsAreCountersAndNotProblems(t *testing.T) {
	report := report.Report{Name: "lb1", Version: "1", Synced: true, Drops: map[string]uint64{"no_service": 2, "too_big": 0}}
	status := &api.Status{Agents: []api.AgentStatus{{Report: report}}}
	if notes := Notes(status); len(notes) > 0 {
		t.Errorf("two dropped pings left the notes %q", notes)
	}
	var out strings.Builder
	if err := Status(&out, status, time.Now()); err != nil {
		t.Fatal(err)
	}
	if want := "\nPackets dropped by lb1 since its agent started: no_service 2\n"; !strings.Contains(out.String(), want) {
		t.Errorf("the status lacks %q:\n%s", want, &out)
	}
}
