package controlplane

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"fairlead/internal/api"
	"fairlead/internal/lab/labtest"
	"fairlead/internal/statefile"
)

func TestEveryWayInPassesTheGuard(t *testing.T) {
	c := startLone(t, webWith("abcd"))
	rehashed := webWith("abcd", "hash: source")
	if outcome := c.apply(rehashed, false); outcome.Applied || !strings.Contains(outcome.Refusals[0], "cannot be hitless") {
		t.Errorf("apply: %+v", outcome)
	}
	c.write("services.yaml", webWith("a"))
	c.reload <- struct{}{}
	labtest.Eventually(t, "a warning about the reload", func() bool { return c.warned("removes most of the site") })
	if c.restart(); !c.warned("removes most of the site") || c.serving() != "abcd" {
		t.Errorf("after a restart %q serve, with the warnings %q", c.serving(), c.status().Warnings)
	}
	if outcome := c.apply(webWith("a"), true); !outcome.Applied || c.serving() != "a" || c.warned("refused") {
		t.Errorf("with force: %+v, and %q serve", outcome, c.serving())
	}
}

func TestRestartUndoesNoApplyButTakesAChangedFile(t *testing.T) {
	c := startLone(t, webWith("ab"))
	c.apply(webWith("abc"), false)
	before := c.snapshot()
	if c.restart(); c.snapshot().ID != before.ID {
		t.Errorf("a restart published: %s", c.snapshot().Reason)
	}
	c.write("services.yaml", webWith("abd"))
	if c.restart(); c.serving() != "abd" {
		t.Errorf("%q serve", c.serving())
	}
}

func TestInvalidProposalNamesItsLineAndChangesNothing(t *testing.T) {
	c := startLone(t, webWith("ab"))
	_, err := c.Apply(t.Context(), &api.Proposal{Name: "new.yaml", Content: []byte(webWith("abc", "stage: lvie")), Force: true})
	if err == nil || !strings.Contains(err.Error(), "new.yaml:9:") || c.serving() != "ab" {
		t.Errorf("error %v, and %q serve", err, c.serving())
	}
}

func TestPlanChangesNothing(t *testing.T) {
	c := startLone(t, webWith("abc"))
	outcome, err := c.Plan(t.Context(), &api.Proposal{Name: "new.yaml", Content: []byte(webWith("abcd"))})
	labtest.Must(t, err)
	if !outcome.Changed || outcome.Applied || outcome.Services[0].Moved != 0.25 || c.serving() != "abc" {
		t.Errorf("outcome %+v, and %q serve", outcome, c.serving())
	}
}

func TestConductorThatLostItsStateAdoptsAnAgentsSnapshot(t *testing.T) {
	c := startLone(t, webWith("abc"))
	c.drain(api.DrainRequest{Host: "a"})
	held := c.snapshot()
	c.stop()
	labtest.Must(t, os.RemoveAll(filepath.Join(c.dir, "state")))
	c.start()

	s, err := c.Snapshot(t.Context(), held, false)
	labtest.Must(t, err)
	if s.Sequence <= held.Sequence || s.Key != held.Key || !s.Services[0].Slots.Equal(held.Services[0].Slots) || len(s.Overrides.Drains) != 1 {
		t.Errorf("snapshot %d (%s) does not carry on from the agent's %d", s.Sequence, s.Reason, held.Sequence)
	}
}

func TestKeyIsNeverShown(t *testing.T) {
	c := startLone(t, webWith("ab"))
	key, _ := c.snapshot().Key.MarshalText()
	status := c.status()
	shown, err := statefile.Format[api.Status]{}.Encode(&status)
	labtest.Must(t, err)
	if strings.Trim(string(key), "0") == "" || strings.Contains(string(shown), string(key)) {
		t.Error("the key is zero, or is in the status")
	}
	info, err := os.Stat(filepath.Join(c.dir, "state", "conductor.json"))
	labtest.Must(t, err)
	if info.Mode().Perm()&0o077 != 0 {
		t.Errorf("the state's mode is %v", info.Mode())
	}
}
