package controlplane

import (
	"context"
	"net/http"
	"strconv"
	"time"

	"fairlead/internal/api"
	"fairlead/internal/report"
	"fairlead/internal/snapshot"
	"fairlead/internal/wait"
)

// offerTime is how long a conductor that starts with no state lets agents offer theirs before it gives its own tables
// to one that has none. Agents ask again more often than that.
const offerTime = time.Second

// poll answers with the published snapshot unless the caller has it.
func (c *conductor) poll(r *http.Request, _ []byte) ([]byte, error) {
	query := r.URL.Query()
	have := snapshot.ID{Origin: query.Get("origin")}
	if text := query.Get("sequence"); text != "" {
		var err error
		if have.Sequence, err = strconv.ParseUint(text, 10, 64); err != nil {
			return nil, api.Errorf(http.StatusBadRequest, "sequence %q is not a number", text)
		}
	}
	if have.Sequence == 0 {
		c.awaitOffers(r.Context())
	}
	c.mu.Lock()
	err := c.roster.Admit(have, query.Get("agent"), time.Now())
	c.mu.Unlock()
	if err != nil {
		return nil, withStatus(err)
	}

	timeout := time.After(api.PollTime)
	for {
		v := c.view.Load()
		switch {
		case v.Lacks(have) || (query.Get("site") != "" && query.Get("site") != v.Snapshot.SiteName() && have.Origin != v.Origin):
			return nil, api.Errorf(http.StatusConflict, "the conductor's stored state lacks snapshot %d; offer it", have.Sequence)
		case v.Snapshot.ID != have:
			return v.encode()
		case query.Get("wait") != "true":
			return nil, nil
		}
		select {
		case <-v.replaced:
		case <-timeout:
			return nil, nil
		case <-r.Context().Done():
			return nil, nil
		}
	}
}

// awaitOffers holds an agent that has no snapshot back from tables and a key that an adoption may be about to replace.
func (c *conductor) awaitOffers(ctx context.Context) {
	if v := c.view.Load(); v.Inherited == 0 && !v.Inside && time.Since(v.Started) < offerTime {
		wait.Sleep(ctx, offerTime-time.Since(v.Started))
		// An offer may be on its way into the store, and this edit waits its turn behind it.
		_ = c.submit(edit{ctx: ctx})
	}
}

// offer takes an agent's snapshot and answers with the published one.
func (c *conductor) offer(r *http.Request, body []byte) ([]byte, error) {
	offered, err := snapshot.Decode(body)
	if err != nil {
		return nil, api.Errorf(http.StatusBadRequest, "%v", err)
	}
	err = c.submit(edit{ctx: r.Context(), change: func(draft *view, now time.Time) error {
		c.mu.Lock()
		err := c.roster.Screen(&draft.State, offered, r.URL.Query().Get("agent"), now)
		c.mu.Unlock()
		if err != nil {
			c.log.Error("an agent is refused", "from", r.RemoteAddr, "cause", err)
			return err
		}
		newIntent, err := draft.Adopt(offered, now)
		if newIntent && err == nil {
			c.readChangedFile(draft, now)
		}
		return err
	}})
	if err != nil {
		return nil, withStatus(err)
	}
	return c.view.Load().encode()
}

func (c *conductor) report(_ context.Context, r *report.Report) (report.Receipt, error) {
	v := c.view.Load()
	c.mu.Lock()
	news, err := c.roster.Record(&v.State, r, time.Now())
	c.mu.Unlock()
	if news {
		wait.Wake(c.wake)
	}
	receipt := v.Receipt(r)
	if c.labels != nil {
		receipt.Labels = c.labels(r.Name)
	}
	return receipt, err
}
