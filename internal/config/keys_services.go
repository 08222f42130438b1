package config

import (
	"math/bits"
	"net/netip"
	"time"

	"fairlead/internal/site"
)

// The drafts are results with the lines that site-wide rules need for their messages.
type (
	siteDraft struct {
		site.Spec
		groups   map[string]located[[]backendDraft]
		services []serviceDraft
	}
	serviceDraft struct {
		site.Service
		at       place
		vips     []located[netip.Prefix]
		ports    []located[site.PortRange]
		backends []backendDraft
		health   healthDraft
	}
	backendDraft struct {
		site.Backend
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
		field("filter", filterKind, func(s *siteDraft) *[]site.Rule { return &s.Filter },
			"the rules of the drop filter"),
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
		field("table", choice([]site.Table{site.Maglev, site.Adaptive}), func(s *serviceDraft) *site.Table { return &s.Table },
			"how buckets are given to backends").or("maglev"),
		field("buckets", bucketsKind, func(s *serviceDraft) *int { return &s.Buckets },
			"the size of an adaptive table, a power of two").or("65536"),
		field("encap", choice([]site.Encap{site.FOU, site.GUE}), func(s *serviceDraft) *site.Encap { return &s.Encap },
			"the tunnel format; by default fou for maglev and gue for adaptive"),
		field("hash", choice([]site.Hash{site.HashFlow, site.HashSource, site.HashQUIC, site.HashSession}), func(s *serviceDraft) *site.Hash { return &s.Hash },
			"the part of a packet that chooses its bucket").or("flow"),
		field("session", sessionKind, func(s *serviceDraft) *site.Session { return &s.Session },
			"the bytes of a UDP payload that name its session"),
		field("clients", distinct(some("client", prefixKind)), func(s *serviceDraft) *[]netip.Prefix { return &s.Clients },
			"the only sources whose packets are forwarded"),
		field("stage", choice([]site.Stage{site.Standby, site.Canary, site.Live}), func(s *serviceDraft) *site.Stage { return &s.Stage },
			"which balancers announce the VIPs").or("live"),
		field("canary", distinct(some("balancer", nameKind)), func(s *serviceDraft) *[]string { return &s.Canary },
			"the balancers that announce the VIPs at stage canary"),
		field("when_down", choice([]site.WhenDown{site.Keep, site.Withdraw}), func(s *serviceDraft) *site.WhenDown { return &s.WhenDown },
			"what becomes of the routes while no backend is healthy").or("keep"),
		field("fixed_shares", boolKind, func(s *serviceDraft) *bool { return &s.FixedShares },
			"whether an adaptive table keeps to the weights whatever the load").or("false"),
		field("drain_deadline", duration(time.Second, 365*24*time.Hour), func(s *serviceDraft) *time.Duration { return &s.DrainDeadline },
			"how long a drain waits for old connections").or("1h"),
		field("health", healthKind, func(s *serviceDraft) *healthDraft { return &s.health },
			"how backends are checked").or("{}"),
		field("backends", backendsKind, func(s *serviceDraft) *[]backendDraft { return &s.backends },
			"the servers"),
		field("group", nameKind, func(s *serviceDraft) *string { return &s.Group },
			"the group whose backends the service uses"),
		field("consul", catalogQueryKind, func(s *serviceDraft) *site.CatalogQuery { return &s.Consul },
			"the service in Consul's catalog whose instances are the backends"),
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

var bucketsKind = refine(count(1, site.MaxBuckets), func(d *decoder, name string, line, n int) (int, bool) {
	if n&(n-1) != 0 {
		above := 1 << bits.Len(uint(n))
		d.errorf(line, "%s %d is not a power of two; use %d or %d", name, n, above/2, above)
		return 0, false
	}
	return n, true
})

var sessionKind = object[site.Session]{
	keys: []key[site.Session]{
		field("offset", integer[uint16](0, maxSessionOffset), func(s *site.Session) *uint16 { return &s.Offset },
			"where the session's bytes start in the UDP payload").must(),
		field("length", integer[uint8](1, site.MaxSessionLength), func(s *site.Session) *uint8 { return &s.Length },
			"the number of bytes").must(),
	},
}.kind()

var backendsKind = some("backend", object[backendDraft]{
	noun:  "backend",
	short: "address",
	keys: []key[backendDraft]{
		field("address", routableKind, func(b *backendDraft) *netip.Addr { return &b.Address },
			"the address that tunnel packets are sent to").must(),
		field("name", nameKind, func(b *backendDraft) *string { return &b.Name },
			"the backend's site-wide name; by default its address"),
		field("weight", integer[uint32](0, MaxWeight), func(b *backendDraft) *uint32 { return &b.Weight },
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
	tableRules(d, s, at)
	hashRules(d, s, at)
	if s.Stage == site.Canary && !at.has("canary") {
		d.errorf(at.of("stage"), `stage "canary" needs the balancers that announce it; list them under "canary"`)
	}
	s.Health = s.health.finish(d, &s.Frontend, at.get("health") != nil && at.get("health").form == formMapping)
	switch {
	case at.has("backends") && at.has("group"):
		d.errorf(at.of("group"), `"backends" and "group" are both set; keep one`)
	case at.has("consul") && (at.has("backends") || at.has("group")):
		d.errorf(at.of("consul"), `"consul" takes the place of "backends" and "group"; keep one of the three`)
	case !at.has("backends") && !at.has("group") && !at.has("consul"):
		d.errorf(at.line, `it has no backends; add "backends" or "group"`)
	}
}

func tableRules(d *decoder, s *serviceDraft, at place) {
	switch {
	case s.Engine == site.IPVS && s.Table == site.Adaptive:
		d.errorf(at.of("table"), `table "adaptive" needs engine "xdp"; IPVS can only run "maglev"`)
	case s.Engine == site.IPVS && s.Encap == site.GUE:
		d.errorf(at.of("encap"), `encap "gue" needs engine "xdp"; IPVS can only send "fou"`)
	}
	if s.Table == site.Maglev {
		s.Buckets = 0
		if at.has("buckets") {
			d.errorf(at.of("buckets"), `key "buckets" needs table "adaptive"; a maglev table's size is fixed, so set that or remove the key`)
		}
	}
	if !at.has("encap") {
		s.Encap = site.FOU
		if s.Table == site.Adaptive {
			s.Encap = site.GUE
		}
	}
}

func hashRules(d *decoder, s *serviceDraft, at place) {
	readsPayload := s.Hash == site.HashQUIC || s.Hash == site.HashSession
	switch {
	case readsPayload && s.Protocol == site.TCP:
		d.errorf(at.of("hash"), `hash %q needs protocol "udp"; for TCP use "flow" or "source"`, s.Hash)
	case readsPayload && s.Table == site.Maglev:
		d.errorf(at.of("hash"), `hash %q needs table "adaptive" on engine "xdp"; a maglev table can only hash "flow" or "source"`, s.Hash)
	case s.Hash == site.HashSession && !at.has("session"):
		d.errorf(at.of("hash"), `hash "session" needs the bytes to hash; add "session: {offset: N, length: N}"`)
	case s.Hash != site.HashSession && s.Hash != "" && at.has("session"):
		d.errorf(at.of("session"), `key "session" needs hash "session"; set that, or remove the key`)
	}
}
