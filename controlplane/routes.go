package controlplane

import (
	"context"
	"net/http"
	"strconv"
	"time"

	"fairlead/internal/api"
	"fairlead/internal/site"
	"fairlead/internal/snapshot"
)

func (c *conductor) routes() http.Handler {
	mux := http.NewServeMux()
	mux.HandleFunc(api.RoutePage, c.page)
	mux.Handle(api.RouteStatus, api.Handle(c.status))
	mux.Handle(api.RouteProgress, api.Handle(c.progress))
	mux.Handle(api.RoutePlan, api.Handle(c.plan))
	mux.Handle(api.RouteApply, api.Handle(c.apply))
	mux.Handle(api.RouteDrain, api.Handle(c.drain))
	mux.Handle(api.RouteUndrain, api.Handle(c.undrain))
	mux.Handle(api.RouteStage, api.Handle(c.stage))
	mux.Handle(api.RouteFilter, api.Handle(c.filter))
	mux.Handle(api.RouteAddRule, api.Handle(c.addRule))
	mux.Handle(api.RouteRemoveRule, api.Handle(c.removeRule))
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
	if have.Sequence == 0 {
		c.awaitOffers(r.Context())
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
	if err := c.adopt(r.Context(), offered); err != nil {
		return nil, err
	}
	c.mu.Lock()
	published := c.published
	c.mu.Unlock()
	return published.encode()
}

func (c *conductor) report(_ context.Context, report *api.Report) (api.Receipt, error) {
	if err := site.CheckName(report.Name); err != nil {
		return api.Receipt{}, api.Errorf(http.StatusBadRequest, "the agent's name %.80q %v", report.Name, err)
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	applied := report.Applied.Sequence
	if c.wants(report.Applied) {
		applied = 0
	}
	if c.roster.record(report, applied, c.published.snapshot.Sequence, time.Now()) {
		c.poke()
	}
	receipt := api.Receipt{Settled: c.view.inputs.Settled}
	if c.labels != nil {
		receipt.Labels = c.labels(report.Name)
	}
	return receipt, nil
}
