package render

import (
	"io"

	"fairlead/internal/cli/doctor"
)

// Doctor prints the findings about a host, each with its remedy.
func Doctor(w io.Writer, r *doctor.Report) error {
	p := newPage(w)
	for _, f := range r.Findings {
		p.row(text(f.Level), f.Check, f.Message)
		if f.Remedy != "" {
			p.row("", "", "remedy: "+f.Remedy)
		}
	}
	subject := r.File
	if subject == "" {
		subject = "The kernel alone, since there is no agent or conductor file"
	}
	p.line("")
	p.line("%s (failures: %d, warnings: %d, unknown: %d)", subject, r.Count(doctor.Failure), r.Count(doctor.Warning), r.Count(doctor.Unknown))
	return p.flush()
}
