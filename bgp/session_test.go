package bgp

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"fairlead/internal/lab/labtest"
)

// longRestart outlasts a test's patience, so that a route which goes was not merely timed out.
var longRestart = Config{GracefulRestart: 10 * labtest.Patience, HoldTime: time.Minute}

func TestGracefulRestartKeepsRoutesButADrainDoesNot(t *testing.T) {
	onHost(t, func(t *testing.T) {
		quick, slow, abrupt := newRouter(t, 0), newRouter(t, 1), newRouter(t, 2)
		quickBIRD, slowBIRD := quick.serve(quick.ours4, routerASN, channels), slow.serve(slow.ours6, routerASN, channels)
		abrupt.serve(abrupt.ours4, routerASN, channels+"graceful restart off;")
		peers := []Peer{quick.peer(), {Address: slow.v6, ASN: routerASN}, abrupt.peer()}
		d := announce(t, longRestart, routesTo(vip4, vip6, range4), peers...)
		for _, r := range []*router{quick, slow, abrupt} {
			r.awaitRoutes(via(vip4, r.ours4), via(vip6, r.ours6), via(range4, r.ours4))
		}
		losses := map[*router]func() []netip.Prefix{quick: quick.watchLosses(), slow: slow.watchLosses()}

		labtest.Must(t, d.CloseForRestart())
		abrupt.awaitRoutes()
		quickBIRD.awaitAnswer("show protocols all balancer", "graceful restart active")
		slowBIRD.awaitAnswer("show protocols all balancer", "graceful restart active")

		// One router answers only after the other is done, and one VIP left in the meantime.
		labtest.Must(t, slowBIRD.process.Signal(syscall.SIGSTOP))
		d = announce(t, longRestart, routesTo(vip4, vip6), peers...)
		for _, r := range []*router{quick, slow} {
			r.awaitRoutes(via(vip4, r.ours4), via(vip6, r.ours6))
			labtest.Eventually(t, "the kernel's notice", func() bool { return slices.Contains(losses[r](), range4) })
			if lost := losses[r](); len(lost) != 1 {
				t.Errorf("router %v lost %v in the restart, want only %v", r.v4, lost, range4)
			}
			labtest.Must(t, slowBIRD.process.Signal(syscall.SIGCONT))
		}

		apply(t, d, nil, peers...)
		quick.awaitRoutes()
		slow.awaitRoutes()

		apply(t, d, routesTo(vip4), peers...)
		quick.awaitRoutes(via(vip4, quick.ours4))
		labtest.Must(t, d.Close())
		quick.awaitRoutes()
	})
}

func TestABalancerDrainedWhileItRestartedLosesItsRoutes(t *testing.T) {
	onHost(t, func(t *testing.T) {
		r := newRouter(t, 0)
		peer := r.linkLocalPeer()
		b := r.serve("fe80::2%eth0", routerASN, channels)
		d := announce(t, longRestart, routesTo(vip4), peer)
		r.awaitRoutes(via(vip4, r.ours4))
		labtest.Must(t, d.CloseForRestart())
		b.awaitAnswer("show protocols all balancer", "graceful restart active")
		announce(t, longRestart, nil, peer)
		r.awaitRoutes()
	})
}

func TestSessionsComeBackByThemselves(t *testing.T) {
	onHost(t, func(t *testing.T) {
		r := newRouter(t, 0)
		b := r.serve(r.ours4, routerASN, channels)
		d := announce(t, Config{HoldTime: 3 * time.Second, GracefulRestart: time.Minute}, routesTo(vip4), r.peer())
		r.awaitRoutes(via(vip4, r.ours4))

		labtest.Must(t, b.process.Signal(syscall.SIGTERM), b.process.Wait())
		awaitPeer(t, d, 0, Connecting, "connection refused")
		r.awaitRoutes()
		b = r.serve(r.ours4, routerASN, channels)
		r.awaitRoutes(via(vip4, r.ours4))

		// The router falls silent, and the routes change meanwhile.
		labtest.Must(t, b.process.Signal(syscall.SIGSTOP))
		labtest.Eventually(t, "the hold timer", func() bool { return d.Stats().Peers[0].State == Connecting })
		apply(t, d, routesTo(vip6), r.peer())
		labtest.Must(t, b.process.Signal(syscall.SIGCONT))
		r.awaitRoutes(via(vip6, r.ours6))
	})
}

func TestMismatchesAreExplainedAndCanBeMended(t *testing.T) {
	onHost(t, func(t *testing.T) {
		locked, other, stranger := newRouter(t, 0), newRouter(t, 1), newRouter(t, 2)
		locked.serve(locked.ours4, routerASN, channels+`password "right";`).awaitAnswer("show protocols", "Passive")
		other.serve(other.ours4, routerASN+7, channels)
		stranger.serve(stranger.ours4.Next(), routerASN, channels)
		peers := []Peer{locked.peer(), other.peer(), stranger.peer(), {Address: addr("203.0.113.1"), ASN: routerASN}}
		peers[0].Password = "wrong"
		d := announce(t, Config{}, routesTo(vip4), peers...)
		for i, problem := range []string{"same password", "65007", "expects this host's address", "no route to the router"} {
			awaitPeer(t, d, i, Connecting, problem)
		}

		peers[0].Password, peers[1].ASN = "right", routerASN+7
		apply(t, d, routesTo(vip4), peers...)
		locked.awaitRoutes(via(vip4, locked.ours4))
		other.awaitRoutes(via(vip4, other.ours4))

		if err := d.Apply(t.Context(), State{Routes: []Route{{}}}); err == nil {
			t.Error("an invalid route was accepted")
		}
		awaitPeer(t, d, 0, Established, "")
	})
}

func TestTTLSecurityIsNamedWhenTheRouterDemandsIt(t *testing.T) {
	onHost(t, func(t *testing.T) {
		bird, frr, lax := newRouter(t, 0), newRouter(t, 1), newRouter(t, 2)
		bird.serve(bird.ours4, routerASN, channels+"ttl security on;")
		lax.serve(lax.ours6, routerASN, channels)
		runFRR(t, frr.Namespace, fmt.Sprintf(
			"router bgp %d\n no bgp ebgp-requires-policy\n neighbor %[2]v remote-as %[3]d\n neighbor %[2]v ttl-security hops 1\n", routerASN, frr.ours4, ourASN))
		peers := []Peer{bird.peer(), frr.peer(), {Address: lax.v6, ASN: routerASN, TTLSecurity: true}}
		d := announce(t, Config{}, routesTo(vip4), peers...)
		for i := range peers {
			await(t, "a hint at TTL security", func() (string, bool) {
				stats := d.Stats().Peers[i]
				if strings.Contains(stats.Problem, "AS number") {
					t.Fatalf("peer %d has the problem %q", i, stats.Problem)
				}
				return fmt.Sprintf("%+v", stats), strings.Contains(stats.Problem, "TTL security")
			})
		}
		bird.awaitRoutes(via(vip4, bird.ours4))
		frr.awaitRoutes(via(vip4, frr.ours4))

		for i := range peers {
			peers[i].TTLSecurity = !peers[i].TTLSecurity
		}
		apply(t, d, routesTo(vip4), peers...)
		for i, r := range []*router{bird, frr, lax} {
			r.awaitRoutes(via(vip4, r.ours4))
			awaitPeer(t, d, i, Established, "")
		}
	})
}
