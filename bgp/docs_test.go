package bgp

import (
	"fmt"
	"net/netip"
	"os"
	"os/exec"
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

// runFRR runs zebra and bgpd with their files and sockets in a directory of their own.
func (r *router) runFRR(conf string) {
	r.t.Helper()
	dir := daemonDir(r.t)
	labtest.Must(r.t, os.Chmod(dir, 0o777)) // the daemons turn into the user frr
	for _, daemon := range [][2]string{{"zebra", ""}, {"bgpd", conf}} {
		path := filepath.Join(dir, daemon[0])
		labtest.Must(r.t, os.WriteFile(path+".conf", []byte(daemon[1]), 0o644))
		cmd := exec.CommandContext(r.t.Context(), labtest.NeedTool(r.t, "/usr/lib/frr/"+daemon[0]), "--config_file", path+".conf",
			"--pid_file", path+".pid", "--socket", dir+"/zserv", "--vty_socket", dir, "--vty_port", "0", "--log", "file:"+path+".log")
		cmd.Stderr = os.Stderr
		// Killed outright, they would leave their crash logs' directories in /var/tmp.
		cmd.Cancel = func() error { return cmd.Process.Signal(syscall.SIGTERM) }
		process, err := r.Start(cmd)
		labtest.Must(r.t, err)
		r.t.Cleanup(func() { <-process.Done() })
		labtest.Eventually(r.t, daemon[0]+" to start", func() bool {
			_, err := os.Stat(path + ".vty")
			return err == nil
		})
	}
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
		"FRR":  func(r *router) { r.runFRR(sample(r.t, "frr.conf, on the router")) },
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

func TestDocumentedDaemonOnTheHostPassesRoutesOnWithBFD(t *testing.T) {
	onHost(t, func(t *testing.T) {
		r := newRouter(t, 0)
		conf := strings.Replace(sample(t, "bird.conf, on the router"), "local as", "bfd on; local as", 1)
		far := r.runBIRD(conf + "protocol bfd {}\n")
		far.awaitAnswer("show protocols", "balancers")
		_, daemon := newBIRD(t, sample(t, "bird.conf, on the balancer"))
		daemon.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
		labtest.Must(t, daemon.Start())
		t.Cleanup(func() { _ = daemon.Wait() }) // the test's context has killed it

		cfg := sampleAgent(t, "agent.yaml, beside a daemon")
		p := cfg.Peers[0]
		announce(t, Config{RouterID: cfg.RouterID, GracefulRestart: cfg.GracefulRestart}, routesTo(vip4, vip6),
			Peer{Address: p.Address, ASN: p.ASN, Source: p.Source, NextHops: p.NextHops})
		r.awaitRoutes(via(vip4, r.ours4), via(vip6, r.ours6))
		far.awaitAnswer("show bfd sessions", " Up ")

		// BIRD's hold time is four minutes, so only BFD can notice in time.
		labtest.Must(t, daemon.Process.Signal(syscall.SIGSTOP))
		r.awaitRoutes()
	})
}
