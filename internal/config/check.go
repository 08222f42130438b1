package config

import (
	"fmt"
	"path/filepath"
	"slices"
	"strings"

	"fairlead/internal/schema"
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
	Kind     Kind             `json:"kind,omitempty"`
	Valid    bool             `json:"valid"`
	Errors   []schema.Problem `json:"errors"`
	Warnings []schema.Problem `json:"warnings"`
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
	report := Report{File: path, Errors: []schema.Problem{}, Warnings: []schema.Problem{}}
	d := schema.NewDecoder(path)
	d.OtherHost = options.OtherHost
	root := d.Open()
	if root != nil {
		report.Kind = kindOf(root, path)
	}
	// The decoder keeps the errors.
	var named *schema.Decoder
	switch report.Kind {
	case KindServices:
		report.checkServices(d, root, setting{})
	case KindAgent:
		agent := agentFile.Read(d, root)
		named = report.follow(d, root.Find("services"), setting{insideBalancer: slices.Contains(agent.Roles, site.RoleBalancer)})
	case KindConductor:
		conductor := conductorFile.Read(d, root)
		named = report.follow(d, root.Find("services"), setting{hasCluster: conductor.Kubernetes != nil})
	}
	for _, d := range []*schema.Decoder{d, named} {
		if d != nil {
			errs, warnings := d.Problems()
			report.Errors, report.Warnings = append(report.Errors, errs...), append(report.Warnings, warnings...)
		}
	}
	report.Valid, report.HostDependent = len(report.Errors) == 0, d.Lacking
	return report
}

// follow checks the services file that d's file names, and returns its decoder, if there is one.
func (r *Report) follow(d *schema.Decoder, at *schema.Node, in setting) *schema.Decoder {
	if at.Form == schema.FormAbsent || at.Failed {
		return nil
	}
	return schema.File(MaxFileSize, func(path string, data []byte) (*schema.Decoder, error) {
		if relative, err := filepath.Rel(d.Resolve("."), path); err == nil && filepath.IsLocal(relative) {
			path = filepath.Join(filepath.Dir(d.File), relative)
		}
		named := &schema.Decoder{File: path}
		r.checkServices(named, named.Parse(data), in)
		return named, nil
	}).Read(d, "services", at)
}

func (r *Report) checkServices(d *schema.Decoder, root *schema.Node, in setting) {
	if spec, err := decodeServices(d, root); err == nil {
		r.Services, r.Backends = len(spec.Services), len(backendAliases(spec))
		advise(d, spec, root, in)
	}
}

var fileShapes = map[Kind]schema.Shape{
	KindServices:  servicesFile.Kind().Shape,
	KindAgent:     agentFile.Kind().Shape,
	KindConductor: conductorFile.Kind().Shape,
}

// Schema returns the JSON Schema of a kind of file. It is looser than Check, which also knows the rules that span keys.
func Schema(of Kind) ([]byte, error) {
	s, known := fileShapes[of]
	if !known {
		return nil, fmt.Errorf("the kind of file %s is unknown; %s", schema.Quote(string(of)),
			schema.Suggest(string(of), []string{string(KindServices), string(KindAgent), string(KindConductor)}))
	}
	return s.JSONSchema(fmt.Sprintf("Fairlead %s file", of))
}

// fits counts the top-level keys that belong to a kind of file.
func fits(root *schema.Node, kind Kind) int {
	count := 0
	for _, key := range fileShapes[kind].Keys {
		form := root.Find(key.Name).Form
		// All three have "services": a path in a daemon's file, the services themselves in theirs.
		misfit := key.Name == "services" && (form == schema.FormScalar) == (kind == KindServices)
		if form != schema.FormAbsent && !misfit {
			count++
		}
	}
	return count
}

// kindOf tells the kinds apart by their keys. The file's name only breaks ties.
func kindOf(root *schema.Node, path string) Kind {
	best := KindServices
	for _, kind := range []Kind{KindConductor, KindAgent} {
		lead := fits(root, kind) - fits(root, best)
		if lead > 0 || lead == 0 && root.Form == schema.FormMapping && strings.Contains(filepath.Base(path), string(kind)) {
			best = kind
		}
	}
	return best
}
