package config

import (
	"path/filepath"
	"slices"
	"strings"

	"fairlead/internal/site"
)

// Kind is one of the three kinds of file.
type Kind string

// The kinds of file.
const (
	KindServices  Kind = "services"
	KindAgent     Kind = "agent"
	KindConductor Kind = "conductor"
)

func (k Kind) phrase() string {
	if k == KindAgent {
		return "an agent file"
	}
	return "a " + string(k) + " file"
}

// Report is the verdict on a file, and on the services file that it names.
type Report struct {
	File string `json:"file"`
	// Kind is empty if the file could not be parsed.
	Kind     Kind      `json:"kind,omitempty"`
	Valid    bool      `json:"valid"`
	Errors   []Problem `json:"errors"`
	Warnings []Problem `json:"warnings"`
	// Services and Backends are counts from a valid services file. A backend of several services counts once.
	Services int `json:"services"`
	Backends int `json:"backends"`
	// HostDependent says that some errors are about this host's variables or files.
	HostDependent bool `json:"-"`
}

// CheckOptions adjust Check.
type CheckOptions struct {
	// OtherHost makes warnings of unset variables and unreadable files, and checks all the rest.
	OtherHost bool
}

// Check validates a file of any kind.
func Check(path string, options CheckOptions) Report {
	report := Report{File: path, Errors: []Problem{}, Warnings: []Problem{}}
	d := newDecoder(path)
	d.otherHost = options.OtherHost
	root := d.open()
	if root != nil {
		report.Kind = kindOf(root, path)
	}
	// The decoders keep the errors.
	var named *decoder
	switch report.Kind {
	case KindServices:
		report.checkServices(d, root, setting{})
	case KindAgent:
		agent, _ := decode(d, root, KindAgent, agentFile)
		named = report.follow(d, root, setting{insideBalancer: agent != nil && slices.Contains(agent.Roles, site.RoleBalancer)})
	case KindConductor:
		_, _ = decode(d, root, KindConductor, conductorFile)
		named = report.follow(d, root, setting{hasCluster: root.has("kubernetes")})
	}
	for _, d := range []*decoder{d, named} {
		if d != nil {
			report.Errors = append(report.Errors, byLine(d.errors)...)
			report.Warnings = append(report.Warnings, byLine(d.warnings)...)
		}
	}
	report.Valid, report.HostDependent = len(report.Errors) == 0, d.lacking
	return report
}

// follow checks the services file that d's file names, and returns its decoder, if there is one.
func (r *Report) follow(d *decoder, root *node, in setting) *decoder {
	at := root.get("services")
	if at == nil || at.failed {
		return nil
	}
	path := pathKind.decode(d, "services", at)
	data, ok := d.readNamed("services", at.line, path, MaxFileSize)
	if !ok {
		return nil
	}
	if relative, err := filepath.Rel(d.dir, path); err == nil && filepath.IsLocal(relative) {
		path = filepath.Join(filepath.Dir(d.file), relative)
	}
	named := newDecoder(path)
	r.checkServices(named, named.parse(data), in)
	return named
}

func (r *Report) checkServices(d *decoder, root *node, in setting) {
	if spec, err := d.services(root); err == nil {
		r.Services, r.Backends = len(spec.Services), len(backendAddresses(spec))
		advise(d, spec, root, in)
	}
}

// fits counts, for each kind, the top-level keys that belong to it.
func fits(root *node) map[Kind]int {
	fit := map[Kind]int{}
	for kind, file := range fileShapes() {
		for _, p := range root.pairs {
			// All three have "services": a path in a daemon's file, the services themselves in theirs.
			misfit := p.key == "services" && (p.value.form == formScalar) == (kind == KindServices)
			if !misfit && slices.ContainsFunc(file.keys, func(k keyInfo) bool { return k.name == p.key }) {
				fit[kind]++
			}
		}
	}
	return fit
}

// kindOf tells the kinds apart by their keys. The file's name only breaks ties.
func kindOf(root *node, path string) Kind {
	fit := fits(root)
	kinds := []Kind{KindServices, KindConductor, KindAgent}
	best := kinds[0]
	for _, kind := range kinds[1:] {
		if fit[kind] > fit[best] || fit[kind] == fit[best] && strings.Contains(filepath.Base(path), string(kind)) {
			best = kind
		}
	}
	return best
}
