// Package page draws the read-only status page. It has no script and no outside asset.
package page

import (
	"bytes"
	_ "embed"
	"fmt"
	"html/template"
	"net/http"
	"time"

	"fairlead/internal/api"
	"fairlead/internal/cli/render"
	"fairlead/internal/site"
	"fairlead/internal/snapshot"
)

// mostInFull is the most services that the front page draws. With more it lists them, and each has a page.
const mostInFull = 8

// Site is all that the page shows.
type Site struct {
	Status   api.Status
	Snapshot *snapshot.Snapshot
	// Rounds are the last measures of load, oldest first.
	Rounds []Round
	Now    time.Time
}

// Round is one measure of the backends' load, by name.
type Round struct {
	Time  time.Time
	Loads map[string]float64
}

type document struct {
	*Site
	Notes []string
	// Listed are the services that get a line, and Drawn those that get a section.
	Listed []api.ServiceStatus
	Drawn  []section
	Single bool
}

type section struct {
	api.ServiceStatus
	Holders           string
	Current, Previous template.URL
	Chart             *chart
}

//go:embed page.html
var source string

var layout = template.Must(template.New("page").Funcs(template.FuncMap{
	"percent":  func(share float64) string { return fmt.Sprintf("%.1f%%", 100*share) },
	"age":      func(then, now time.Time) time.Duration { return max(0, now.Sub(then)).Round(time.Second) },
	"load":     func(load *float64) string { return fmt.Sprintf("%.3g", *load) },
	"colour":   func(backend int) string { c := colour(backend); return fmt.Sprintf("#%02x%02x%02x", c.R, c.G, c.B) },
	"prefix":   site.FormatPrefix,
	"progress": render.Progress,
	"drain":    render.DrainProgress,
}).Parse(source))

// Serve writes the page of one service, or with no name that of the site.
func Serve(w http.ResponseWriter, s *Site, service string) {
	doc := document{Site: s, Notes: render.Notes(&s.Status), Single: service != ""}
	for _, status := range s.Status.Services {
		svc := s.Snapshot.Service(status.Name)
		switch {
		case svc == nil || (doc.Single && status.Name != service):
		case doc.Single || len(s.Status.Services) <= mostInFull:
			current, previous := svc.Columns()
			doc.Drawn = append(doc.Drawn, section{status, render.Holders(&status), picture(current), picture(previous), newChart(status.Backends, s.Rounds)})
		default:
			doc.Listed = append(doc.Listed, status)
		}
	}
	var out bytes.Buffer
	if err := layout.Execute(&out, doc); err != nil {
		api.WriteError(w, err)
		return
	}
	w.Header().Set("Content-Type", "text/html; charset=utf-8")
	w.Header().Set("Content-Security-Policy", "default-src 'none'; img-src data:; style-src 'unsafe-inline'; frame-ancestors 'none'")
	w.Header().Set("Cache-Control", "no-store")
	_, _ = out.WriteTo(w)
}
