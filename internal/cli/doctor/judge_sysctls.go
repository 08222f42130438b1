package doctor

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"fairlead/internal/host/localvip"
	"fairlead/internal/host/sysctl"
	"fairlead/internal/site"
)

// receives reports whether this host is one of a service's backends.
func (f *facts) receives(svc *site.Service) bool {
	return f.is(site.RoleBackend) && slices.ContainsFunc(svc.Backends, func(b site.Backend) bool { return b.Name == f.agent.Name })
}

// holdsVIP reports whether the host makes a VIP of this family local.
func (f *facts) holdsVIP(family func(netip.Addr) bool) bool {
	return f.services(func(svc *site.Service) bool {
		return (f.receives(svc) || f.is(site.RoleBalancer) && f.engineOf(svc) == site.IPVS) &&
			slices.ContainsFunc(svc.Addresses, func(p netip.Prefix) bool { return family(p.Addr()) })
	}) != nil
}

func dotted(key string) string { return strings.ReplaceAll(key, "/", ".") }

func judgeSysctls(f *facts) []Finding {
	c, s := check{name: "sysctls"}, &f.sysctls
	var wanted []sysctl.Setting
	if f.wants(site.IPVS) {
		wanted = sysctl.IPVS()
	}
	if f.holdsVIP(netip.Addr.Is4) || f.site.services == nil && (f.wants(site.IPVS) || f.is(site.RoleBackend)) {
		wanted = append(wanted, localvip.ARPSettings()...)
	}
	var changes []string
	for _, setting := range wanted {
		if have, found := s.values[setting.Key]; !found || !setting.SatisfiedBy(have) {
			changes = append(changes, fmt.Sprintf("%s=%d", dotted(setting.Key), setting.Value))
		}
	}
	list := strings.Join(changes, " ")
	switch {
	case changes == nil:
	case s.readOnly:
		c.add(Failure, "/proc/sys is read-only, so the agent cannot change it", "run `sysctl -w "+list+"` on the host, or make /proc/sys/net writable")
	case f.site.statusErr == nil && f.site.services != nil:
		c.add(Warning, "the agent runs, yet these do not hold: "+list, "stop whatever changes them; the agent sets them at each repair pass")
	default:
		c.ok("the agent will set " + list)
	}

	if jit, found := s.values[keyJIT]; found && jit == 0 && (f.wants(site.XDP) || f.is(site.RoleBackend)) {
		c.add(Warning, "BPF programs are interpreted, which is slow", "run `sysctl -w "+dotted(keyJIT)+"=1`")
	}
	if off, found := s.values[keyDisableIPv6]; (!found || off != 0) && f.holdsVIP(netip.Addr.Is6) {
		c.add(Failure, "IPv6 is off on lo, which has to hold IPv6 VIPs", "run `sysctl -w "+dotted(keyDisableIPv6)+"=0`, and boot without ipv6.disable")
	}
	if f.is(site.RoleBackend) && f.site.services != nil {
		if ports := s.ephemeral(f.site.services.Tunnel.Ports); ports != "" {
			c.add(Warning, "the host's own UDP clients may be given tunnel port "+ports+", and would lose their replies",
				"add "+ports+" to net.ipv4.ip_local_reserved_ports")
		}
	}
	return c.or("all are as the agent needs them")
}

// ephemeral lists the tunnel ports that the kernel may give to any socket.
func (s *sysctlFacts) ephemeral(ports site.TunnelPorts) string {
	inRange := func(text, separator string, port uint16) bool {
		var r site.PortRange
		if n, _ := fmt.Sscanf(text, "%d"+separator+"%d", &r.First, &r.Last); n == 1 {
			r.Last = r.First
		}
		return r.Contains(port)
	}
	var found []string
	for _, port := range []uint16{ports.FOU4, ports.FOU6, ports.GUE} {
		reserved := slices.ContainsFunc(strings.Split(s.reservedPorts, ","), func(r string) bool { return inRange(r, "-", port) })
		if inRange(s.localPorts, " ", port) && !reserved {
			found = append(found, fmt.Sprint(port))
		}
	}
	return strings.Join(found, ",")
}
