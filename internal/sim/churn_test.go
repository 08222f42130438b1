package sim

import (
	"fmt"
	"os"
	"testing"
	"text/tabwriter"
	"time"
)

// tight is a run in which mistakes show: a small table, quick changes and slow agents.
func tight(policy Policy, seed uint64) Churn {
	return Churn{
		Seed: seed, Policy: policy, Buckets: 64, Backends: 6, Changes: 30, Between: 15 * time.Second,
		Rate: 3, Long: 0.003, AgentLag: 30 * time.Second, ReportLag: 60 * time.Second,
	}
}

func TestNoPlannedChangeStrandsAConnection(t *testing.T) {
	for policy, seeds := range map[Policy]uint64{Adaptive: 100, Maglev: 10} {
		t.Run(string(policy), func(t *testing.T) {
			for seed := range seeds {
				run := tight(policy, seed)
				if seed%2 == 1 {
					run.AgentLag, run.ReportLag, run.Long = 5*time.Second, 2*time.Second, 0
				}
				got := run.Run()
				if got.Broken > 0 || !got.Arrived || got.Connections == 0 {
					t.Errorf("seed %d: %+v; want none broken, and every change complete once the connections close", seed, got)
				}
			}
		})
	}
}

func TestEachSafeguardIsNeeded(t *testing.T) {
	for _, policy := range []Policy{NoPrepare, LateReports, NoGrace, NoReports, MaglevAlone, ECMP} {
		t.Run(string(policy), func(t *testing.T) {
			for seed := range uint64(300) {
				run := tight(policy, seed)
				if policy == NoGrace {
					// Only prompt agents report before a handshake is over.
					run.AgentLag, run.ReportLag = 0, 0
				}
				if run.Run().Broken > 0 {
					return
				}
			}
			t.Error("no connection broke, so the simulation would not notice the rule's absence")
		})
	}
}

func BenchmarkBrokenConnectionsUnderChurn(b *testing.B) {
	out := tabwriter.NewWriter(os.Stdout, 0, 0, 2, ' ', 0)
	fmt.Fprintln(out, "\nsimulated policy\tconnections\tbroken\tof those open at a change\tpackets on the second hop")
	for _, policy := range []Policy{ECMP, MaglevAlone, NoReports, Maglev, Adaptive} {
		got := Churn{
			Seed: 1, Policy: policy, Buckets: 4096, Backends: 20, Changes: 50, Between: 2 * time.Minute,
			Rate: 50, Long: 0.002, AgentLag: 30 * time.Second, ReportLag: 60 * time.Second,
		}.Run()
		fmt.Fprintf(out, "%s\t%d\t%d\t%.2f%%\t%.2f%%\n", policy, got.Connections, got.Broken,
			100*float64(got.LongBroken)/float64(got.LongLived), 100*got.SecondHop)
	}
	if err := out.Flush(); err != nil {
		b.Fatal(err)
	}
	b.ReportMetric(0, "ns/op")
}
