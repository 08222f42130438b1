package bgp

import (
	"fmt"
	"net/netip"
	"strings"
	"testing"
	"time"

	"fairlead/internal/lab/labtest"
	"fairlead/internal/lab/testlab"
)

// calmBFD outlasts the stalls of a busy machine. The routers' own intervals are shorter, so this one counts.
var calmBFD = BFD{Interval: 400 * time.Millisecond, Multiplier: 3}

// onlyBFD has timers that outlast a test's patience, so that BFD alone can end a session or its routes.
var onlyBFD = Config{GracefulRestart: 10 * labtest.Patience, HoldTime: 10 * labtest.Patience}

// awaitBFD waits until every peer is established, with BFD up and no problem.
func awaitBFD(t *testing.T, d *Driver) (peers []PeerStats) {
	t.Helper()
	await(t, "BFD to be up", func() (string, bool) {
		peers = d.Stats().Peers
		ok := true
		for _, p := range peers {
			ok = ok && p.State == Established && p.BFD == "up" && p.Problem == "" && p.Advertised > 0
		}
		return fmt.Sprintf("%+v", peers), ok
	})
	return peers
}

// bfdRouter is a daemon with BFD towards some peers.
type bfdRouter struct {
	// awaitUp waits until it has all its BFD sessions up, and expects our packets at this interval.
	awaitUp func(interval time.Duration)
	// awaitParting waits until it has taken note that we are restarting.
	awaitParting func()
	// awaitGoodbye, if set, waits until it gives our Cease, and no failure of BFD, as the reason for each session's end.
	awaitGoodbye func()
}

func birdWithBFD(r *router, peers []Peer) bfdRouter {
	conf := fmt.Sprintf(`router id %v;
protocol device {}
protocol direct { ipv4; ipv6; }
protocol kernel { ipv4 { export where source = RTS_BGP; }; }
protocol kernel { ipv6 { export where source = RTS_BGP; }; }
protocol bfd { interface "*" { interval 100 ms; multiplier 5; }; multihop { interval 100 ms; multiplier 5; }; }
`, r.v4)
	for _, p := range peers {
		reach := "direct"
		if p.Multihop > 0 {
			reach = "multihop"
		}
		conf += fmt.Sprintf("protocol bgp { local %v as %d; neighbor %v as %d; %s; passive; bfd on; hold time 900; error wait time 1, 1; %s }\n",
			p.Address, routerASN, p.Source, ourASN, reach, channels)
	}
	b := r.runBIRD(conf)
	awaitEach := func(command, text string) {
		r.t.Helper()
		await(r.t, fmt.Sprintf("%q to answer %q for each peer", command, text), func() (string, bool) {
			answer := b.ask(command)
			return answer, strings.Count(answer, text) == len(peers)
		})
	}
	return bfdRouter{
		awaitUp: func(interval time.Duration) {
			awaitEach("show bfd sessions", " Up ")
			awaitEach("show bfd sessions", fmt.Sprintf(" %.3f %.3f ", interval.Seconds(), 3*interval.Seconds()))
		},
		awaitParting: func() {
			awaitEach("show protocols all", "graceful restart active")
			awaitEach("show bfd sessions", fmt.Sprintf(" %.3f ", onlyBFD.GracefulRestart.Seconds()))
		},
		awaitGoodbye: func() { awaitEach("show protocols", "Received: Peer de-configured") },
	}
}

func frrWithBFD(r *router, peers []Peer) bfdRouter {
	conf := fmt.Sprintf("router bgp %d\n no bgp ebgp-requires-policy\n bgp default ipv6-unicast\n timers bgp 300 900\n", routerASN)
	for _, p := range peers {
		lines := []string{fmt.Sprint("remote-as ", ourASN), "passive", fmt.Sprint("update-source ", p.Address), "bfd"}
		if p.Multihop > 0 {
			lines = append(lines, "ebgp-multihop")
		}
		for _, line := range lines {
			conf += fmt.Sprintf(" neighbor %v %s\n", p.Source, line)
		}
	}
	frr := runFRR(r.t, r.Namespace, conf)
	return bfdRouter{
		awaitUp: func(interval time.Duration) {
			awaitFRR(r.t, frr, "show bfd peers", "Status: up", len(peers))
			awaitFRR(r.t, frr, "show bfd peers", fmt.Sprintf("Transmission interval: %dms", interval.Milliseconds()), len(peers))
		},
		awaitParting: func() { awaitFRR(r.t, frr, "show bfd peers", "Remote diagnostics: administratively down", len(peers)) },
	}
}

