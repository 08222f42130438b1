package agent

import (
	"log/slog"
	"net/netip"
	"strings"
	"testing"

	"fairlead/agent/internal/follow"
	"fairlead/internal/config"
	"fairlead/internal/lab/labtest"
	"fairlead/internal/lab/netns"
	"fairlead/internal/site"
	"fairlead/internal/snapshot"
)

// serviceWithRanges returns a service of backend "host" that has n port ranges, none of which touch.
func serviceWithRanges(name string, protocol site.Protocol, n int) snapshot.Service {
	svc := snapshot.Service{Backends: []snapshot.Backend{{Name: "host", Address: netip.MustParseAddr("198.51.100.2"), Weight: 1}}}
	svc.Name, svc.Protocol, svc.Addresses = name, protocol, []netip.Prefix{netip.MustParsePrefix("192.0.2.1/32")}
	svc.Engine, svc.Table, svc.Encap, svc.Hash = site.XDP, site.Maglev, site.FOU, site.HashFlow
	for i := range uint16(n) {
		svc.Ports = append(svc.Ports, site.PortRange{First: 2*i + 1, Last: 2*i + 1})
	}
	return svc
}

func TestServiceThatADriverRefusesHoldsUpNoOther(t *testing.T) {
	for _, role := range []site.Role{site.RoleBackend, site.RoleBalancer} {
		t.Run(string(role), func(t *testing.T) {
			host, peer := labtest.Namespace(t), labtest.Namespace(t)
			labtest.Must(t, netns.Veth(host, "eth0", peer, "eth0", 0), host.AddAddress("eth0", netip.MustParsePrefix("198.51.100.2/24")))
			a := &agent{log: slog.New(slog.NewTextHandler(t.Output(), nil)), follower: &follow.Follower{}, reporter: &reporter{}, cfg: &config.Agent{
				Name: "host", Roles: []site.Role{role}, Engines: []site.Engine{site.XDP}, Interfaces: []string{"eth0"}, State: t.TempDir(),
			}}
			labtest.Must(t, host.Do(a.open))
			t.Cleanup(func() { labtest.Must(t, a.close()) })
			pass := func(sequence uint64, services ...snapshot.Service) (r *account) {
				view := follow.View{Snapshot: &snapshot.Snapshot{Services: services}}
				view.Snapshot.Sequence = sequence
				view.Snapshot.Tunnel.Ports = site.TunnelPorts{FOU4: 5555, FOU6: 5556, GUE: 6080}
				labtest.Must(t, host.Do(func() error {
					a.pass(t.Context(), view, true)
					r = a.report(view, true)
					return nil
				}))
				if r.Applied.Sequence != sequence {
					t.Errorf("the agent is stuck at snapshot %d, not %d: %s", r.Applied.Sequence, sequence, r.Diverged)
				}
				return r
			}

			// The two share a VIP, and so its room for port ranges.
			web := serviceWithRanges("web", site.TCP, 1)
			failed := map[string]string{}
			for _, svc := range pass(1, serviceWithRanges("games", site.UDP, 4200), web).Services {
				failed[svc.Name] = svc.Error
			}
			if !strings.Contains(failed["games"], "port ranges") || failed["web"] != "" {
				t.Errorf("the services' errors are %q, want one for games alone", failed)
			}
			if r := pass(2, serviceWithRanges("games", site.UDP, 10), web); r.Diverged != "" {
				t.Errorf("the error outlasts its cause: %s", r.Diverged)
			}
		})
	}
}
