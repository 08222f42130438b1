package bgp

import (
	"fmt"
	"log/slog"
	"net"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/vishvananda/netlink"
	nshandle "github.com/vishvananda/netns"
	"go4.org/netipx"
	"golang.org/x/sys/unix"

	"fairlead/internal/lab/labtest"
	"fairlead/internal/lab/netns"
	"fairlead/internal/lab/testlab"
)

const (
	ourASN    = 65001
	routerASN = 65000
)

var (
	addr   = netip.MustParseAddr
	prefix = netip.MustParsePrefix

	vip4, vip6, range4 = prefix("192.0.2.10/32"), prefix("2001:db8:f::10/128"), prefix("192.0.2.128/25")
)

// onHost runs a test in a process whose namespace stands for the balancer.
func onHost(t *testing.T, body func(t *testing.T)) {
	t.Helper()
	labtest.NeedTool(t, "bird")
	t.Parallel()
	labtest.Isolate(t, body)
}

// thisHost returns the balancer's namespace.
func thisHost(t *testing.T) *netns.Namespace {
	t.Helper()
	n, err := netns.Current()
	labtest.Must(t, err)
	t.Cleanup(n.Close)
	return n
}

// router is a namespace at the far end of a link of the balancer's.
type router struct {
	*netns.Namespace
	t *testing.T
	// device is the balancer's end of the link.
	device               string
	v4, v6, ours4, ours6 netip.Addr
}

// newRouter makes link number n, with addresses of both families at both ends.
func newRouter(t *testing.T, n int) *router {
	t.Helper()
	r := &router{
		Namespace: labtest.Namespace(t), t: t, device: fmt.Sprint("to", n),
		v4: addr(fmt.Sprint("198.51.100.", 16*n+1)), v6: addr(fmt.Sprintf("2001:db8:%d::1", n)),
	}
	r.ours4, r.ours6 = r.v4.Next(), r.v6.Next()
	link := &netlink.Veth{LinkAttrs: netlink.NewLinkAttrs(), PeerName: "eth0", PeerNamespace: netlink.NsFd(r.Fd())}
	link.Name = r.device
	labtest.Must(t, netlink.LinkAdd(link), netlink.LinkSetUp(link), r.SetUp("eth0", true),
		r.AddAddress("eth0", netip.PrefixFrom(r.v4, 28), netip.PrefixFrom(r.v6, 64)))
	ip(t, "address add %v/28 dev %s", r.ours4, r.device)
	ip(t, "address add %v/64 dev %s nodad", r.ours6, r.device)
	return r
}

// ip runs the ip command on the balancer.
func ip(t *testing.T, format string, args ...any) string {
	t.Helper()
	out, err := exec.CommandContext(t.Context(), labtest.NeedTool(t, "ip"), strings.Fields(fmt.Sprintf(format, args...))...).CombinedOutput()
	if err != nil {
		t.Fatalf("ip %s: %v: %s", fmt.Sprintf(format, args...), err, out)
	}
	return string(out)
}

func (r *router) peer() Peer { return Peer{Address: r.v4, ASN: routerASN} }

// linkLocalPeer leaves the balancer no IPv6 address on the link but fe80::2.
func (r *router) linkLocalPeer() Peer {
	ip(r.t, "link set %s down", r.device)
	ip(r.t, "link set %s addrgenmode none", r.device)
	ip(r.t, "link set %s up", r.device)
	ip(r.t, "address add fe80::2/64 dev %s nodad", r.device)
	labtest.Must(r.t, r.AddAddress("eth0", prefix("fe80::1/64")))
	return Peer{Address: addr("fe80::1%" + r.device), ASN: routerASN}
}

// daemonDir is short, so that sockets fit in it. If the test fails, the logs in it are shown.
func daemonDir(t *testing.T) string {
	t.Helper()
	dir, err := os.MkdirTemp("", "bgp")
	labtest.Must(t, err)
	t.Cleanup(func() {
		logs, _ := filepath.Glob(filepath.Join(dir, "*.log"))
		for _, path := range logs {
			if text, _ := os.ReadFile(path); t.Failed() {
				t.Logf("%s:\n%s", path, text)
			}
		}
		_ = os.RemoveAll(dir)
	})
	return dir
}

