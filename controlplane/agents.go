package controlplane

import (
	"context"
	"net/http"
	"strconv"
	"time"

	"fairlead/internal/api"
	"fairlead/internal/api/server"
	"fairlead/internal/decide"
	"fairlead/internal/report"
	"fairlead/internal/snapshot"
	"fairlead/internal/wait"
)

// offerTime is how long a conductor that starts with no state lets agents offer theirs before it gives its own tables
// to one that has none. Agents ask again more often than that.
const offerTime = time.Second

// asker is what a request for a snapshot says of the caller.
type asker struct {
	have       snapshot.ID
	name, site string
	// view is api.SiteView, api.BackendView or empty, and checksum that of the view which the caller has.
	view, checksum string
	waits          bool
}

func parseAsker(r *http.Request) (a asker, err error) {
	query := r.URL.Query()
	a = asker{
		have: snapshot.ID{Origin: query.Get("origin")}, name: query.Get("agent"), site: query.Get("site"),
		view: query.Get("view"), checksum: query.Get("checksum"), waits: query.Get("wait") == "true",
	}
	if text := query.Get("sequence"); text != "" {
		if a.have.Sequence, err = strconv.ParseUint(text, 10, 64); err != nil {
			return a, api.Errorf(http.StatusBadRequest, "sequence %q is not a number", text)
		}
	}
	if a.view != "" && a.view != api.SiteView && (a.view != api.BackendView || a.name == "") {
		return a, api.Errorf(http.StatusBadRequest, "view %.80q is neither %q, nor %q with an agent's name", a.view, api.SiteView, api.BackendView)
	}
	// Agents of format 1 give no name here.
	if a.name == "" {
		return a, nil
	}
	return a, permitName(r.Context(), a.name)
}

// permitName refuses an agent whose certificate is that of another host.
func permitName(ctx context.Context, name string) error {
	if caller := server.Caller(ctx); !caller.SpeaksFor(name) {
		return api.Errorf(http.StatusForbidden, "the certificate is not that of host %.80q; an agent's name must be its common name, or one of its DNS names", name)
	}
	return nil
}

// backend returns the name of the backend whose view is asked for, if one is.
func (a *asker) backend() string {
	if a.view == api.BackendView {
		return a.name
	}
	return ""
}

// pollTime returns how long the request is held if nothing changes.
func (a *asker) pollTime(v *outcome, now time.Time) time.Duration {
	if a.view == api.BackendView && v.Crowded() {
		return report.ToTick(now, api.CrowdPollTime)
	}
	return api.PollTime
}

func (a *asker) isCurrent(v *outcome) bool {
	if a.view == "" {
		return a.have == v.Snapshot.ID
	}
	return v.encoded.Current(a.backend(), a.have, a.checksum)
}

func (a *asker) answer(v *outcome) ([]byte, error) {
	if a.view == "" {
		return v.encode()
	}
	return v.encoded.Change(a.backend(), a.checksum)
}

// poll answers with the published snapshot, or what has changed in the caller's view of it, unless the caller has that.
func (c *conductor) poll(r *http.Request, _ []byte) ([]byte, error) {
	a, err := parseAsker(r)
	if err != nil {
		return nil, err
	}
	if a.have.Sequence == 0 {
		c.awaitOffers(r.Context())
	}
	c.mu.Lock()
	err = c.roster.Admit(a.have, a.name, time.Now())
	c.mu.Unlock()
	if err != nil {
		return nil, withStatus(err)
	}

	timeout := time.After(a.pollTime(c.last.Load(), time.Now()))
	for {
		v := c.last.Load()
		switch {
		case v.Lacks(a.have) || (a.site != "" && a.site != v.Snapshot.SiteName() && a.have.Origin != v.Origin):
			code := http.StatusConflict
			if a.view == api.BackendView {
				code = api.StatusOfferView
			}
			return nil, api.Errorf(code, "the conductor's stored state lacks snapshot %d; offer it", a.have.Sequence)
		case !a.isCurrent(v):
			return a.answer(v)
		case !a.waits:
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
	if v := c.last.Load(); v.Inherited == 0 && !v.Inside && time.Since(v.Started) < offerTime {
		wait.Sleep(ctx, offerTime-time.Since(v.Started))
		// An offer may be on its way into the store, and this edit waits its turn behind it.
		_ = c.submit(edit{ctx: ctx})
	}
}

// offer takes an agent's snapshot and answers with the published one.
func (c *conductor) offer(r *http.Request, body []byte) ([]byte, error) {
	a, err := parseAsker(r)
	if err != nil {
		return nil, err
	}
	offered, err := snapshot.Decode(body)
	if err != nil {
		return nil, api.Errorf(http.StatusBadRequest, "%v", err)
	}
	screen := func(s *decide.State, now time.Time) error {
		c.mu.Lock()
		err := c.roster.Screen(s, offered, a.name, now)
		c.mu.Unlock()
		if err = withStatus(err); api.HasCode(err, http.StatusForbidden) {
			c.log.Error("an agent is refused", "from", r.RemoteAddr, "cause", err)
		}
		return err
	}
	// Every backend of a site may offer its view at once, and hardly any of those needs a decision.
	if v := c.last.Load(); offered.ViewOf != "" {
		if err := screen(&v.State, time.Now()); err != nil {
			return nil, err
		}
		if offered.Sequence < v.Snapshot.Sequence {
			return a.answer(v)
		}
	}
	err = c.submit(edit{ctx: r.Context(), change: func(draft *outcome, now time.Time) error {
		if err := screen(&draft.State, now); err != nil {
			return err
		}
		newFile, err := draft.Adopt(server.Caller(r.Context()), offered, now)
		if err != nil {
			return err
		}
		draft.recordFound("adopted from an agent", now)
		if newFile {
			c.readChangedFile(draft, now)
		}
		return nil
	}})
	if err != nil {
		return nil, withStatus(err)
	}
	return a.answer(c.last.Load())
}
