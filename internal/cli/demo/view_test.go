package demo

import (
	"regexp"
	"strconv"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"

	"fairlead/internal/site"
)

func show(view View) error {
	frame := Frame{
		Balancers: []Balancer{{"lb1", site.IPVS, true, 6}, {"lb2", site.XDP, true, 6}},
		Backends:  []Backend{{"a", false, 1, 12}},
	}
	view.Step("Drain")
	view.Show(frame)
	view.Command("fairlead drain b")
	frame.Balancers = []Balancer{{"lb1", site.IPVS, false, 0}, {"lb2", site.XDP, true, 12}}
	frame.Backends = []Backend{{"a", false, 1, 11}, {"b", true, 0, 1}}
	frame.Stalled, frame.Short, frame.Broken = 2, 30, 1
	view.Show(frame)
	view.Note("Done.")
	defer view.Close()
	return view.Finish(Result{Connections: 42, LongLived: 12, Broken: 1, FirstFailure: "reset"})
}

// screen returns what a terminal is left with.
func screen(output string) string {
	output = strings.NewReplacer(wrapOff, "", wrapOn, "").Replace(output)
	erasure := regexp.MustCompile(`\r\x1b\[(\d+)A\x1b\[J`)
	for {
		at := erasure.FindStringSubmatchIndex(output)
		if at == nil {
			return output
		}
		up, _ := strconv.Atoi(output[at[2]:at[3]])
		lines := strings.SplitAfter(output[:at[0]], "\n")
		output = strings.Join(lines[:len(lines)-1-up], "") + output[at[1]:]
	}
}

func TestTerminalKeepsOnePanelBeneathTheStory(t *testing.T) {
	var out strings.Builder
	if err := show(Terminal(&out, false)); err != nil {
		t.Fatal(err)
	}
	want := `1. Drain
   $ fairlead drain b
   Done.

   BALANCER  ENGINE  ROUTE        CONNECTIONS
   lb1       ipvs    none          0
   lb2       xdp     announced    12 ████████████████████████████████████
   BACKEND   SHARE   STATE        CONNECTIONS
   a         100%    serving      11 █████████████████████████████████
   b         0%      draining      1 ███

   12 open, 2 stalled, 30 short ones served, 1 broken

Broken connections: 1 of 42 (12 of them long-lived). The first: reset
`
	if diff := cmp.Diff(want, strings.ReplaceAll(screen(out.String()), " \n", "\n")); diff != "" {
		t.Errorf("(-want +got):\n%s", diff)
	}
}

func TestPlainViewIsLinesOfText(t *testing.T) {
	var out strings.Builder
	if err := show(Plain(&out)); err != nil {
		t.Fatal(err)
	}
	want := `1. Drain
   Connections: lb1 (ipvs) 6, lb2 (xdp) 6; a 12; broken 0.
   $ fairlead drain b
   Connections: lb1 (ipvs) 0, lb2 (xdp) 12; a 11, b 1; broken 1.
   Done.

Broken connections: 1 of 42 (12 of them long-lived). The first: reset
`
	if diff := cmp.Diff(want, out.String()); diff != "" {
		t.Errorf("(-want +got):\n%s", diff)
	}
}
