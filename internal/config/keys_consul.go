package config

import (
	"errors"
	"net/netip"
	"slices"
	"strings"
	"time"

	"fairlead/internal/site"
)

// DefaultConsulPrefix is where a site that sets no prefix keeps its keys.
const DefaultConsulPrefix = "fairlead"

// Consul says how to reach a site's store. Its zero value, which has no Address, stands for a site without Consul.
type Consul struct {
	// Address is an http or https URL.
	Address string
	Prefix  string
	Token   site.Secret
	TLS     ClientTLS

	// The rest is set for conductors alone.

	// SessionTTL is half of the time for which a silent conductor stays the active one.
	SessionTTL time.Duration
	// CatalogGrace is how long the catalog must keep to news that the restart of a Consul agent could explain.
	CatalogGrace time.Duration
}

var consulKeys = []key[Consul]{
	field("address", scalar(textShape, ParseConsulAddress), func(c *Consul) *string { return &c.Address },
		"the URL of a Consul agent").must(),
	field("prefix", scalar(textShape, ParseConsulPrefix), func(c *Consul) *string { return &c.Prefix },
		"the folder of the site's keys").or(DefaultConsulPrefix),
	field("token_file", tokenKind, func(c *Consul) *site.Secret { return &c.Token },
		"the file that holds the ACL token"),
	field("tls", clientTLSKind, func(c *Consul) *ClientTLS { return &c.TLS },
		"the certificates for an https address"),
}

var agentConsulKind = object[Consul]{short: "address", keys: consulKeys, rules: consulRules}.kind()

var conductorConsulKind = object[Consul]{
	short: "address",
	keys: slices.Concat(consulKeys, []key[Consul]{
		field("session_ttl", duration(time.Second, 24*time.Hour), func(c *Consul) *time.Duration { return &c.SessionTTL },
			"half of the time for which a silent conductor stays the active one").or("10s"),
		field("catalog_grace", duration(0, time.Hour), func(c *Consul) *time.Duration { return &c.CatalogGrace },
			"how long a backend may be missing from the catalog, or unchecked, before that counts").or("10s"),
	}),
	rules: consulRules,
}.kind()

func consulRules(d *decoder, c *Consul, at *node) {
	if at.has("tls") && strings.HasPrefix(c.Address, "http://") {
		d.errorf(at.find("tls").line, `"tls" needs an address that starts with https://; change that, or remove the key`)
	}
}

// ParseConsulAddress takes a URL, or HOST:PORT as Consul's own tools do. The error continues a sentence that
// starts with the text.
func ParseConsulAddress(text string) (string, error) {
	if !strings.Contains(text, "://") {
		if _, err := parseListen(text); err == nil {
			text = "http://" + text
		}
	}
	address, err := parseConductor(text)
	if err != nil || !strings.HasPrefix(address, "http://") && !strings.HasPrefix(address, "https://") {
		return "", errors.New("is not a plain URL such as http://127.0.0.1:8500 or https://[2001:db8::1]:8501")
	}
	return address, nil
}

// ParseConsulPrefix drops the slashes around a prefix. The error continues a sentence that starts with the text.
func ParseConsulPrefix(text string) (string, error) {
	text = strings.Trim(text, "/")
	return text, site.CheckName(text)
}

var catalogQueryKind = object[site.CatalogQuery]{
	short: "service",
	keys: []key[site.CatalogQuery]{
		field("service", nameKind, func(q *site.CatalogQuery) *string { return &q.Service }, "the service's name in Consul's catalog").must(),
		field("tag", textKind, func(q *site.CatalogQuery) *string { return &q.Tag }, "a tag that instances must have"),
	},
}.kind()

// ParseBackendAddress holds an address from elsewhere to the rules of the services file. The error continues a
// sentence that starts with the text.
func ParseBackendAddress(text string) (netip.Addr, error) {
	prefix, err := parsePrefix(text)
	switch {
	case err != nil:
		return netip.Addr{}, err
	case !prefix.IsSingleIP():
		return netip.Addr{}, errors.New("is a prefix")
	case prefix.Addr().IsLoopback():
		return netip.Addr{}, errors.New("is a loopback address, which balancers cannot reach")
	}
	return prefix.Addr(), site.CheckRoutable(prefix)
}