// bird is a running BIRD.
type bird struct {
	t       *testing.T
	dir     string
	process *netns.Process
}

func newBIRD(t *testing.T, config string) (*bird, *exec.Cmd) {
	t.Helper()
	b := &bird{t: t, dir: daemonDir(t)}
	config = "log \"bird.log\" all;\ndebug protocols { states, events };\n" + config
	labtest.Must(t, os.WriteFile(filepath.Join(b.dir, "bird.conf"), []byte(config), 0o600))
	cmd := exec.CommandContext(t.Context(), labtest.NeedTool(t, "bird"), "-f", "-c", "bird.conf", "-s", "bird.sock")
	cmd.Dir, cmd.Stderr = b.dir, os.Stderr
	return b, cmd
}

func (r *router) runBIRD(config string) *bird {
	r.t.Helper()
	b, cmd := newBIRD(r.t, config)
	var err error
	b.process, err = r.Start(cmd)
	labtest.Must(r.t, err)
	return b
}

// runFRR starts FRR in a namespace, which is thisHost for the balancer.
func runFRR(t *testing.T, n *netns.Namespace, config string) *testlab.FRRDaemons {
	t.Helper()
	labtest.NeedTool(t, testlab.FRRPrograms+"/bgpd")
	frr, err := testlab.RunFRR(t.Context(), n, filepath.Join(daemonDir(t), "frr"))
	labtest.Must(t, err)
	labtest.Must(t, frr.Configure(t.Context(), config))
	return frr
}

// awaitFRR waits for an answer that holds a text this many times.
func awaitFRR(t *testing.T, frr *testlab.FRRDaemons, command, text string, times int) {
	t.Helper()
	await(t, fmt.Sprintf("%q to answer %q %d times", command, text, times), func() (string, bool) {
		answer, err := frr.Ask(t.Context(), command)
		return fmt.Sprint(answer, err), err == nil && strings.Count(answer, text) == times
	})
}

const (
	channel4 = "ipv4 { import all; export none; };"
	channel6 = "ipv6 { import all; export none; };"
	channels = channel4 + channel6
)

// serve runs BIRD with one session, which these options complete, and whatever else follows them.
func (r *router) serve(neighbor any, asn int, options string, rest ...string) *bird {
	r.t.Helper()
	return r.runBIRD(fmt.Sprintf(`router id %v;
protocol device { scan time 1; }
protocol kernel { ipv4 { export where source = RTS_BGP; }; }
protocol kernel { ipv6 { export where source = RTS_BGP; }; }
protocol bgp balancer { local as %d; neighbor %v as %d; passive; error wait time 1, 1; %s }
%s`, r.v4, asn, neighbor, ourASN, options, strings.Join(rest, "\n")))
}

// ask returns BIRD's answer to a command, or nothing while it does not run.
func (b *bird) ask(command string) string {
	out, _ := exec.CommandContext(b.t.Context(), labtest.NeedTool(b.t, "birdc"), "-s", filepath.Join(b.dir, "bird.sock"), command).Output()
	return strings.Join(strings.Fields(string(out)), " ") + " "
}

// awaitAnswer waits for an answer that holds all the parts, and returns it.
func (b *bird) awaitAnswer(command string, parts ...string) (answer string) {
	b.t.Helper()
	await(b.t, fmt.Sprintf("%q to answer %q", command, parts), func() (string, bool) {
		answer = b.ask(command)
		return answer, !slices.ContainsFunc(parts, func(part string) bool { return !strings.Contains(answer, part) })
	})
	return answer
}

// await is Eventually, with the last thing seen in its failure.
func await(t *testing.T, what string, look func() (seen string, ok bool)) {
	t.Helper()
	var seen string
	var ok bool
	defer func() {
		if !ok {
			t.Log("last seen:", seen)
		}
	}()
	labtest.Eventually(t, what, func() bool {
		seen, ok = look()
		return ok
	})
}

