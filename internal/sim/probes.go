package sim

import (
	"maps"
	"net/netip"
	"slices"
	"time"

	"fairlead/internal/failover"
	"fairlead/internal/report"
	"fairlead/internal/site"
)

// probing is what a balancer has around the agent's own Tracker and Planner.
type probing struct {
	tracker failover.Tracker
	planner failover.Planner
	plan    failover.Plan
	// followed is the view that the plan is for.
	followed *view
	// severed says until when the balancer is cut from each backend, by number.
	severed map[int]time.Time
}

// probe gives each balancer a second of probes.
func (w *churn) probe() {
	for _, h := range w.backends {
		w.judge(h)
	}
	for _, h := range w.balancers {
		if h.view == nil || w.during(h.paused) {
			continue
		}
		w.replan(h)
		for range time.Second / failover.Tick {
			h.tracker.Next(func(target failover.Target, promise time.Duration) {
				b := w.backends[backendNumber(target.Address)]
				if !w.reaches(h, b) || (w.Without == AskBalancers && !w.inTouch(b)) {
					return
				}
				h.tracker.Heard(target.Address, failover.Redirector, b.answer)
				b.probedAt[h.number] = w.now
				if promise == 0 && w.Without != StoodIn {
					b.doubt(w.now, 5*time.Second)
				}
			})
		}
		w.replan(h)
	}
}

func (w *churn) replan(h *host) {
	if h.followed != h.view {
		h.followed = h.view
		h.tracker.Follow(h.view.Snapshot)
	}
	if plan := h.planner.Plan(h.view.Snapshot, h.tracker.Findings(), &h.receipt, h.answered, w.now); !plan.Equal(&h.plan) {
		h.plan = plan
		w.epoch++
	}
}

func (w *churn) reaches(balancer, backend *host) bool {
	return backend.view != nil && w.receives(backend) && !w.during(balancer.severed[backend.number])
}

// translates says that a backend's own checks would tell nothing, so that only the conductor's do.
func (h *host) translates() bool { return h.number%3 == 2 }

func (h *host) doubt(now time.Time, d time.Duration) {
	h.trusted = now
	if until := now.Add(d); until.After(h.unsureUntil) {
		h.unsureUntil = until
	}
}

// trusts reports whether a backend has the conductor's word, and has missed no balancer's probes in the last minute.
func (w *churn) trusts(h *host) bool {
	missed := func(at time.Time) bool { return at.Before(w.now) && w.now.Sub(at) < time.Minute }
	return w.now.Before(h.trusted) && (w.Without == StoodIn || !slices.ContainsFunc(h.probedAt[:], missed))
}

// judge does what a backend's agent does about its own checks.
func (w *churn) judge(h *host) {
	if h.view == nil || w.during(h.dead, h.paused) {
		return
	}
	verdict, standing := report.Verdict{State: site.Up}, failover.In
	switch {
	case h.translates():
		verdict.State = ""
	case w.during(h.stopped):
		verdict.State, standing = site.Dead, failover.Stopped
	case w.during(h.failsOwnChecks):
		verdict.State, standing = site.Failing, failover.Failing
	}
	if i := slices.Index(h.view.numbers, h.number); i >= 0 && h.view.svc.Backends[i].Drain.Done {
		standing = failover.Drained
	}
	if verdict.State != h.verdict.State {
		h.verdict = report.Verdict{State: verdict.State, Since: w.now}
	}
	if standing != h.standing {
		h.standing = standing
		h.doubt(w.now, report.TrustTime)
	}
	covered := h.receipt.Covered && w.now.Sub(h.answered) < 3*time.Second
	h.answer = failover.NewAnswer(h.view.Sequence, covered, map[string]failover.Standing{serviceName: standing})
}

// describe adds to a report what a host has found out by itself.
func (w *churn) describe(h *host, r *report.Report) {
	if h.role == site.RoleBackend {
		if h.view.svc.Check != nil && h.verdict.State != "" {
			r.Verdicts = map[string]report.Verdict{serviceName: h.verdict}
		}
		return
	}
	f := h.tracker.Findings()
	r.Probes = report.Probes{
		Sequence: f.Sequence, Answering: f.Answering,
		Silent: slices.SortedFunc(maps.Keys(f.Silent), netip.Addr.Compare), Unanswered: slices.SortedFunc(maps.Keys(f.Unanswered), netip.Addr.Compare),
	}
	r.Services = []report.Service{{Name: serviceName, Announced: h.announces(), Trouble: h.plan.Trouble[serviceName]}}
	if h.plan.Out[serviceName] != nil && w.Without != StoodIn {
		r.Services[0].StandInsFor = []string{"some backend"}
	}
}

func (h *host) announces() bool {
	return h.view.svc.AnnouncedBy(h.name) && (!h.plan.Withdraw || h.plan.Trouble[serviceName] == "")
}
