package config

import (
	"fmt"
	"regexp"
	"strings"
	"testing"

	"fairlead/internal/schema"
)

func TestCheck(t *testing.T) {
	foreign := agent("eth0", "${FAIRLEAD_UNSET}", ": token", ": absent")
	for name, c := range map[string]struct {
		text             string
		otherHost        bool
		kind             Kind
		errors, warnings []string
	}{
		"services":           {text: plainServices, kind: KindServices},
		"agent":              {text: plainAgent, kind: KindAgent},
		"conductor":          {text: plainConductor, kind: KindConductor},
		"least agent":        {text: "services: services.yaml\ninterfaces: eth0", kind: KindAgent},
		"least conductor":    {text: "services: services.yaml", kind: KindConductor},
		"unparsed":           {text: "a: [", errors: []string{"file.yaml:1: not valid YAML"}},
		"named file is bad":  {text: "services: bad.yaml\nstat: x", kind: KindConductor, errors: []string{"file.yaml:2:", "bad.yaml:5:"}},
		"named file missing": {text: "services: absent.yaml", kind: KindConductor, errors: []string{"file.yaml:1: services: cannot read"}},
		"this host":          {text: foreign, kind: KindAgent, errors: []string{":1: environment", ":3: token_file"}},
		"other host":         {text: foreign, otherHost: true, kind: KindAgent, warnings: []string{":1: not checked", ":3: not checked"}},
		"other host, bad": {
			text: foreign + "linger: x", otherHost: true, kind: KindAgent,
			errors: []string{":8: linger"}, warnings: []string{":1: not checked", ":3: not checked"},
		},
		"no credentials": {text: agent("token_file: token\n", ""), kind: KindAgent, warnings: []string{":2: a conductor on TCP"}},
		"all drained":    {text: web("weight: 10", "weight: 0"), kind: KindServices, warnings: []string{`:2: service "web": every backend is drained`}},
		"no services":    {text: "services: []", kind: KindServices, warnings: []string{":1: there are no services"}},
		"unused group":   {text: plainServices + "groups: {old: 10.0.0.1}", kind: KindServices, warnings: []string{`:10: group "old"`}},
		"open tunnel":    {text: plainServices + "tunnel: {sources: 0.0.0.0/0}", kind: KindServices, warnings: []string{":10: tunnel: sources"}},
		"share is close": {text: web("weight: 10", "weight: 100", "drain: true", "weight: 93"), kind: KindServices},
		"share is off": {
			text: web("weight: 10", "weight: 1000", "drain: true", "weight: 1"), kind: KindServices,
			warnings: []string{`:8: service "web": backend "198.51.100.12" gets 1.56% of the maglev table where its weight asks for 0.0999%`},
		},
	} {
		t.Run(name, func(t *testing.T) {
			r := Check(write(t, c.text), CheckOptions{OtherHost: c.otherHost})
			if r.Kind != c.kind || r.Valid != (len(c.errors) == 0) || !sayInOrder(r.Errors, c.errors) || !sayInOrder(r.Warnings, c.warnings) {
				t.Errorf("got %+v\nwant kind %q, errors %q, warnings %q", r, c.kind, c.errors, c.warnings)
			}
		})
	}
}

func TestCheckWarnsOfAnAdaptiveTableInsideABalancer(t *testing.T) {
	services := write(t, "services: {name: web, addresses: 192.0.2.10, ports: 80, engine: xdp, table: adaptive, backends: 10.0.0.1}")
	for keys, warnings := range map[string][]string{
		"interfaces: eth0":                 {`:1: service "web": a conductor inside an agent`},
		"interfaces: eth0\nroles: backend": nil,
		"agent_timeout: 1m":                nil,
	} {
		if r := Check(write(t, "services: "+services+"\n"+keys), CheckOptions{}); !r.Valid || !sayInOrder(r.Warnings, warnings) {
			t.Errorf("with %q: %+v", keys, r)
		}
	}
}

func sayInOrder(problems []schema.Problem, parts []string) bool {
	if len(problems) != len(parts) {
		return false
	}
	for i, p := range problems {
		if !strings.Contains(p.String(), parts[i]) {
			return false
		}
	}
	return true
}

func TestReferenceHasEveryKeyWithItsDefaultAndChoices(t *testing.T) {
	reference := readText(t, repository+"/docs/configuration.md")
	var walk func(s schema.Shape)
	walk = func(s schema.Shape) {
		for _, inner := range []*schema.Shape{s.Items, s.Entries} {
			if inner != nil {
				walk(*inner)
			}
		}
		for _, k := range s.Keys {
			walk(k.Shape)
			if len(k.Shape.Keys) > 0 {
				continue
			}
			fallback := "[^|]*"
			if k.Required {
				fallback = " required "
			} else if k.Default != "" {
				fallback = " `" + regexp.QuoteMeta(k.Default) + "` "
			}
			row := fmt.Sprintf("(?m)^\\| `([\\w.]+\\.)?%s` \\|%s\\|", k.Name, fallback)
			for _, word := range k.Shape.Choices {
				row += ".*`" + word + "`"
			}
			if !regexp.MustCompile(row).MatchString(reference) {
				t.Errorf("the reference has no row like %s", row)
			}
		}
	}
	walk(servicesFile.Kind().Shape)
	walk(agentFile.Kind().Shape)
	walk(conductorFile.Kind().Shape)
}
