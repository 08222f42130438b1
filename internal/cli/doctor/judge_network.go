package doctor

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"fairlead/internal/site"
	"fairlead/internal/table"
)

// ourXDP begins the name of every agent's XDP program.
const ourXDP = "fl_xdp_"

// found returns the agent's interfaces that exist.
func (n *networkFacts) found() []linkFacts {
	return slices.DeleteFunc(slices.Clone(n.links), func(l linkFacts) bool { return !l.found })
}

func judgeInterfaces(f *facts) []Finding {
	c := check{name: "interfaces"}
	for _, l := range f.network.links {
		switch {
		case !l.found:
			c.add(Failure, l.name+" does not exist", `put a name from `+"`ip link`"+` in "interfaces"`)
		case !l.ethernet && (f.wants(site.XDP) || f.is(site.RoleBackend)):
			c.add(Failure, l.name+" is not Ethernet, which XDP and the redirector need", `list only Ethernet interfaces in "interfaces"`)
		case l.master != "":
			c.add(Failure, l.name+" is a port of "+l.master, "list "+l.master+` in "interfaces" instead`)
		case !l.up:
			c.add(Failure, l.name+" is down", "run `ip link set "+l.name+" up`, and check its cable")
		}
	}
	for _, address := range f.agent.Addresses {
		if !slices.Contains(f.network.addresses, address) {
			c.add(Failure, fmt.Sprintf("%s is no address of this host", address), `correct "addresses" in the agent file, or leave it out`)
		}
	}
	return c.or("up: " + strings.Join(f.agent.Interfaces, ", "))
}

func judgeXDPMode(f *facts) []Finding {
	if !f.wants(site.XDP) {
		return nil
	}
	c := check{name: "xdp-mode"}
	const layouts = "use a driver that has XDP, or for a VLAN list its parent; see docs/xdp.md"
	for _, l := range f.network.found() {
		switch x := l.xdp; {
		case x.attached && x.program == "" && !f.kernel.privileged:
			c.add(Unknown, l.name+" has an XDP program whose name cannot be read", asRoot)
		case x.attached && !strings.HasPrefix(x.program, ourXDP):
			c.add(Failure, fmt.Sprintf("%s runs XDP program %q, which is not Fairlead's", l.name, x.program),
				"detach it with whatever attached it, and chain it with `xdp_program` if you need it")
		case x.attached && !x.generic:
			c.ok(l.name + " runs XDP in its driver")
		case f.agent.XDPMode == "generic":
			c.add(Warning, l.name+" is set to generic XDP, which is several times slower", "remove `xdp_mode: generic`, then run `fairlead cleanup` on the drained host")
		case x.attached:
			c.add(Warning, l.name+" runs generic XDP, which is several times slower", "set `xdp_mode: native` to try again and see the driver's reason; "+layouts)
		case x.native == nil:
			c.add(Unknown, "this kernel does not tell whether the driver of "+l.name+" has XDP", "run doctor again once the agent forwards")
		case *x.native:
			c.ok("the driver of " + l.name + " has XDP")
		case f.agent.XDPMode == "native":
			c.add(Failure, "the driver of "+l.name+" has no XDP, and the agent is set to native", "set `xdp_mode: auto`, or "+layouts)
		default:
			c.add(Warning, "the driver of "+l.name+" has no XDP, and generic mode is several times slower", layouts)
		}
	}
	return c.findings
}

func judgeOffloads(f *facts) []Finding {
	c := check{name: "offloads"}
	for _, l := range f.network.found() {
		if l.offloads == nil {
			c.add(Unknown, "those of "+l.name+" cannot be read", "see `ethtool -k "+l.name+"`")
		}
		if f.is(site.RoleBalancer) && l.offloads["rx-lro"] {
			c.add(Failure, l.name+" merges packets by LRO, and such packets cannot be forwarded", "run `ethtool -K "+l.name+" lro off`")
		}
		for _, offload := range []string{"rx-udp-gro-forwarding", "rx-gro-list"} {
			if f.is(site.RoleBackend) && l.offloads[offload] {
				c.add(Failure, l.name+" joins tunnel packets by "+offload+", and the redirector drops those", "run `ethtool -K "+l.name+" "+offload+" off`")
			}
		}
	}
	return c.or("none is in the way")
}

// judgeReversePath takes clients to be wherever the default route leads. XDP forwards before the filter.
func judgeReversePath(f *facts) []Finding {
	if !f.wants(site.IPVS) && !f.is(site.RoleBackend) {
		return nil
	}
	const strict = 1
	c, defaults := check{name: "rp-filter"}, f.network.defaultLinks
	for _, l := range f.network.found() {
		key := "net/ipv4/conf/" + l.name + "/rp_filter"
		switch {
		case l.rpFilter > 0 && len(defaults) == 0:
			c.add(Warning, l.name+" drops the packets of clients that the host has no route to, and it has no IPv4 default route",
				"add a default route, or run `sysctl -w net/ipv4/conf/all/rp_filter=0 "+key+"=0`")
		case l.rpFilter == strict && !slices.Contains(defaults, l.name):
			c.add(Warning, l.name+" is strict, and drops the packets of clients that are reached by the default route on "+defaults[0],
				"run `sysctl -w "+key+"=2`")
		}
	}
	return c.or("clients' packets pass the reverse-path filter")
}

// judgeAliases looks for others' routes and IPVS services where ours go. XDP uses neither.
func judgeAliases(f *facts) []Finding {
	if !f.wants(site.IPVS) {
		return nil
	}
	c := check{name: "aliases"}
	var backends []netip.Addr
	for _, svc := range f.services(func(*site.Service) bool { return true }) {
		for _, b := range svc.Backends {
			backends = append(backends, b.Address)
		}
	}
	aliases := table.Aliases(backends)
	for _, r := range f.network.aliasRoutes {
		i := slices.IndexFunc(backends, func(b netip.Addr) bool { return r.to.Contains(aliases[b]) || r.to.Contains(table.Alias6(aliases[b])) })
		const remedy = "renumber what uses that range, or run this host's services on XDP"
		// Our routes are the main table's, and win there over any that is wider.
		if i >= 0 && (r.table == unix.RT_TABLE_LOCAL || r.to.IsSingleIP()) {
			c.add(Failure, fmt.Sprintf("%s in routing table %d takes the alias of backend %s", r.to, r.table, backends[i]), remedy)
		} else {
			c.add(Warning, fmt.Sprintf("%s in routing table %d lies among the aliases of backends, and may clash with one", r.to, r.table), remedy)
		}
	}
	for _, foreign := range f.network.foreignIPVS {
		clashing := f.services(func(svc *site.Service) bool {
			return f.engineOf(svc) == site.IPVS && covers(svc.Addresses, foreign.Address.Addr())
		})
		if clashing != nil {
			c.add(Failure, fmt.Sprintf("someone else's IPVS service on %s has a VIP of %s", foreign.Address, serviceNames(clashing)),
				"remove it with `ipvsadm -D`, and from whatever made it")
		}
	}
	if f.network.kubeIPVS {
		c.add(Failure, "kube-proxy runs in IPVS mode here, and deletes services that are not its own", "set `engines: [xdp]`")
	}
	return c.or("no one else's route or IPVS service is in the way")
}
