package config

import (
	"errors"
	"net/netip"
	"os"
	"regexp"
	"slices"
	"strings"
	"time"

	"fairlead/internal/site"
)

// DefaultState is the state directory of a daemon whose file sets none.
const DefaultState = "/var/lib/fairlead"

var agentFile = object[Agent]{
	keys: []key[Agent]{
		field("name", nameKind, func(a *Agent) *string { return &a.Name },
			"the host's site-wide name; by default its host name"),
		field("roles", distinct(some("role", choice(site.Roles))), func(a *Agent) *[]site.Role { return &a.Roles },
			"the jobs that the host does").or("balancer"),
		field("interfaces", distinct(some("interface", scalar(textShape, parseInterface))), func(a *Agent) *[]string { return &a.Interfaces },
			"the network interfaces that packets arrive on").must(),
		field("addresses", perFamily("address", routableKind), func(a *Agent) *[]netip.Addr { return &a.Addresses },
			"the source addresses of tunnel packets, one per family"),
		field("state", pathKind, func(a *Agent) *string { return &a.State },
			"the directory for the agent's state").or(DefaultState),
		field("conductor", conductorKind, func(a *Agent) *string { return &a.Conductor },
			"the conductor's URL or socket"),
		field("services", pathKind, func(a *Agent) *string { return &a.Services },
			"the services file, for an agent with a conductor inside it"),
		field("token_file", tokenKind, func(a *Agent) *site.Secret { return &a.Token },
			"the file that holds the conductor's token"),
		field("tls", clientTLSKind, func(a *Agent) *ClientTLS { return &a.TLS },
			"the certificates for an https conductor"),
		field("sync_timeout", duration(0, 24*time.Hour), func(a *Agent) *time.Duration { return &a.SyncTimeout },
			"how long to wait for the conductor before announcing the stored snapshot").or("30s"),
		field("engines", distinct(some("engine", engineKind)), func(a *Agent) *[]site.Engine { return &a.Engines },
			"the engines that this host may use").or("[ipvs, xdp]"),
		field("iptables", choice([]IptablesFlavour{"auto", "legacy", "nft"}), func(a *Agent) *IptablesFlavour { return &a.Iptables },
			"the flavour of iptables").or("auto"),
		field("xdp_mode", choice([]XDPMode{"auto", "native", "generic"}), func(a *Agent) *XDPMode { return &a.XDPMode },
			"how the XDP program is attached").or("auto"),
		field("xdp_program", pathKind, func(a *Agent) *string { return &a.XDPProgram },
			"a pinned XDP program to run between the drop filter and the balancer"),
		field("repair_interval", duration(10*time.Millisecond, 24*time.Hour), func(a *Agent) *time.Duration { return &a.RepairInterval },
			"how often the kernel is compared with the snapshot").or("5s"),
		field("linger", duration(0, time.Hour), func(a *Agent) *time.Duration { return &a.Linger },
			"how long a withdrawn VIP is still forwarded").or("2s"),
		field("metrics", scalar(textShape, parseListen), func(a *Agent) *string { return &a.Metrics },
			"a TCP address for metrics, liveness and readiness, open to anyone"),
		field("grace", duration(0, time.Hour), func(a *Agent) *time.Duration { return &a.Grace },
			"how long a backend lets handshakes finish before it lists its connections").or("5s"),
		field("second_hop", boolKind, func(a *Agent) *bool { return &a.SecondHop },
			"whether a backend passes on packets of connections that it does not hold").or("true"),
		field("bgp", pointer(bgpKind), func(a *Agent) **BGP { return &a.BGP },
			"the BGP speaker that announces VIPs"),
		field("consul", agentConsulKind, func(a *Agent) *Consul { return &a.Consul },
			"the Consul that holds the site's snapshots and names its conductor"),
	},
	rules: agentRules,
}

var conductorKind = refine(scalar(textShape, parseConductor), func(d *decoder, _ string, _ *node, target string) (string, bool) {
	if strings.Contains(target, "://") {
		return target, true
	}
	return d.resolve(target), true
})

var clientTLSKind = object[ClientTLS]{
	keys: []key[ClientTLS]{
		field("ca", pemKind, func(t *ClientTLS) *string { return &t.CA }, "the authority that signed the conductor's certificate"),
		field("cert", pemKind, func(t *ClientTLS) *string { return &t.Cert }, "the agent's certificate"),
		field("key", pemKind, func(t *ClientTLS) *string { return &t.Key }, "the certificate's private key"),
	},
	rules: func(d *decoder, _ *ClientTLS, at *node) {
		if at.has("cert") != at.has("key") {
			d.errorf(at.line, `"cert" and "key" go together; set both or neither`)
		}
	},
}.kind()

// interfaceName follows the kernel, less the characters that mean something to iptables or a shell.
var interfaceName = regexp.MustCompile(`^\w[\w.-]{0,14}$`)

func parseInterface(text string) (string, error) {
	if !interfaceName.MatchString(text) {
		return "", errors.New("is not an interface's name, which has 1 to 15 letters, digits and . _ -")
	}
	return text, nil
}