func via(p netip.Prefix, hops ...netip.Addr) string { return fmt.Sprint(p, " via ", hops) }

// learned lists the routes that a daemon has put in the router's kernel.
func (r *router) learned() []string {
	routes, err := r.Netlink.RouteList(nil, netlink.FAMILY_ALL)
	if err != nil {
		// This matches no wanted list, not even an empty one, so it is asked for again.
		return []string{err.Error()}
	}
	var list []string
	for _, route := range routes {
		if route.Protocol != unix.RTPROT_BIRD && route.Protocol != unix.RTPROT_BGP {
			continue
		}
		gateways := []net.IP{route.Gw}
		if hop, ok := route.Via.(*netlink.Via); ok {
			gateways = append(gateways, hop.Addr)
		}
		for _, hop := range route.MultiPath {
			gateways = append(gateways, hop.Gw)
		}
		var hops []netip.Addr
		for _, gateway := range gateways {
			if hop, ok := netipx.FromStdIP(gateway); ok {
				hops = append(hops, hop)
			}
		}
		slices.SortFunc(hops, netip.Addr.Compare)
		to, _ := netipx.FromStdIPNet(route.Dst)
		list = append(list, via(to, hops...))
	}
	slices.Sort(list)
	return list
}

// awaitRoutes waits until the router has exactly these.
func (r *router) awaitRoutes(want ...string) {
	r.t.Helper()
	slices.Sort(want)
	await(r.t, fmt.Sprintf("router %v to have %q", r.v4, want), func() (string, bool) {
		got := r.learned()
		return fmt.Sprintf("%q", got), slices.Equal(got, want)
	})
}

// watchLosses returns a function that lists, in order, the routes deleted from the router's kernel from now on.
func (r *router) watchLosses() func() []netip.Prefix {
	r.t.Helper()
	var mu sync.Mutex
	var lost []netip.Prefix
	updates := make(chan netlink.RouteUpdate)
	labtest.Must(r.t, netlink.RouteSubscribeAt(nshandle.NsHandle(r.Fd()), updates, r.t.Context().Done()))
	go func() {
		for update := range updates {
			if to, ok := netipx.FromStdIPNet(update.Dst); ok && update.Type == unix.RTM_DELROUTE {
				mu.Lock()
				lost = append(lost, to)
				mu.Unlock()
			}
		}
	}()
	return func() []netip.Prefix {
		mu.Lock()
		defer mu.Unlock()
		return slices.Clone(lost)
	}
}

func routesTo(prefixes ...netip.Prefix) (routes []Route) {
	for _, p := range prefixes {
		routes = append(routes, Route{Prefix: p})
	}
	return routes
}

// announce starts a driver.
func announce(t *testing.T, config Config, routes []Route, peers ...Peer) *Driver {
	t.Helper()
	config.ASN, config.Logger = ourASN, slog.New(slog.NewTextHandler(os.Stderr, nil))
	d, err := New(config)
	labtest.Must(t, err)
	t.Cleanup(func() { labtest.Must(t, d.Close()) })
	apply(t, d, routes, peers...)
	return d
}

func apply(t *testing.T, d *Driver, routes []Route, peers ...Peer) {
	t.Helper()
	labtest.Must(t, d.Apply(t.Context(), State{Peers: peers, Routes: routes}))
}

// awaitPeer waits until the driver's peer number i is in this state, with this problem or with none.
func awaitPeer(t *testing.T, d *Driver, i int, state SessionState, problem string) (stats PeerStats) {
	t.Helper()
	await(t, fmt.Sprintf("peer %d to be %s with problem %q", i, state, problem), func() (string, bool) {
		stats = d.Stats().Peers[i]
		return fmt.Sprintf("%+v", stats), stats.State == state && strings.Contains(stats.Problem, problem) && (problem != "" || stats.Problem == "")
	})
	return stats
}
