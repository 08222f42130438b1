package config

import (
	"errors"
	"net/netip"
	"slices"
	"strings"
	"time"

	"fairlead/internal/schema"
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

var consulKeys = []schema.Key[Consul]{
	schema.Field("address", schema.Parsed(ParseConsulAddress), func(c *Consul) *string { return &c.Address },
		"the URL of a Consul agent").Required(),
	schema.Field("prefix", schema.Parsed(ParseConsulPrefix), func(c *Consul) *string { return &c.Prefix },
		"the folder of the site's keys").Or(DefaultConsulPrefix),
	schema.Field("token_file", tokenKind, func(c *Consul) *site.Secret { return &c.Token },
		"the file that holds the ACL token"),
	schema.Field("tls", clientTLSKind, func(c *Consul) *ClientTLS { return &c.TLS },
		"the certificates for an https address"),
}

var agentConsulKind = schema.Object[Consul]{Short: "address", Keys: consulKeys, Finish: consulRules}.Kind()

var conductorConsulKind = schema.Object[Consul]{
	Short: "address",
	Keys: slices.Concat(consulKeys, []schema.Key[Consul]{
		schema.Field("session_ttl", schema.Duration(time.Second, 24*time.Hour), func(c *Consul) *time.Duration { return &c.SessionTTL },
			"half of the time for which a silent conductor stays the active one").Or("10s"),
		schema.Field("catalog_grace", schema.Duration(0, time.Hour), func(c *Consul) *time.Duration { return &c.CatalogGrace },
			"how long a backend may be missing from the catalog, or unchecked, before that counts").Or("10s"),
	}),
	Finish: consulRules,
}.Kind()

func consulRules(d *schema.Decoder, c *Consul, at *schema.Node) {
	if at.Has("tls") && strings.HasPrefix(c.Address, "http://") {
		d.Errorf(at.Find("tls").KeyLine, `"tls" needs an address that starts with https://; change that, or remove the key`)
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

var catalogQueryKind = schema.Object[site.CatalogQuery]{
	Short: "service",
	Keys: []schema.Key[site.CatalogQuery]{
		schema.Field("service", nameKind, func(q *site.CatalogQuery) *string { return &q.Service }, "the service's name in Consul's catalog").Required(),
		schema.Field("tag", textKind, func(q *site.CatalogQuery) *string { return &q.Tag }, "a tag that instances must have"),
	},
}.Kind()

// ParseBackendAddress holds an address from elsewhere to the rules of the services file. The error continues a
// sentence that starts with the text.
func ParseBackendAddress(text string) (netip.Addr, error) {
	address, err := parseAddress(text, site.CheckRoutable)
	if address.IsLoopback() {
		return netip.Addr{}, errors.New("is a loopback address, which balancers cannot reach")
	}
	return address, err
}
