package controlplane

import (
	"context"
	"time"

	"fairlead/internal/report"
	"fairlead/internal/wait"
)

func (c *conductor) report(ctx context.Context, r *report.Report) (report.Receipt, error) {
	c.posted.Add(1)
	return c.record(ctx, r)
}

func (c *conductor) record(ctx context.Context, r *report.Report) (report.Receipt, error) {
	if err := permitName(ctx, r.Name); err != nil {
		return report.Receipt{}, err
	}
	v := c.last.Load()
	c.mu.Lock()
	news, err := c.roster.Record(&v.State, r, time.Now())
	c.mu.Unlock()
	if err == nil {
		c.traffic.Record(r, time.Now())
	}
	if news {
		wait.Wake(c.wake)
	}
	receipt := v.Receipt(r)
	if c.labels != nil {
		receipt.Labels = c.labels(r.Name)
	}
	return receipt, err
}

// reportStream returns what answers the updates of one agent's stream.
func (c *conductor) reportStream() func(context.Context, *report.Update) (report.Receipt, error) {
	var last report.Report
	return func(ctx context.Context, u *report.Update) (report.Receipt, error) {
		if err := last.Apply(u); err != nil {
			return report.Receipt{}, err
		}
		c.streamed.Add(1)
		return c.record(ctx, &last)
	}
}
