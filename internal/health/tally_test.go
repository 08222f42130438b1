package health

import (
	"testing"
	"time"

	"fairlead/internal/site"
)

var letters = map[rune]site.HealthState{'-': "", 'u': site.Up, 'f': site.Failing, 'd': site.Dead}

func TestRiseAndFall(t *testing.T) {
	for name, c := range map[string]struct{ results, verdicts string }{
		"the first success is enough":       {"u", "u"},
		"a first failure needs fall":        {"fff", "--f"},
		"a success ends a first run":        {"ffuff", "--uuu"},
		"failures must come in a row":       {"uffuffd", "uuuuuud"},
		"successes must come in a row":      {"dddududuu", "--ddddddu"},
		"a refusal makes failing dead":      {"fffd", "--fd"},
		"time-outs between refusals":        {"dddffdffd", "--ddddddd"},
		"a run of time-outs ends dead":      {"dddfff", "--dddf"},
		"a recovered backend starts afresh": {"fffuuffu", "--ffuuuu"},
	} {
		var got tally
		for i, letter := range c.results {
			got = got.add(result{state: letters[letter]}, 2, 3, time.Time{})
			if want := letters[rune(c.verdicts[i])]; got.State != want {
				t.Errorf("%s: after %s the verdict is %q, want %q", name, c.results[:i+1], got.State, want)
			}
		}
	}
}

func TestSinceMovesOnlyBetweenUpAndFailed(t *testing.T) {
	var got tally
	for i, step := range []struct {
		state site.HealthState
		since int
		cause string
	}{{site.Up, 0, ""}, {site.Failing, 1, "failing"}, {site.Dead, 1, "dead"}, {site.Up, 3, ""}, {site.Up, 3, ""}} {
		at := func(second int) time.Time { return time.Time{}.Add(time.Duration(second) * time.Second) }
		got = got.add(result{state: step.state, cause: string(step.state)}, 1, 1, at(i))
		if want := (site.Verdict{State: step.state, Since: at(step.since), Cause: step.cause}); got.Verdict != want {
			t.Errorf("step %d: got %+v, want %+v", i, got.Verdict, want)
		}
	}
}
