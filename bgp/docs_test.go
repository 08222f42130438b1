package bgp

import (
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"syscall"
	"testing"

	"fairlead/internal/config"
	"fairlead/internal/lab/labtest"
	"fairlead/internal/lab/netns"
)

// sample returns the block of docs/bgp.md whose first line is this comment.
func sample(t *testing.T, title string) string {
	t.Helper()
	doc, err := os.ReadFile("../docs/bgp.md")
	labtest.Must(t, err)
	m := regexp.MustCompile("(?s)\n([#!] " + regexp.QuoteMeta(title) + "\n.*?)```").FindSubmatch(doc)
	if m == nil {
		t.Fatalf("docs/bgp.md has no sample %q", title)
	}
	return string(m[1])
}

func sampleAgent(t *testing.T, title string) *config.BGP {
	t.Helper()
	path := filepath.Join(t.TempDir(), "agent.yaml")
	labtest.Must(t, os.WriteFile(path, []byte("name: lb1\n"+sample(t, title)), 0o600))
	agent, err := config.LoadAgent(path)
	labtest.Must(t, err)
	return agent.BGP
}

// spread asks the router's kernel where one client's connections to a VIP go, and counts them by next hop.
func (r *router) spread(client, vip netip.Addr) map[string]int {
	r.t.Helper()
	var batch strings.Builder
	for port := range 200 {
		fmt.Fprintf(&batch, "route get %v from %v iif outside ipproto tcp sport %d dport 443\n", vip, client, 40000+port)
	}
	path := filepath.Join(r.t.TempDir(), "batch")
	labtest.Must(r.t, os.WriteFile(path, []byte(batch.String()), 0o600))
	out, err := r.Run(r.t.Context(), labtest.NeedTool(r.t, "ip"), "-batch", path)
	labtest.Must(r.t, err)
	counts := map[string]int{}
	for _, m := range regexp.MustCompile(`via (\S+)`).FindAllStringSubmatch(out, -1) {
		counts[m[1]]++
	}
	return counts
}

func TestDocumentedRoutersSpreadFlowsAndFollowStages(t *testing.T) {
	t.Parallel()
	for name, run := range map[string]func(*router){
		"BIRD": func(r *router) { r.runBIRD(sample(r.t, "bird.conf, on the router")) },
		"FRR":  func(r *router) { runFRR(r.t, r.Namespace, sample(r.t, "frr.conf, on the router")) },
	} {
		t.Run(name, func(t *testing.T) { onHost(t, func(t *testing.T) { testDocumentedRouter(t, run) }) })
	}
}

func testDocumentedRouter(t *testing.T, run func(*router)) {
	r := newRouter(t, 0)
	labtest.Must(t, netns.Veth(r.Namespace, "outside", labtest.Namespace(t), "eth0", 0),
		r.AddAddress("outside", prefix("203.0.113.1/24"), prefix("2001:db8:c::1/64")))
	for _, m := range regexp.MustCompile(`(?m)^(\S+) = (\S+)$`).FindAllStringSubmatch(sample(t, "/etc/sysctl.d/ecmp.conf"), -1) {
		labtest.Must(t, r.Sysctl(strings.ReplaceAll(m[1], ".", "/"), m[2]))
	}
	run(r)

	cfg := sampleAgent(t, "agent.yaml")
	ours := Peer{Address: cfg.Peers[0].Address, ASN: cfg.Peers[0].ASN, NextHops: []netip.Addr{r.ours6}}
	old4, old6 := r.ours4.Next(), r.ours6.Next()
	ip(t, "address add %v/28 dev %s", old4, r.device)
	ip(t, "address add %v/64 dev %s nodad", old6, r.device)
	withMED := func(med uint32, more ...netip.Prefix) []Route {
		return append(routesTo(more...), Route{Prefix: vip4, MED: med}, Route{Prefix: vip6, MED: med})
	}
	announce(t, Config{}, withMED(100), Peer{Address: r.v4, ASN: routerASN, Source: old4, NextHops: []netip.Addr{old6}})
	d := announce(t, longRestart, withMED(cfg.Stages.Canary.MED, prefix("198.18.0.0/24"), prefix("2001:db8:bad::/48")), ours)
	r.awaitRoutes(via(vip4, r.ours4, old4), via(vip6, r.ours6, old6))
	for client, vip := range map[string]netip.Prefix{"203.0.113.9": vip4, "2001:db8:c::9": vip6} {
		counts := r.spread(addr(client), vip.Addr())
		if len(counts) != 2 {
			t.Errorf("one client's connections to %v take the next hops %v, want two", vip, counts)
		}
		for _, n := range counts {
			if n < 50 {
				t.Errorf("one client's connections to %v are spread as %v", vip, counts)
			}
		}
	}

	apply(t, d, withMED(cfg.Stages.Live.MED, range4), ours)
	r.awaitRoutes(via(vip4, r.ours4), via(vip6, r.ours6), via(range4, r.ours4))

	// Only this balancer has the range, so the router would delete the route if it forgot the balancer.
	losses := r.watchLosses()
	labtest.Must(t, d.CloseForRestart())
	added := prefix("192.0.2.11/32")
	d = announce(t, longRestart, withMED(cfg.Stages.Live.MED, range4, added), ours)
	r.awaitRoutes(via(vip4, r.ours4), via(vip6, r.ours6), via(range4, r.ours4), via(added, r.ours4))
	if lost := losses(); slices.Contains(lost, range4) {
		t.Errorf("the router lost %v in a graceful restart", lost)
	}

	apply(t, d, nil, ours)
	r.awaitRoutes(via(vip4, old4), via(vip6, old6))
}

