package doctor

import (
	"fmt"
	"net/netip"
	"slices"

	"fairlead/internal/api"
	"fairlead/internal/config"
	"fairlead/internal/report"
	"fairlead/internal/site"
)

const seeLog = "the message names the cause; `journalctl -u fairlead-%s` has more"

func judgeSite(f *facts) []Finding {
	c, s := check{name: "site"}, &f.site
	if s.conductorErr != nil {
		c.add(Failure, s.conductorErr.Error(), `start the conductor, and check "conductor" or "consul", "token_file" and "tls" in the agent file`)
	}
	if s.fileErr != nil {
		c.add(Failure, s.fileErr.Error(), "correct the services file until `fairlead check` passes")
	}
	if s.services == nil {
		c.add(Unknown, "the services are not known, so tunnels are not checked", "run doctor again once the conductor answers")
		return c.findings
	}
	c.ok(fmt.Sprintf("services: %d, from %s", len(s.services.Services), s.from))
	if len(s.services.Tunnel.Sources) == 0 {
		c.add(Warning, "tunnel.sources is empty, so whoever reaches a backend's tunnel ports can forge clients' packets",
			"set tunnel.sources to the balancers' networks in the services file")
	}
	return c.findings
}

// judgeIdentity says whether the services know a backend as it knows itself.
func judgeIdentity(f *facts) []Finding {
	if !f.is(site.RoleBackend) || f.site.services == nil {
		return nil
	}
	c, name := check{name: "name"}, f.agent.Name
	var named []netip.Addr
	var here string
	for _, svc := range f.site.services.Services {
		for _, b := range svc.Backends {
			local := slices.Contains(f.network.addresses, b.Address)
			switch {
			case b.Name == name && local:
				return c.or(fmt.Sprintf("this host is backend %s, at %s", name, b.Address))
			case b.Name == name:
				named = append(named, b.Address)
			case local:
				here = b.Name
			}
		}
	}
	switch {
	case named != nil:
		c.add(Failure, fmt.Sprintf("backend %s is at %s, which is no address of this host", name, named[0]), "correct its address in the services file, or this agent's name")
	case here != "":
		c.add(Failure, fmt.Sprintf("the services know this host as %s, and its agent is named %s", here, name), "set `name: "+here+"` in the agent file")
	default:
		c.add(Warning, "no service has a backend named "+name, "add it to a service, if this host is to get traffic")
	}
	return c.findings
}

// running adds a finding if this host's daemon does not answer, and reports whether it does.
func (c *check) running(s *siteFacts) bool {
	switch {
	case s.closed():
		c.add(Unknown, "its socket is closed to this user", asRoot)
	case s.statusErr != nil:
		c.add(Warning, "the "+c.name+" does not answer on its socket", "run `systemctl enable --now fairlead-"+c.name+"`")
	}
	return s.statusErr == nil
}

// report returns the running agent's last report, or nil.
func (f *facts) report() *report.Report {
	agents := f.site.status.Agents
	if i := slices.IndexFunc(agents, func(a api.AgentStatus) bool { return a.Name == f.agent.Name && !a.Silent && a.Version != "" }); i >= 0 {
		return &agents[i].Report
	}
	return nil
}

func judgeAgent(f *facts) []Finding {
	c := check{name: "agent"}
	if !c.running(&f.site) {
		return c.findings
	}
	r, remedy := f.report(), fmt.Sprintf(seeLog, "agent")
	if r == nil {
		c.add(Unknown, "the agent runs, but has not reported as "+f.agent.Name, "run doctor again in a few seconds; a new name needs a restart")
		return c.findings
	}
	if r.Diverged != "" {
		c.add(Failure, "the kernel differs from the snapshot: "+r.Diverged, remedy)
	}
	for _, svc := range r.Services {
		if svc.Error != "" {
			c.add(Failure, "service "+svc.Name+" is not forwarded: "+svc.Error, remedy)
		}
	}
	for _, problem := range r.Problems {
		c.add(Warning, problem, remedy)
	}
	return c.or(fmt.Sprintf("version %s runs, with snapshot %d", r.Version, r.Applied.Sequence))
}

func judgeBGP(f *facts) []Finding {
	c := check{name: "bgp"}
	r := f.report()
	switch {
	case !f.is(site.RoleBalancer):
		return nil
	case f.agent.BGP == nil:
		c.add(Warning, "this balancer announces nothing", `add "bgp" to the agent file, unless routers have static routes to it`)
		return c.findings
	case r == nil || len(r.Peers) == 0:
		c.add(Unknown, "the agent reports no session", "run doctor again once the agent runs and has a snapshot")
		return c.findings
	}
	level := Failure
	if slices.ContainsFunc(r.Peers, func(p report.Peer) bool { return p.State == report.PeerEstablished }) {
		level = Warning
	}
	for _, p := range r.Peers {
		message := fmt.Sprintf("the session with %s is %s", p.Name(), p.State)
		if p.Problem != "" {
			message += ": " + p.Problem
		}
		switch {
		case p.State != report.PeerEstablished:
			c.add(level, message, "see that the router takes this host as a neighbour, with the same AS numbers and password; docs/bgp.md has samples")
		case p.Problem != "":
			c.add(Warning, message, "compare the router's settings for this host with the samples in docs/bgp.md")
		case p.BFD != "":
			c.ok(fmt.Sprintf("%s; routes: %d; BFD is %s", message, p.Advertised, p.BFD))
		default:
			c.ok(fmt.Sprintf("%s; routes: %d", message, p.Advertised))
		}
	}
	return c.findings
}

func judgeListener(f *facts) []Finding {
	c, cfg := check{name: "listen"}, f.conductor
	if cfg.Listen == "" {
		return c.or("only agents on this host can reach the conductor")
	}
	listen, _ := netip.ParseAddrPort(cfg.Listen) // ":7470" names no address.
	address := listen.Addr().WithZone("")
	if address.IsValid() && !address.IsUnspecified() && !address.IsLoopback() && !slices.Contains(f.network.addresses, address) {
		c.add(Failure, fmt.Sprintf("%s is no address of this host", address), `correct "listen" in the conductor file`)
	}
	if cfg.TLS == (config.ServerTLS{}) && !address.IsLoopback() {
		c.add(Warning, "the token and the hash key cross the network in the clear", `set "tls" in the conductor file; see docs/security.md`)
	}
	return c.or("the API is on " + cfg.Listen)
}

func judgeConductor(f *facts) []Finding {
	c, status := check{name: "conductor"}, &f.site.status
	if !c.running(&f.site) {
		return c.findings
	}
	for _, warning := range status.Warnings {
		c.add(Warning, warning, fmt.Sprintf(seeLog, "conductor"))
	}
	for _, svc := range status.Services {
		if svc.Dark {
			c.add(Failure, "service "+svc.Name+" has no healthy backend",
				"see the causes in `fairlead status`; checks come from this host, to each backend's own address")
		}
	}
	return c.or(fmt.Sprintf("it runs, with snapshot %d; agents: %d", status.Snapshot.Sequence, len(status.Agents)))
}
