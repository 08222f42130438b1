package controlplane

import (
	"fmt"
	"time"

	"fairlead/internal/metrics"
)

// stallTime is how long an active conductor may go without a decision before it counts as hung.
const stallTime = 5 * time.Minute

// daemon returns the conductor's metrics and probes. A standby is ready, since it passes requests on.
func (n *candidate) daemon() metrics.Daemon {
	return metrics.Daemon{Live: n.live, Ready: func() error { return nil }, Collect: func(s *metrics.Sink) {
		t := n.term.Load()
		s.Flag("conductor_active", "Whether this conductor is the active one.", t != nil)
		if t != nil {
			now := time.Now()
			status := t.describe(t.current(now), now)
			s.Site(&status, now)
			const help = "Agents' reports, by the way that they came."
			s.Counter("conductor_reports_total", help, t.streamed.Load(), "via", "stream")
			s.Counter("conductor_reports_total", help, t.posted.Load(), "via", "request")
		}
		if t == nil || n.pools == nil {
			return
		}
		for _, p := range n.pools() {
			s.Gauge("pool_addresses", "The addresses that a Kubernetes pool can give out.", p.Size, "pool", p.Name, "family", string(p.Family))
			s.Gauge("pool_addresses_used", "Those of them that are in use.", float64(p.Used), "pool", p.Name, "family", string(p.Family))
		}
	}}
}

func (n *candidate) live() error {
	if t := n.term.Load(); t != nil {
		if since := time.Since(t.last.Load().decided); since > stallTime {
			return fmt.Errorf("no decision has been made for %v", since.Round(time.Second))
		}
	}
	return nil
}
