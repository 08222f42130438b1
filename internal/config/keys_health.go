package config

import (
	"errors"
	"net/url"
	"regexp"
	"slices"
	"strings"
	"time"

	"fairlead/internal/site"
)

const (
	defaultHealthTimeout = time.Second
	maxHealthText        = 1024
)

// healthDraft is the key "health" before the service's protocol and ports have filled it in.
type healthDraft struct {
	site.HealthCheck
	none, tcp bool
	at        place
}

var healthKeys = object[healthDraft]{
	keys: []key[healthDraft]{
		field("http", urlPathKind, func(h *healthDraft) *string { return &h.Path },
			"the path to get over HTTP"),
		field("https", urlPathKind, func(h *healthDraft) *string { return &h.Path },
			"the path to get over HTTPS"),
		field("dns", scalar(textShape, parseQuery), func(h *healthDraft) *string { return &h.Query },
			"the name to ask a DNS server for"),
		field("tcp", boolKind, func(h *healthDraft) *bool { return &h.tcp },
			"whether the check is a TCP connect"),
		field("tunnel", boolKind, func(h *healthDraft) *bool { return &h.Tunnel },
			"whether the backend must also answer through the tunnel").or("false"),
		field("port", portKind, func(h *healthDraft) *uint16 { return &h.Port },
			"the port to check; by default the service's first"),
		field("host", scalar(textShape, parseHTTPHost), func(h *healthDraft) *string { return &h.Host },
			"the Host header and TLS server name"),
		field("status", count(100, 599), func(h *healthDraft) *int { return &h.Status },
			"the HTTP status to expect; by default any from 200 to 399"),
		field("body", scalar(textShape, parseBody), func(h *healthDraft) *string { return &h.Body },
			"text that the response must contain"),
		field("interval", duration(10*time.Millisecond, time.Hour), func(h *healthDraft) *time.Duration { return &h.Interval },
			"the time between checks").or(site.DefaultHealthInterval.String()),
		field("timeout", duration(time.Millisecond, time.Hour), func(h *healthDraft) *time.Duration { return &h.Timeout },
			"how long a check may take; by default 1s, or the interval if that is shorter"),
		field("rise", count(1, 100), func(h *healthDraft) *int { return &h.Rise },
			"the successes in a row that bring a backend back").or("2"),
		field("fall", count(1, 100), func(h *healthDraft) *int { return &h.Fall },
			"the failures in a row that take a backend out").or("3"),
	},
	rules: healthRules,
}.kind()

var healthWordKind = choice([]string{"none", "tcp", "http", "https"})

// healthKind takes a word, or the keys that a word is short for.
var healthKind = kind[healthDraft]{
	shape{scalar: "string", choices: healthWordKind.shape.choices, keys: healthKeys.shape.keys},
	func(d *decoder, name string, n *node) (healthDraft, bool) {
		if n.form == formScalar {
			if on, err := parseBool(n.text); err == nil && !on || isNone(n.text) {
				return healthDraft{none: true}, true
			}
			word, ok := healthWordKind.read(d, name, n)
			if !ok {
				return healthDraft{none: true}, false
			}
			value := "/"
			if word == "tcp" {
				value = "true"
			}
			n = &node{form: formMapping, line: n.line, pairs: []pair{{word, n.line, defaultNode(value, n.line)}}}
		}
		h, ok := healthKeys.read(d, name, n)
		h.none = !ok
		return h, ok
	},
}

func healthRules(d *decoder, h *healthDraft, at place) {
	h.at = at
	for _, probe := range []site.Probe{site.ProbeHTTP, site.ProbeHTTPS, site.ProbeDNS, site.ProbeTCP} {
		switch {
		case !at.has(string(probe)), probe == site.ProbeTCP && !h.tcp:
		case h.Probe != "":
			d.errorf(at.of(string(probe)), "%q and %q are both set; keep one", h.Probe, probe)
		default:
			h.Probe = probe
		}
	}
	for _, name := range []string{"host", "status", "body"} {
		if at.has(name) && !at.has("http") && !at.has("https") {
			d.errorf(at.of(name), `key %q needs "http" or "https"; add one with a path, or remove the key`, name)
		}
	}
	switch {
	case !at.has("timeout"):
		h.Timeout = min(defaultHealthTimeout, h.Interval)
	case h.Interval != 0 && h.Timeout > h.Interval:
		d.errorf(at.of("timeout"), "timeout %v is longer than interval %v; shorten the one or lengthen the other", h.Timeout, h.Interval)
	}
}

// finish returns the checks of a service, or nil for none.
func (h *healthDraft) finish(d *decoder, s *site.Frontend, written bool) *site.HealthCheck {
	if h.none || len(s.Ports) == 0 || s.Protocol == "" {
		return nil
	}
	if h.Probe == "" && !h.at.has("tcp") && (s.Protocol == site.TCP || h.Port != 0) {
		h.Probe = site.ProbeTCP
	}
	switch {
	case h.Probe == "" && !h.Tunnel:
		if written {
			d.errorf(h.at.line, `health names no check; add "dns", "http", "https", "tcp: true" or "tunnel: true", or write "health: none"`)
		}
		return nil
	case h.Probe == "" && h.Port != 0:
		d.errorf(h.at.of("port"), `health: key "port" has no use in a check of the tunnel alone; remove it`)
	case h.Probe != "" && h.Port == 0:
		h.Port = s.Ports[0].First
	}
	result := h.HealthCheck // A copy lets the tree go.
	return &result
}

var urlPathKind = scalar(textShape, func(text string) (string, error) {
	_, err := url.ParseRequestURI(text)
	switch {
	case strings.Contains(text, "://") && !strings.HasPrefix(text, "/"):
		return "", errors.New(`is a URL; give its path alone, and the rest under "host" and "port"`)
	case !strings.HasPrefix(text, "/"):
		return "", errors.New(`is not a path such as /healthz, which starts with "/"`)
	case len(text) > maxHealthText:
		return "", errors.New("is longer than 1,024 bytes")
	case err != nil || strings.ContainsFunc(text, func(r rune) bool { return r <= ' ' || r > '~' || r == '#' }):
		return "", errors.New(`holds a character that a URL cannot; write it as "%" and its code, such as %20 for a space`)
	}
	return text, nil
})

var (
	httpHost = regexp.MustCompile(`^([\w.-]{1,253}|\[[0-9A-Fa-f:.]{2,45}\])(:\d{1,5})?$`)
	dnsLabel = regexp.MustCompile(`^[\w-]{1,63}$`)
)

func parseHTTPHost(text string) (string, error) {
	if !httpHost.MatchString(text) {
		return "", errors.New("is not a host such as www.example.com or www.example.com:8080")
	}
	return text, nil
}

func parseQuery(text string) (string, error) {
	const longest = 253
	name := strings.TrimSuffix(text, ".")
	if text != "." && (len(name) > longest || slices.ContainsFunc(strings.Split(name, "."), func(l string) bool { return !dnsLabel.MatchString(l) })) {
		return "", errors.New(`is not a domain name such as example.com, or "." for the root`)
	}
	return text, nil
}

func parseBody(text string) (string, error) {
	if text == "" || len(text) > maxHealthText {
		return "", errors.New("is not a text of 1 to 1,024 bytes")
	}
	return text, nil
}