// samplePeers returns the peers of a sample, as the agent gives them to its driver.
func samplePeers(cfg *config.BGP) (peers []Peer) {
	for _, p := range cfg.Peers {
		peers = append(peers, Peer{
			Address: p.Address, Interface: p.Interface, ASN: p.ASN, External: p.ASN == 0, Source: p.Source, NextHops: p.NextHops, BFD: BFD(p.BFD),
		})
	}
	return peers
}

func TestDocumentedBIRDOnTheHostPassesRoutesOnWithBFD(t *testing.T) {
	onHost(t, func(t *testing.T) {
		r := newRouter(t, 0)
		far := r.runBIRD(sample(t, "bird.conf, on the router"))
		far.awaitAnswer("show protocols", "balancers")
		_, daemon := newBIRD(t, sample(t, "bird.conf, on the balancer"))
		daemon.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
		labtest.Must(t, daemon.Start())
		t.Cleanup(func() { _ = daemon.Wait() }) // the test's context has killed it

		cfg := sampleAgent(t, "agent.yaml, beside BIRD")
		peers := samplePeers(cfg)
		d := announce(t, Config{RouterID: cfg.RouterID, GracefulRestart: cfg.GracefulRestart}, routesTo(vip4, vip6), peers...)
		r.awaitRoutes(via(vip4, r.ours4), via(vip6, r.ours6))
		far.awaitAnswer("show bfd sessions", " Up ")

		// The daemon has BFD's port, which costs a peer that asks for BFD no route.
		peers[0].BFD = calmBFD
		apply(t, d, routesTo(vip4, vip6), peers...)
		if stats := awaitPeer(t, d, 0, Established, "is taken by another BFD daemon on this host"); stats.BFD != "down" || stats.Advertised != 2 {
			t.Errorf("got %+v", stats)
		}

		// BIRD's hold time is four minutes, so only BFD can notice in time.
		labtest.Must(t, daemon.Process.Signal(syscall.SIGSTOP))
		r.awaitRoutes()
	})
}

func TestDocumentedFRROnTheHostPassesRoutesOn(t *testing.T) {
	onHost(t, func(t *testing.T) {
		r := newRouter(t, 0)
		far := r.runBIRD(sample(t, "bird.conf, on the router"))
		far.awaitAnswer("show protocols", "balancers")
		runFRR(t, thisHost(t), sample(t, "frr.conf, on the balancer"))

		cfg := sampleAgent(t, "agent.yaml, beside FRR")
		peers := samplePeers(cfg)
		d := announce(t, Config{RouterID: cfg.RouterID, GracefulRestart: cfg.GracefulRestart}, routesTo(vip4, vip6), peers...)
		r.awaitRoutes(via(vip4, r.ours4), via(vip6, r.ours6))
		far.awaitAnswer("show bfd sessions", " Up ")
		awaitPeer(t, d, 0, Established, "")
		if routes := ip(t, "-4 route list proto bgp") + ip(t, "-6 route list proto bgp"); routes != "" {
			t.Errorf("FRR has given the balancer's kernel the routes %q", routes)
		}

		// FRR drops these without a word.
		peers[0].NextHops = []netip.Addr{r.ours4, r.ours6}
		apply(t, d, routesTo(vip4, vip6), peers...)
		r.awaitRoutes()
		awaitPeer(t, d, 0, Established, "FRR drops a route whose next hop is its own address")
	})
}
