package ebpf

import (
	"fmt"
	"net/netip"
	"runtime/debug"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"fairlead/internal/lab/labtest"
)

// newThousandRig runs a service of 1,000 backends in 10.1.0.0/22.
func newThousandRig(b *testing.B, routes string) *xdpRig {
	r, s := newTwoWayRig(b), rigService("web")
	s.Backends = rigBackends(1000)
	runIP(b, r.router, "route add local 10.1.0.0/24 dev eth0")
	labtest.Must(b, r.router.Sysctl("net/ipv4/conf/all/arp_ignore", "0"))
	runIP(b, r.host, routes)
	r.apply(rigState(s))
	// Neither the set-up's last events nor its garbage belong on the clock.
	time.Sleep(2 * time.Second)
	debug.FreeOSMemory()
	return r
}

// ownCPU is the time that this process has had, in the kernel and out of it. Its children are left out.
func ownCPU(b *testing.B) time.Duration {
	var usage unix.Rusage
	labtest.Must(b, unix.Getrusage(unix.RUSAGE_SELF, &usage))
	return time.Duration(usage.Utime.Nano() + usage.Stime.Nano())
}

// BenchmarkRoutesIdle reports the share of a core that it takes to follow 1,000 backends when nothing changes.
func BenchmarkRoutesIdle(b *testing.B) {
	// All namespaces share one limit of about 1,000 neighbours, so only some backends can be on the link.
	for _, c := range []struct{ name, routes string }{{"gateway", ""}, {"256-on-link", "route add 10.1.0.0/24 dev eth0"}} {
		b.Run(c.name, func(b *testing.B) {
			newThousandRig(b, c.routes)
			before := ownCPU(b)
			for b.Loop() {
				time.Sleep(20 * time.Second)
			}
			b.ReportMetric(100*float64(ownCPU(b)-before)/float64(b.Elapsed()), "%core")
		})
	}
}

// moveRoute sends all backends by one uplink or the other, and waits until packets go that way.
func moveRoute(r *xdpRig, client *steadyClient, turn int) {
	gateway, mac := netip.MustParseAddr("198.18.0.1"), rigSecondMAC
	if turn%2 == 1 {
		gateway, mac = rigRouter4, rigRouterMAC
	}
	labtest.Must(r.tb, r.host.SetRoute(netip.MustParsePrefix("10.0.0.0/8"), gateway))
	for !r.tb.Failed() && !sentTo(mac)(*client.last.Load()) {
		time.Sleep(time.Millisecond)
	}
}

// BenchmarkRoutesMove reports how long packets take to follow the route of 1,000 backends. It fails if one is lost.
func BenchmarkRoutesMove(b *testing.B) {
	r := newThousandRig(b, "")
	client := r.startClient()
	client.awaitNextHop(rigRouterMAC)
	var total time.Duration
	for b.Loop() {
		for turn := range 10 {
			// Moves that come closer together than this are paced.
			time.Sleep(500 * time.Millisecond)
			start := time.Now()
			moveRoute(r, client, turn)
			total += time.Since(start)
		}
	}
	b.ReportMetric(total.Seconds()*1000/float64(10*b.N), "ms/move")
}

// BenchmarkRoutesChurn reports the CPU that each change of an unrelated route takes, while another process adds 200,000
// and deletes them as fast as it can. Then the backends' route must still be followed.
func BenchmarkRoutesChurn(b *testing.B) {
	const routes = 200_000
	var commands strings.Builder
	for _, verb := range []string{"add", "del"} {
		for i := range routes {
			fmt.Fprintf(&commands, "route %s %d.%d.%d.0/24 via 198.51.100.1\n", verb, 20+i>>16, byte(i>>8), byte(i))
		}
	}
	r := newThousandRig(b, "")
	before, writes := ownCPU(b), r.stats().Writes
	for b.Loop() {
		runIP(b, r.host, commands.String())
	}
	b.ReportMetric(float64((ownCPU(b)-before).Nanoseconds())/1000/float64(2*routes*b.N), "µs/event")
	if now := r.stats().Writes; now != writes {
		b.Errorf("unrelated routes changed the image %d times", now-writes)
	}
	client := r.startClient()
	client.awaitNextHop(rigRouterMAC)
	moveRoute(r, client, 0)
}
