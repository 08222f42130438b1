package config

import (
	"net/netip"

	"fairlead/internal/site"
)

// The drafts are results with the lines that site-wide rules need for their messages.
type (
	siteDraft struct {
		Services
		groups   map[string]located[[]backendDraft]
		services []serviceDraft
	}
	serviceDraft struct {
		Service
		at            place
		vips          []located[netip.Prefix]
		ports         []located[site.PortRange]
		backends      []backendDraft
		stage, health string
	}
	backendDraft struct {
		Backend
		line  int
		drain bool
	}
)

var servicesFile = object[siteDraft]{
	keys: []key[siteDraft]{
		field("services", list("service", serviceKind), func(s *siteDraft) *[]serviceDraft { return &s.services },
			"the site's services").must(),
		field("groups", named("group", backendsKind), func(s *siteDraft) *map[string]located[[]backendDraft] { return &s.groups },
			"named lists of backends that services share"),
		field("tunnel", tunnelKind, func(s *siteDraft) *site.Tunnel { return &s.Tunnel },
			"the settings of the tunnels between balancers and backends").or("{}"),
	},
	rules: siteRules,
}

var tunnelKind = object[site.Tunnel]{
	keys: []key[site.Tunnel]{
		field("sources", distinct(list("source", prefixKind)), func(t *site.Tunnel) *[]netip.Prefix { return &t.Sources },
			"the balancers that may send tunnel packets"),
		field("ports", tunnelPortsKind, func(t *site.Tunnel) *site.TunnelPorts { return &t.Ports },
			"the UDP ports of the tunnels").or("{}"),
	},
}.kind()

var tunnelPortsKind = object[site.TunnelPorts]{
	keys: []key[site.TunnelPorts]{
		field("fou4", portKind, func(p *site.TunnelPorts) *uint16 { return &p.FOU4 }, "the port of FOU with IPv4 inside").or("5555"),
		field("fou6", portKind, func(p *site.TunnelPorts) *uint16 { return &p.FOU6 }, "the port of FOU with IPv6 inside").or("5556"),
		field("gue", portKind, func(p *site.TunnelPorts) *uint16 { return &p.GUE }, "the port of GUE").or("19523"),
	},
	rules: func(d *decoder, p *site.TunnelPorts, at place) {
		differ := func(a, b string, portA, portB uint16) {
			if portA == portB && portA != 0 {
				d.errorf(max(at.of(a), at.of(b)), "%s and %s are both %d; give each a port of its own", a, b, portA)
			}
		}
		differ("fou4", "fou6", p.FOU4, p.FOU6)
		differ("fou4", "gue", p.FOU4, p.GUE)
		differ("fou6", "gue", p.FOU6, p.GUE)
	},
}.kind()

var serviceKind = keepFlawed(object[serviceDraft]{
	noun: "service",
	keys: []key[serviceDraft]{
		field("name", nameKind, func(s *serviceDraft) *string { return &s.Name },
			"the service's name").must(),
		field("addresses", some("address", withLine(vipKind)), func(s *serviceDraft) *[]located[netip.Prefix] { return &s.vips },
			"the VIPs, as addresses or prefixes").must(),
		field("protocol", choice([]site.Protocol{site.TCP, site.UDP}), func(s *serviceDraft) *site.Protocol { return &s.Protocol },
			"the transport protocol").or("tcp"),
		field("udp", choice([]site.UDPMode{site.Connected, site.Datagram}), func(s *serviceDraft) *site.UDPMode { return &s.UDP },
			"whether UDP packets form flows").or("connected"),
		field("ports", some("port", withLine(portRangeKind)), func(s *serviceDraft) *[]located[site.PortRange] { return &s.ports },
			"the ports or ranges of ports").must(),
		field("engine", engineKind, func(s *serviceDraft) *site.Engine { return &s.Engine },
			"the part of the kernel that forwards").or("ipvs"),
		field("table", choice([]site.Table{site.Maglev}, "adaptive"), func(s *serviceDraft) *site.Table { return &s.Table },
			"how buckets are given to backends").or("maglev"),
		field("encap", choice([]site.Encap{site.FOU}, "gue"), func(s *serviceDraft) *site.Encap { return &s.Encap },
			"the tunnel format").or("fou"),
		field("hash", choice([]site.Hash{site.HashFlow, site.HashSource}, "quic", "session"), func(s *serviceDraft) *site.Hash { return &s.Hash },
			"the part of a packet that chooses its bucket").or("flow"),
		field("stage", choice([]string{"live"}, "standby", "canary"), func(s *serviceDraft) *string { return &s.stage },
			"which balancers announce the VIPs").or("live"),
		field("health", healthKind, func(s *serviceDraft) *string { return &s.health },
			"how backends are checked").or("none"),
		field("backends", backendsKind, func(s *serviceDraft) *[]backendDraft { return &s.backends },
			"the servers"),
		field("group", nameKind, func(s *serviceDraft) *string { return &s.Group },
			"the group whose backends the service uses"),
		planned[serviceDraft]("buckets"),
		planned[serviceDraft]("session"),
		planned[serviceDraft]("canary"),
		planned[serviceDraft]("when_down"),
	},
	rules: serviceRules,
}.kind())

// keepFlawed lets a service with errors take part in the site-wide rules, so that one pass finds every error.
func keepFlawed(k kind[serviceDraft]) kind[serviceDraft] {
	return kind[serviceDraft]{k.shape, func(d *decoder, name string, n *node) (serviceDraft, bool) {
		s, _ := k.read(d, name, n)
		return s, n.form == formMapping
	}}
}

var healthKind = kind[string]{shape{scalar: "string", choices: []string{"none"}}, func(d *decoder, name string, n *node) (string, bool) {
	if n.form == formBlank {
		d.mismatch(name, n, "none")
		return "", false
	}
	if !isNone(n.text) {
		d.errorf(n.line, `%s other than "none" %s; write "health: none" or remove the key`, name, unsupported)
		return "", false
	}
	return "none", true
}}

var backendsKind = some("backend", object[backendDraft]{
	noun:  "backend",
	short: "address",
	keys: []key[backendDraft]{
		field("address", routableKind, func(b *backendDraft) *netip.Addr { return &b.Address },
			"the address that tunnel packets are sent to").must(),
		field("name", nameKind, func(b *backendDraft) *string { return &b.Name },
			"the backend's site-wide name; by default its address"),
		field("weight", integer[uint32](0, maxWeight), func(b *backendDraft) *uint32 { return &b.Weight },
			"its share of new connections; 0 drains it").or("1"),
		field("drain", boolKind, func(b *backendDraft) *bool { return &b.drain },
			"whether it gets no new connections").or("false"),
	},
	rules: func(_ *decoder, b *backendDraft, at place) {
		b.line = at.line
		if b.Name == "" {
			b.Name = b.Address.String()
		}
		if b.drain {
			b.Weight = 0
		}
	},
}.kind())

func serviceRules(d *decoder, s *serviceDraft, at place) {
	s.at, s.Addresses, s.Ports = at, values(s.vips), values(s.ports)
	if s.Protocol == site.TCP {
		s.UDP = ""
		if at.has("udp") {
			d.errorf(at.of("udp"), `key "udp" needs protocol "udp"; set that, or remove the key`)
		}
	}
	switch {
	case at.has("backends") && at.has("group"):
		d.errorf(at.of("group"), `"backends" and "group" are both set; keep one`)
	case !at.has("backends") && !at.has("group"):
		d.errorf(at.line, `it has no backends; add "backends" or "group"`)
	}
}