func agentRules(d *decoder, a *Agent, at *node) {
	if !at.has("name") && !d.otherHost {
		var err error
		if a.Name, err = os.Hostname(); err == nil {
			err = site.CheckName(a.Name)
		}
		if err != nil {
			d.errorf(at.line, `the host name %s %v; set "name"`, quote(a.Name), err)
		}
	}
	switch {
	case at.has("conductor") && at.has("services"):
		d.errorf(max(at.find("conductor").line, at.find("services").line), `"conductor" and "services" are both set; keep one`)
	case at.has("consul") && (at.has("conductor") || at.has("services")):
		d.errorf(at.find("consul").line, `"consul" takes the place of "conductor" and "services"; keep one of the three`)
	case !at.has("conductor") && !at.has("services") && !at.has("consul"):
		d.errorf(at.line, `the agent has no source of services; set "conductor" to a URL, or "services" to a file`)
	case at.has("tls") && (a.Services != "" || a.Conductor != "") && !strings.HasPrefix(a.Conductor, "https://"):
		d.errorf(at.find("tls").line, `"tls" needs a conductor whose URL starts with https://; change that, or remove the key`)
	case (strings.Contains(a.Conductor, "://") || at.has("consul")) && !at.has("token_file") && !at.find("tls").has("cert"):
		d.warnf(max(at.find("conductor").line, at.find("consul").line), `a conductor on TCP refuses an agent with neither "token_file" nor a certificate under "tls"`)
	}
	if at.has("bgp") && len(a.Roles) > 0 && !slices.Contains(a.Roles, site.RoleBalancer) {
		d.warnf(at.find("bgp").line, `only a balancer announces VIPs; add that role, or remove "bgp"`)
	}
}

var conductorFile = object[Conductor]{
	keys: []key[Conductor]{
		field("site", nameKind, func(c *Conductor) *string { return &c.Site },
			"the site's name, which keeps the snapshots of other sites from being adopted; by default one made from its first hash key"),
		field("services", pathKind, func(c *Conductor) *string { return &c.Services },
			"the services file"),
		field("state", pathKind, func(c *Conductor) *string { return &c.State },
			"the directory for the conductor's state and socket").or(DefaultState),
		field("listen", scalar(textShape, parseListen), func(c *Conductor) *string { return &c.Listen },
			"a TCP address for the API"),
		field("token_file", tokenKind, func(c *Conductor) *site.Secret { return &c.Token },
			"the file that holds the token that TCP clients must show"),
		field("tls", serverTLSKind, func(c *Conductor) *ServerTLS { return &c.TLS },
			"the certificates for the TCP address"),
		field("agent_timeout", duration(time.Second, 24*time.Hour), func(c *Conductor) *time.Duration { return &c.AgentTimeout },
			"how long planned changes wait for a silent agent").or(defaultAgentTimeout.String()),
		field("consul", conductorConsulKind, func(c *Conductor) *Consul { return &c.Consul },
			"the Consul in which several conductors share their state"),
		field("metrics", scalar(textShape, parseListen), func(c *Conductor) *string { return &c.Metrics },
			"a TCP address for metrics, liveness and readiness, open to anyone"),
		field("advertise", scalar(textShape, parseURL), func(c *Conductor) *string { return &c.Advertise },
			"the URL by which others reach this conductor; by default from listen"),
		field("load_interval", duration(100*time.Millisecond, 24*time.Hour), func(c *Conductor) *time.Duration { return &c.Round },
			"the time between two corrections for load").or(defaultRound.String()),
		field("prometheus", pointer(prometheusKind), func(c *Conductor) **Prometheus { return &c.Prometheus },
			"where load is read from; by default the CPU use that agents report"),
		field("kubernetes", pointer(kubernetesKind), func(c *Conductor) **Kubernetes { return &c.Kubernetes },
			"the cluster whose Services the site serves"),
	},
	rules: func(d *decoder, _ *Conductor, at *node) {
		if !at.has("services") && !at.has("kubernetes") {
			d.errorf(at.line, `key "services" is missing; add it to give the services file, or set "kubernetes"`)
		}
		checksClients := at.has("token_file") || at.find("tls").has("client_ca")
		if at.has("listen") && !checksClients {
			d.errorf(at.find("listen").line, `"listen" would open the API to anyone; set "token_file", or "client_ca" under "tls"`)
		}
		if at.has("consul") && !at.has("listen") {
			d.errorf(at.find("consul").line, `"consul" needs "listen", where agents report to the active conductor`)
		}
		if at.has("tls") && !at.has("listen") {
			d.warnf(at.find("tls").line, `"tls" has no effect without "listen"`)
		}
	},
}

var serverTLSKind = object[ServerTLS]{
	keys: []key[ServerTLS]{
		field("cert", pemKind, func(t *ServerTLS) *string { return &t.Cert }, "the conductor's certificate").must(),
		field("key", pemKind, func(t *ServerTLS) *string { return &t.Key }, "the certificate's private key").must(),
		field("client_ca", pemKind, func(t *ServerTLS) *string { return &t.ClientCA }, "the authority that must have signed clients' certificates"),
	},
}.kind()
