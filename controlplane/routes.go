package controlplane

import (
	"context"
	"net/http"
	"strconv"
	"time"

	"fairlead/internal/api"
	"fairlead/internal/snapshot"
)

func (c *conductor) routes() http.Handler {
	mux := http.NewServeMux()
	mux.Handle(api.RouteStatus, api.Handle(c.status))
	mux.Handle(api.RouteReport, api.Handle(c.report))
	mux.Handle(api.RouteSnapshot, api.HandleBytes(0, c.poll))
	mux.Handle(api.RouteOffer, api.HandleBytes(api.MaxSnapshotSize, c.offer))
	return mux
}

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
	timeout := time.After(api.PollTime)
	for {
		c.mu.Lock()
		published, wanted := c.published, c.wants(have)
		c.mu.Unlock()
		switch {
		case wanted:
			return nil, api.Errorf(http.StatusConflict, "snapshot %d is newer than the conductor's stored state; offer it", have.Sequence)
		case published.snapshot.ID != have:
			return published.encode()
		case query.Get("wait") != "true":
			return nil, nil
		}
		select {
		case <-published.replaced:
		case <-timeout:
			return nil, nil
		case <-r.Context().Done():
			return nil, nil
		}
	}
}

// offer takes an agent's snapshot and answers with the published one.
func (c *conductor) offer(r *http.Request, body []byte) ([]byte, error) {
	offered, err := snapshot.Decode(body)
	if err != nil {
		return nil, api.Errorf(http.StatusBadRequest, "%v", err)
	}
	c.mu.Lock()
	c.adopt(r.Context(), offered)
	published := c.published
	c.mu.Unlock()
	return published.encode()
}

func (c *conductor) report(_ context.Context, report *api.Report) (api.None, error) {
	if report.Name == "" {
		return api.None{}, api.Errorf(http.StatusBadRequest, "the report names no agent")
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	c.agents[report.Name] = api.AgentStatus{Report: *report, Seen: time.Now()}
	return api.None{}, nil
}
