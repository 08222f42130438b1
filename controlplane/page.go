package controlplane

import (
	"net/http"
	"time"

	"fairlead/controlplane/internal/page"
	"fairlead/internal/api"
)

func (c *conductor) page(w http.ResponseWriter, r *http.Request) {
	c.mu.Lock()
	site := page.Site{Snapshot: c.view.state.Snapshot, Rounds: c.rounds, Now: time.Now()}
	c.mu.Unlock()
	site.Status = c.describe()
	name := r.URL.Query().Get("service")
	if name != "" && site.Snapshot.Service(name) == nil {
		api.WriteError(w, noService(name))
		return
	}
	page.Serve(w, &site, name)
}
