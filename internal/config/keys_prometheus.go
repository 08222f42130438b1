package config

import (
	"errors"
	"net/url"
	"strings"

	"fairlead/internal/site"
)

// Prometheus says how to read the backends' load.
type Prometheus struct {
	URL, Query string
	// Label holds a backend's name or address.
	Label string
	Token site.Secret
}

var prometheusKind = object[Prometheus]{
	keys: []key[Prometheus]{
		field("url", scalar(textShape, parseURL), func(p *Prometheus) *string { return &p.URL },
			"the server's address").must(),
		field("query", textKind, func(p *Prometheus) *string { return &p.Query },
			"a PromQL expression with one sample per backend").must(),
		field("label", textKind, func(p *Prometheus) *string { return &p.Label },
			"the label that holds a backend's name or address").or("instance"),
		field("token_file", tokenKind, func(p *Prometheus) *site.Secret { return &p.Token },
			"the file that holds a bearer token"),
	},
}.kind()

func parseURL(text string) (string, error) {
	if u, err := url.Parse(text); err != nil || (u.Scheme != "http" && u.Scheme != "https") || u.Host == "" {
		return "", errors.New("is not an http or https URL")
	}
	return text, nil
}

func parseNonEmpty(text string) (string, error) {
	if text = strings.TrimSpace(text); text == "" {
		return "", errors.New("is empty")
	}
	return text, nil
}
