package health

import (
	"time"

	"fairlead/internal/site"
)

// result is the outcome of one probe.
type result struct {
	state    site.HealthState
	cause    string
	timedOut bool
}

// tally is a verdict, and the run of results that leads away from it.
type tally struct {
	site.Verdict
	// against counts the results in a row that say up of a failed backend, or the reverse.
	against int
	// milder counts the results in a row that say Failing of a Dead backend.
	milder int
}

// suspect reports whether the backend has begun to fail, and is not yet judged to.
func (t tally) suspect() bool { return !t.failed() && t.against > 0 }

func (t tally) failed() bool { return t.State == site.Failing || t.State == site.Dead }

// add returns the tally after one more result.
func (t tally) add(r result, rise, fall int, now time.Time) tally {
	passed := r.state == site.Up
	switch {
	case passed && !t.failed():
		return tally{Verdict: site.Verdict{State: site.Up, Since: t.Since}}
	case passed && t.against+1 >= rise:
		return tally{Verdict: site.Verdict{State: site.Up, Since: now}}
	case !passed && !t.failed() && t.against+1 >= fall:
		return tally{Verdict: site.Verdict{State: r.state, Since: now, Cause: r.cause}}
	case passed || !t.failed():
		return tally{Verdict: t.Verdict, against: t.against + 1}
	case t.State == site.Dead && r.state == site.Failing && t.milder+1 < fall:
		// The errors that prove a host dead are rate-limited, and time-outs come between them.
		return tally{Verdict: t.Verdict, milder: t.milder + 1}
	}
	return tally{Verdict: site.Verdict{State: r.state, Since: t.Since, Cause: r.cause}}
}
