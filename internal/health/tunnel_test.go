package health

import (
	"net"
	"net/netip"
	"os"
	"os/exec"
	"slices"
	"testing"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"fairlead/ebpf"
	"fairlead/internal/host/stock"
	"fairlead/internal/lab/guest"
	"fairlead/internal/lab/labtest"
	"fairlead/internal/lab/netns"
	"fairlead/internal/site"
	"fairlead/internal/tunnelprobe"
)

var (
	probers  = []netip.Addr{netip.MustParseAddr("198.51.100.1"), netip.MustParseAddr("2001:db8::1")}
	tunneled = []netip.Addr{netip.MustParseAddr("198.51.100.11"), netip.MustParseAddr("2001:db8::11")}

	tunnelOnly = quick(site.HealthCheck{Tunnel: true})
)

// wireBackend joins the isolated test's own namespace to a new one, which has the addresses in tunneled.
func wireBackend(t *testing.T) *netns.Namespace {
	backend := labtest.Namespace(t)
	labtest.Must(t, backend.Netlink.LinkAdd(&netlink.Veth{
		LinkAttrs: netlink.LinkAttrs{Name: "eth0", TxQLen: -1}, PeerName: "eth0", PeerNamespace: netlink.NsPid(os.Getpid()),
	}))
	link, err := netlink.LinkByName("eth0")
	labtest.Must(t, err, backend.SetUp("eth0", true))
	labtest.Must(t, netlink.LinkSetUp(link))
	for i, bits := range []int{24, 64} {
		labtest.Must(t, backend.AddAddress("eth0", netip.PrefixFrom(tunneled[i], bits)), netlink.AddrAdd(link, &netlink.Addr{
			IPNet: &net.IPNet{IP: probers[i].AsSlice(), Mask: net.CIDRMask(bits, probers[i].BitLen())}, Flags: unix.IFA_F_NODAD,
		}))
	}
	return backend
}

func awaitBoth(t *testing.T, m *Monitor, state site.HealthState, cause string) {
	t.Helper()
	for _, backend := range tunneled {
		await(t, m, backend, state, cause)
	}
}

func TestTunnelProbeFailsWhereNothingDecapsulates(t *testing.T) {
	t.Parallel()
	labtest.Isolate(t, func(t *testing.T) {
		backend, m := wireBackend(t), newMonitor(t)
		web := service("web", tunnelOnly, tunneled...)
		web.Encap = site.GUE
		m.Set(services(web))
		if got := m.Probers(); !slices.Equal(got, probers) {
			t.Errorf("the probers are %v, want %v", got, probers)
		}
		awaitBoth(t, m, site.Dead, "gue tunnel port 19523: connection refused")

		sink, err := backend.ListenPacket("udp", ":19523")
		labtest.Must(t, err)
		defer sink.Close()
		awaitBoth(t, m, site.Failing, "no answer in 200ms")

		m.Set(services())
		if got := m.Probers(); len(got) != 0 {
			t.Errorf("the probers are still %v", got)
		}
	})
}

func TestGuestTunnelProbeFollowsAStockBackend(t *testing.T) {
	guest.Need(t)
	labtest.Isolate(t, func(t *testing.T) {
		backend, state := wireBackend(t), t.TempDir()
		labtest.Must(t, backend.Sysctl("net/ipv4/conf/all/rp_filter", "1"), backend.Do(func() error {
			return exec.Command(labtest.NeedTool(t, "iptables"), "-A", "INPUT", "-p", "udp", "-j", "DROP").Run()
		}))
		// One family of VIPs at a time, so that each backend address once lacks VIPs of its own family.
		for _, vip := range []string{"192.0.2.10/32", "2001:db8:f::10/128"} {
			cfg := services(service("web", tunnelOnly, tunneled...))
			cfg.Services[0].Addresses = []netip.Prefix{netip.MustParsePrefix(vip)}
			cfg.Tunnel.Sources = []netip.Prefix{netip.PrefixFrom(probers[0], 32), netip.PrefixFrom(probers[1], 128)}
			plan, err := stock.Find(cfg, []string{tunneled[0].String(), tunneled[1].String()})
			labtest.Must(t, err, backend.Do(func() error {
				_, err := stock.Apply(t.Context(), plan, state)
				return err
			}))
			m := newMonitor(t)
			m.Set(cfg)
			awaitBoth(t, m, site.Up, "")

			labtest.Must(t, backend.Do(func() error { return stock.Cleanup(t.Context(), state) }))
			await(t, m, tunneled[0], site.Failing, "fou tunnel port 5555: no answer in 200ms")
			await(t, m, tunneled[1], site.Dead, "fou tunnel port 5556: connection refused")
			m.Close()
		}
	})
}

// redirect runs a redirector for the backend at address in the calling thread's namespace.
func redirect(t *testing.T, address netip.Addr, senders []netip.Addr) error {
	redirector, err := ebpf.NewRedirector(ebpf.RedirectorConfig{Interfaces: []string{"eth0"}, StateDir: t.TempDir()})
	if err != nil {
		return err
	}
	t.Cleanup(func() { labtest.Must(t, redirector.Close()) })
	state := ebpf.State{Ports: ebpf.TunnelPorts(site.DefaultTunnelPorts()), Self: address, Services: []ebpf.Service{{
		Name: "web", Addresses: []netip.Prefix{netip.MustParsePrefix("192.0.2.10/32")}, Protocol: ebpf.TCP,
		Ports: []ebpf.PortRange{{First: 80, Last: 80}}, Backends: []ebpf.Backend{{Address: address}},
	}}}
	for _, sender := range senders {
		state.TunnelSources = append(state.TunnelSources, netip.PrefixFrom(sender, sender.BitLen()))
	}
	return redirector.Apply(t.Context(), state)
}

func TestRedirectorAnswersTunnelProbes(t *testing.T) {
	for _, address := range slices.Concat(tunneled, probers) {
		t.Run(address.String(), func(t *testing.T) {
			t.Parallel()
			labtest.Isolate(t, func(t *testing.T) {
				backend, m := wireBackend(t), newMonitor(t)
				cfg := services(service("web", tunnelOnly, address), service("gue", tunnelOnly, address))
				cfg.Services[1].Encap = site.GUE
				m.Set(cfg)
				await(t, m, address, site.Dead, "connection refused")

				start := func() error { return redirect(t, address, m.Probers()) }
				if ownHost := slices.Contains(probers, address); ownHost {
					labtest.Must(t, start())
				} else {
					labtest.Must(t, backend.Do(start))
				}
				labtest.Eventually(t, "both encapsulations pass", func() bool {
					return verdictOf(m, address).State == site.Up &&
						m.Verdicts()[site.Membership{Service: "gue", Backend: address}].State == site.Up
				})
			})
		})
	}
}

// A backend sends six ICMP errors at once, and then one a second.
func TestFastTunnelChecksStayWithinTheICMPLimit(t *testing.T) {
	t.Parallel()
	labtest.Isolate(t, func(t *testing.T) {
		labtest.Must(t, wireBackend(t).Do(func() error { return redirect(t, tunneled[0], probers) }))
		through := newTunnel(tunneled[0], func() {})
		through.entrances.Store(1)
		check := target{HealthCheck: site.HealthCheck{Tunnel: true, Timeout: labtest.Patience}, via: tunnelprobe.Entrance{Encap: site.FOU, Port: 5555}}
		for i := range 20 {
			if got, err := check.probe(t.Context(), through); err != nil || got.state != site.Up {
				t.Fatalf("probe %d: %+v, %v", i, got, err)
			}
		}
	})
}
