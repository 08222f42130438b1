package api

import (
	"context"
	"net/http"
	"net/url"
	"strconv"

	"fairlead/internal/snapshot"
	"fairlead/internal/view"
)

// The values of RouteSnapshot's parameter "view". Without it, the answer is the snapshot in its stored form.
const (
	// SiteView is all of the snapshot, and BackendView the part that the backend named by "agent" needs.
	SiteView    = "site"
	BackendView = "backend"
)

// StatusOfferView asks for an offer of a backend's view. It differs from http.StatusConflict, with which a conductor of
// any version asks for a snapshot, because one of format 1 would take a view for the whole site.
const StatusOfferView = http.StatusPreconditionRequired

func (c *Client) query(have *snapshot.Snapshot, wait bool) url.Values {
	query := url.Values{"wait": {strconv.FormatBool(wait)}, "agent": {c.Agent}}
	if have != nil {
		query.Set("sequence", strconv.FormatUint(have.Sequence, 10))
		query.Set("origin", have.Origin)
		query.Set("site", have.Site)
	}
	return query
}

// poll returns the conductor's answer, which is empty while have is current. A conductor that asks to see have is sent it.
func (c *Client) poll(ctx context.Context, have *snapshot.Snapshot, query url.Values) ([]byte, error) {
	data, err := c.do(ctx, RouteSnapshot, query, nil)
	switch {
	case have == nil || (!HasCode(err, http.StatusConflict) && !HasCode(err, StatusOfferView)):
		return data, err
	case have.ViewOf != "" && HasCode(err, http.StatusConflict):
		return c.do(ctx, RouteSnapshot, nil, nil)
	}
	if data, err = have.Encode(); err != nil {
		return nil, err
	}
	return c.do(ctx, RouteOffer, query, data)
}

// Snapshot returns the conductor's snapshot, or have itself if that is still current; have may be nil. With wait it
// gives the conductor up to PollTime to publish another.
func (c *Client) Snapshot(ctx context.Context, have *snapshot.Snapshot, wait bool) (*snapshot.Snapshot, error) {
	data, err := c.poll(ctx, have, c.query(have, wait))
	if err != nil {
		return nil, err
	}
	if len(data) == 0 && have != nil {
		return have, nil
	}
	return snapshot.Decode(data)
}

// View is Snapshot for an agent, which is sent only what has changed. With own, that is only of the services that list
// it as a backend.
func (c *Client) View(ctx context.Context, own bool, have *view.View, wait bool) (*view.View, error) {
	held := have.Held()
	query, backend := c.query(held, wait), ""
	query.Set("view", SiteView)
	if own {
		query.Set("view", BackendView)
		backend = c.Agent
	}
	query.Set("checksum", have.Checksum())
	data, err := c.poll(ctx, held, query)
	if err != nil {
		return nil, err
	}
	if len(data) == 0 && have != nil {
		return have, nil
	}
	next, err := view.Apply(have, data, backend)
	if err == nil || have.Checksum() == "" {
		return next, err
	}
	return c.View(ctx, own, view.Whole(held), false)
}
