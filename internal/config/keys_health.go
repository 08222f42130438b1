package config

import (
	"cmp"
	"strings"
	"time"

	"fairlead/internal/site"
)

const defaultHealthTimeout = time.Second

// healthDraft is a health check with the key that only a file has.
type healthDraft struct {
	site.HealthCheck
	tcp bool
}

var healthKeys = object[healthDraft]{
	keys: []key[healthDraft]{
		field("http", anyTextKind, func(h *healthDraft) *string { return &h.Path },
			"the path to get over HTTP"),
		field("https", anyTextKind, func(h *healthDraft) *string { return &h.Path },
			"the path to get over HTTPS"),
		field("dns", anyTextKind, func(h *healthDraft) *string { return &h.Query },
			"the name to ask a DNS server for"),
		field("tcp", boolKind, func(h *healthDraft) *bool { return &h.tcp },
			"whether the check is a TCP connect"),
		field("tunnel", boolKind, func(h *healthDraft) *bool { return &h.Tunnel },
			"whether the backend must also answer through the tunnel").or("false"),
		field("port", portKind, func(h *healthDraft) *uint16 { return &h.Port },
			"the port to check; by default the service's first"),
		field("host", textKind, func(h *healthDraft) *string { return &h.Host },
			"the Host header and TLS server name"),
		field("status", within(site.HTTPStatuses), func(h *healthDraft) *int { return &h.Status },
			"the HTTP status to expect; by default any from 200 to 399"),
		field("body", textKind, func(h *healthDraft) *string { return &h.Body },
			"text that the response must contain"),
		field("interval", lasting(site.CheckIntervals), func(h *healthDraft) *time.Duration { return &h.Interval },
			"the time between checks").or(site.DefaultHealthInterval.String()),
		field("timeout", lasting(site.CheckTimeouts), func(h *healthDraft) *time.Duration { return &h.Timeout },
			"how long a check may take; by default 1s, or the interval if that is shorter"),
		field("rise", within(site.CheckRuns), func(h *healthDraft) *int { return &h.Rise },
			"the successes in a row that bring a backend back").or("2"),
		field("fall", within(site.CheckRuns), func(h *healthDraft) *int { return &h.Fall },
			"the failures in a row that take a backend out").or("3"),
	},
	rules: chooseProbe,
}.kind()

var healthWordKind = choice([]string{"none", "tcp", "http", "https"})

// healthKind takes a word, or the keys that a word is short for.
var healthKind = kind[*site.HealthCheck]{
	shape{scalar: "string", choices: healthWordKind.shape.choices, keys: healthKeys.shape.keys},
	func(d *decoder, name string, n *node) (*site.HealthCheck, bool) {
		if n.form == formScalar {
			if on, err := parseBool(n.text); err == nil && !on || strings.EqualFold(n.text, "none") {
				return nil, true
			}
			word, ok := healthWordKind.read(d, name, n)
			if !ok {
				return nil, false
			}
			value := "/"
			if word == "tcp" {
				value = "true"
			}
			n = &node{form: formMapping, line: n.line, pairs: []pair{{word, n.line, defaultNode(value, n.line)}}}
		}
		h, ok := healthKeys.read(d, name, n)
		return &h.HealthCheck, ok
	},
}

// chooseProbe also fills in the timeout, whose default depends on the interval.
func chooseProbe(d *decoder, h *healthDraft, at *node) {
	for _, probe := range []site.Probe{site.ProbeHTTP, site.ProbeHTTPS, site.ProbeDNS, site.ProbeTCP} {
		switch {
		case !at.has(string(probe)), probe == site.ProbeTCP && !h.tcp:
		case h.Probe != "":
			d.errorf(at.find(string(probe)).line, "%q and %q are both set; keep one", h.Probe, probe)
		default:
			h.Probe = probe
		}
	}
	if !at.has("timeout") {
		h.Timeout = min(defaultHealthTimeout, cmp.Or(h.Interval, defaultHealthTimeout))
	}
}

// finishHealth fills in the defaults that depend on the service's protocol and ports.
func finishHealth(s *site.Service, at *node) {
	h := s.Health
	if h == nil || len(s.Ports) == 0 || s.Protocol == "" {
		s.Health = nil
		return
	}
	if h.Probe == "" && !at.has("tcp") && (s.Protocol == site.TCP || h.Port != 0) {
		h.Probe = site.ProbeTCP
	}
	if h.Probe != "" {
		h.Port = cmp.Or(h.Port, s.Ports[0].First)
	} else if at.form == formAbsent {
		s.Health = nil
	}
}