func TestBFDDropsASilentHostAndKeepsOneThatRestarts(t *testing.T) {
	t.Parallel()
	for name, run := range map[string]func(*router, []Peer) bfdRouter{"BIRD": birdWithBFD, "FRR": frrWithBFD} {
		t.Run(name, func(t *testing.T) { onHost(t, func(t *testing.T) { testBFD(t, run) }) })
	}
}

func testBFD(t *testing.T, run func(*router, []Peer) bfdRouter) {
	r := newRouter(t, 0)
	far4, far6, source4, source6 := addr("203.0.113.1"), addr("2001:db8:c::1"), r.ours4.Next(), r.ours6.Next()
	labtest.Must(t, r.AddAddress("lo", netip.PrefixFrom(far4, 32), netip.PrefixFrom(far6, 128)))
	ip(t, "address add %v/28 dev %s", source4, r.device)
	ip(t, "address add %v/64 dev %s nodad", source6, r.device)
	ip(t, "route add %v via %v", far4, r.v4)
	ip(t, "route add %v via %v", far6, r.v6)
	peers := []Peer{
		{Address: r.v4, Source: r.ours4}, {Address: r.v6, Source: r.ours6},
		{Address: far4, Source: source4, Multihop: 2}, {Address: far6, Source: source6, Multihop: 2},
	}
	for i := range peers {
		peers[i].ASN, peers[i].BFD, peers[i].NextHops = routerASN, BFD{time.Second / 2, 3}, []netip.Addr{r.ours4, r.ours6}
	}
	far, routes := run(r, peers), routesTo(vip4, vip6)
	d := announce(t, onlyBFD, routes, peers...)
	awaitBFD(t, d)
	far.awaitUp(time.Second / 2)
	r.awaitRoutes(via(vip4, r.ours4), via(vip6, r.ours6))

	losses := r.watchLosses()
	for i := range peers {
		peers[i].BFD = calmBFD
	}
	apply(t, d, routes, peers...)
	far.awaitUp(calmBFD.Interval)
	labtest.Must(t, d.CloseForRestart())
	far.awaitParting()
	time.Sleep(4 * calmBFD.Interval) // a restart that outlasts the detection time
	d = announce(t, onlyBFD, routes, peers...)
	awaitBFD(t, d)
	far.awaitUp(calmBFD.Interval)
	r.awaitRoutes(via(vip4, r.ours4), via(vip6, r.ours6))
	if lost := losses(); len(lost) > 0 {
		t.Errorf("the router lost %v", lost)
	}

	here := thisHost(t)
	labtest.Must(t, testlab.Mute(t.Context(), r.Namespace, "eth0"), testlab.Mute(t.Context(), here, r.device))
	r.awaitRoutes()
	for i := range peers {
		if stats := awaitPeer(t, d, i, Connecting, "BFD no longer hears the router"); stats.BFD != "down" || stats.BFDFailures != 1 {
			t.Errorf("got %+v", stats)
		}
	}
	if advertised := d.Stats().Advertised; len(advertised) > 0 {
		t.Errorf("no router is heard, yet %v count as advertised", advertised)
	}
	labtest.Must(t, testlab.Unmute(t.Context(), r.Namespace, "eth0"), testlab.Unmute(t.Context(), here, r.device))
	awaitBFD(t, d)
	r.awaitRoutes(via(vip4, r.ours4), via(vip6, r.ours6))

	// After a failure, BIRD would by default shut the host out for a minute.
	labtest.Must(t, d.Close())
	r.awaitRoutes()
	if far.awaitGoodbye != nil {
		far.awaitGoodbye()
	}
}
