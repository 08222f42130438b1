package controlplane

import (
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	"fairlead/internal/api"
	"fairlead/internal/envelope"
	"fairlead/internal/lab/labtest"
	"fairlead/internal/site"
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
	c.loseState()

	s, err := c.Snapshot(t.Context(), held, false)
	labtest.Must(t, err)
	if s.Sequence <= held.Sequence || s.Key != held.Key || !s.Services[0].Slots.Equal(held.Services[0].Slots) || len(s.Overrides.Drains) != 1 {
		t.Errorf("snapshot %d (%s) does not carry on from the agent's %d", s.Sequence, s.Reason, held.Sequence)
	}
}

// loseState restarts the conductor with nothing stored.
func (c *lone) loseState() {
	c.t.Helper()
	c.stop()
	labtest.Must(c.t, os.RemoveAll(filepath.Join(c.dir, "state")))
	c.start()
}

func TestBlankAgentGetsNoTableBeforeOthersCouldOfferTheirs(t *testing.T) {
	c := startLone(t, webWith("ab"))
	before := time.Now()
	c.loseState()
	if c.snapshot(); time.Since(before) < offerTime {
		t.Errorf("it got one after %v", time.Since(before))
	}
}

func TestNewestOfManyOffersIsAdoptedAndALaterDrainKept(t *testing.T) {
	c := startLone(t, webWith("abc"))
	held := c.snapshot()
	c.loseState()
	c.drain(api.DrainRequest{Host: "a"})
	var agents sync.WaitGroup
	const newest = 40
	for n := range byte(newest) {
		offer := *held
		offer.Sequence, offer.Key = newest-uint64(n), site.Key{newest - n}
		agents.Go(func() {
			if _, err := c.Snapshot(t.Context(), &offer, false); err != nil {
				t.Error(err)
			}
		})
	}
	agents.Wait()
	if s := c.snapshot(); s.Key[0] != newest || len(s.Overrides.Drains) != 1 {
		t.Errorf("the key is that of snapshot %d, and the drains are %+v", s.Key[0], s.Overrides.Drains)
	}
}

func TestKeyIsNeverShown(t *testing.T) {
	c := startLone(t, webWith("ab"))
	key, _ := c.snapshot().Key.MarshalText()
	status := c.status()
	shown, err := envelope.Format[api.Status]{}.Encode(&status)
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
