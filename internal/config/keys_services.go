package config

import (
	"net/netip"
	"time"

	"fairlead/internal/site"
)

// A draft is a part of the model with the keys that only a file has.
type (
	siteDraft struct {
		site.Spec
		groups map[string][]site.Backend
	}
	backendDraft struct {
		site.Backend
		drain bool
	}
)

var servicesFile = object[siteDraft]{
	keys: []key[siteDraft]{
		field("services", list("service", serviceKind), func(s *siteDraft) *[]site.Service { return &s.Services },
			"the site's services").must(),
		field("groups", named("group", backendsKind), func(s *siteDraft) *map[string][]site.Backend { return &s.groups },
			"named lists of backends that services share"),
		field("filter", list("rule", ruleKind), func(s *siteDraft) *[]site.Rule { return &s.Filter },
			"the rules of the drop filter"),
		field("tunnel", tunnelKind, func(s *siteDraft) *site.Tunnel { return &s.Tunnel },
			"the settings of the tunnels between balancers and backends").or("{}"),
	},
	rules: finishSite,
}

var tunnelKind = object[site.Tunnel]{
	keys: []key[site.Tunnel]{
		field("sources", list("source", prefixKind), func(t *site.Tunnel) *[]netip.Prefix { return &t.Sources },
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
}.kind()

var serviceKind = object[site.Service]{
	noun: "service",
	keys: []key[site.Service]{
		field("name", nameKind, func(s *site.Service) *string { return &s.Name },
			"the service's name").must(),
		field("addresses", some("address", prefixKind), func(s *site.Service) *[]netip.Prefix { return &s.Addresses },
			"the VIPs, as addresses or prefixes").must(),
		field("protocol", choice(site.Protocols), func(s *site.Service) *site.Protocol { return &s.Protocol },
			"the transport protocol").or("tcp"),
		field("udp", choice(site.UDPModes), func(s *site.Service) *site.UDPMode { return &s.UDP },
			"whether UDP packets form flows").or("connected"),
		field("ports", some("port", portRangeKind), func(s *site.Service) *[]site.PortRange { return &s.Ports },
			"the ports or ranges of ports").must(),
		field("engine", engineKind, func(s *site.Service) *site.Engine { return &s.Engine },
			"the part of the kernel that forwards").or("ipvs"),
		field("table", choice(site.Tables), func(s *site.Service) *site.Table { return &s.Table },
			"how buckets are given to backends").or("maglev"),
		field("buckets", integer(1, site.MaxBuckets), func(s *site.Service) *int { return &s.Buckets },
			"the size of an adaptive table, a power of two").or("65536"),
		field("encap", choice(site.Encaps), func(s *site.Service) *site.Encap { return &s.Encap },
			"the tunnel format; by default fou for maglev and gue for adaptive"),
		field("hash", choice(site.Hashes), func(s *site.Service) *site.Hash { return &s.Hash },
			"the part of a packet that chooses its bucket").or("flow"),
		field("session", sessionKind, func(s *site.Service) *site.Session { return &s.Session },
			"the bytes of a UDP payload that name its session"),
		field("clients", some("client", prefixKind), func(s *site.Service) *[]netip.Prefix { return &s.Clients },
			"the only sources whose packets are forwarded"),
		field("stage", choice(site.Stages), func(s *site.Service) *site.Stage { return &s.Stage },
			"which balancers announce the VIPs").or("live"),
		field("canary", some("balancer", nameKind), func(s *site.Service) *[]string { return &s.Canary },
			"the balancers that announce the VIPs at stage canary"),
		field("when_down", choice(site.WhenDowns), func(s *site.Service) *site.WhenDown { return &s.WhenDown },
			"what becomes of the routes while no backend is healthy").or("keep"),
		field("fixed_shares", boolKind, func(s *site.Service) *bool { return &s.FixedShares },
			"whether an adaptive table keeps to the weights whatever the load").or("false"),
		field("drain_deadline", lasting(site.DrainDeadlines), func(s *site.Service) *time.Duration { return &s.DrainDeadline },
			"how long a drain waits for old connections").or("1h"),
		field("health", healthKind, func(s *site.Service) **site.HealthCheck { return &s.Health },
			"how backends are checked").or("{}"),
		field("backends", backendsKind, func(s *site.Service) *[]site.Backend { return &s.Backends },
			"the servers"),
		field("group", nameKind, func(s *site.Service) *string { return &s.Group },
			"the group whose backends the service uses"),
		field("consul", catalogQueryKind, func(s *site.Service) *site.CatalogQuery { return &s.Consul },
			"the service in Consul's catalog whose instances are the backends"),
	},
	rules: finishService,
}.kind()

var sessionKind = object[site.Session]{
	keys: []key[site.Session]{
		field("offset", within(site.SessionOffsets), func(s *site.Session) *uint16 { return &s.Offset },
			"where the session's bytes start in the UDP payload").must(),
		field("length", within(site.SessionLengths), func(s *site.Session) *uint8 { return &s.Length },
			"the number of bytes").must(),
	},
}.kind()

var backendKind = object[backendDraft]{
	noun:  "backend",
	short: "address",
	keys: []key[backendDraft]{
		field("address", routableKind, func(b *backendDraft) *netip.Addr { return &b.Address },
			"the address that tunnel packets are sent to").must(),
		field("name", nameKind, func(b *backendDraft) *string { return &b.Name },
			"the backend's site-wide name; by default its address"),
		field("weight", within(site.Weights), func(b *backendDraft) *uint32 { return &b.Weight },
			"its share of new connections; 0 drains it").or("1"),
		field("drain", boolKind, func(b *backendDraft) *bool { return &b.drain },
			"whether it gets no new connections").or("false"),
	},
}.kind()

var backendsKind = some("backend", convert(backendKind, func(b backendDraft) site.Backend {
	if b.Name == "" {
		b.Name = b.Address.String()
	}
	if b.drain {
		b.Weight = 0
	}
	return b.Backend
}))

// finishService fills in the defaults that depend on other keys, and checks that the backends are given in one way.
func finishService(d *decoder, s *site.Service, at *node) {
	if s.Protocol == site.TCP && !at.has("udp") {
		s.UDP = ""
	}
	if s.Table == site.Maglev && !at.has("buckets") {
		s.Buckets = 0
	}
	if !at.has("encap") {
		s.Encap = site.FOU
		if s.Table == site.Adaptive {
			s.Encap = site.GUE
		}
	}
	finishHealth(s, at.find("health"))
	switch {
	case at.has("backends") && at.has("group"):
		d.errorf(at.find("group").line, `"backends" and "group" are both set; keep one`)
		s.Group = ""
	case at.has("consul") && (at.has("backends") || at.has("group")):
		d.errorf(at.find("consul").line, `"consul" takes the place of "backends" and "group"; keep one of the three`)
	case !at.has("backends") && !at.has("group") && !at.has("consul"):
		d.errorf(at.line, `it has no backends; add "backends" or "group"`)
	}
}
