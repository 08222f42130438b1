package nexthop

import (
	"log/slog"
	"net"
	"net/netip"
	"sync/atomic"
	"testing"
	"time"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"fairlead/internal/lab/labtest"
	"fairlead/internal/lab/netns"
)

var (
	backend  = netip.MustParseAddr("10.0.0.11")
	backends = netip.MustParsePrefix("10.0.0.0/8")
)

// rig is a host that reaches the backend by gateway 1. Its resolver is called by the test alone.
type rig struct {
	t    *testing.T
	host *netns.Namespace
	*Resolver
}

func gateway(n byte) netip.Addr { return netip.AddrFrom4([4]byte{198, 51, 100, n}) }

func newRig(t *testing.T) *rig {
	r := &rig{t: t, host: labtest.Namespace(t)}
	labtest.Must(t, netns.Veth(r.host, "eth0", labtest.Namespace(t), "eth0", 0),
		r.host.AddAddress("eth0", netip.PrefixFrom(gateway(100), 24)), r.host.SetRoute(backends, gateway(1)))
	r.setMAC(1, 1)
	r.setMAC(2, 2)
	labtest.Must(t, r.host.Do(func() (err error) {
		r.Resolver, err = NewResolver(r.host.Netlink, []string{"eth0"}, nil, func() error { return nil }, slog.New(slog.DiscardHandler))
		return err
	}))
	t.Cleanup(r.Close)
	r.expectMAC(1)
	return r
}

func (r *rig) setMAC(gatewayNumber, last byte) {
	link, err := r.host.Link("eth0")
	labtest.Must(r.t, err)
	labtest.Must(r.t, r.host.Netlink.NeighSet(&netlink.Neigh{
		LinkIndex: link.Attrs().Index, IP: gateway(gatewayNumber).AsSlice(), State: netlink.NUD_PERMANENT, HardwareAddr: net.HardwareAddr{2, 0, 0, 0, 0, last},
	}))
}

func (r *rig) expectMAC(last byte) {
	r.t.Helper()
	paths, err := r.Resolve([]netip.Addr{backend}, netip.Addr{}, 0)
	if err != nil || paths[0].MAC != [6]byte{2, 0, 0, 0, 0, last} {
		r.t.Fatalf("got %+v, %v; want the MAC address that ends in %d", paths, err, last)
	}
}

func (r *rig) addUnrelatedRoutes(first byte) {
	for i := range 200 {
		labtest.Must(r.t, r.host.SetRoute(netip.PrefixFrom(netip.AddrFrom4([4]byte{first, 0, byte(i), 0}), 24), gateway(2)))
	}
}

// requests counts the questions that the routing tables have been asked.
func (r *rig) requests() uint32 { return atomic.LoadUint32(&r.fib.sockets[unix.NETLINK_ROUTE].Seq) }

func TestUnrelatedRoutesCauseNoLookUp(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	// The set-up's own events may still be coming, and cause look-ups in the first rounds.
	var round byte
	labtest.Eventually(t, "routes to come without a look-up", func() bool {
		before := r.requests()
		r.addUnrelatedRoutes(20 + round%100)
		round++
		r.expectMAC(1)
		return r.requests() == before
	})
	labtest.Must(t, r.host.SetRoute(backends, gateway(2)))
	r.expectMAC(2)
}

func TestChangesAreFoundAfterAnOverflow(t *testing.T) {
	t.Parallel()
	for name, change := range map[string]func(*rig){
		"route":     func(r *rig) { labtest.Must(r.t, r.host.SetRoute(backends, gateway(2))) },
		"neighbour": func(r *rig) { r.setMAC(1, 2) },
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			r := newRig(t)
			labtest.Must(t, unix.SetsockoptInt(r.watcher.socket.fd, unix.SOL_SOCKET, unix.SO_RCVBUF, 4096))
			func() {
				// The lock holds up the reader, so the queue is full by the time of the change.
				r.watcher.mu.Lock()
				defer r.watcher.mu.Unlock()
				r.addUnrelatedRoutes(20)
				change(r)
			}()
			r.expectMAC(2)

			// Events are read as before.
			r.setMAC(1, 3)
			r.setMAC(2, 3)
			r.expectMAC(3)
		})
	}
}

func TestARefreshThatFailsIsTriedAgain(t *testing.T) {
	t.Parallel()
	var calls atomic.Int32
	var w *watcher
	labtest.Must(t, labtest.Namespace(t).Do(func() (err error) {
		w, err = newWatcher(routeGroups, func() error {
			calls.Add(1)
			return unix.ENOMEM
		}, slog.New(slog.DiscardHandler))
		return err
	}))
	defer w.close()
	w.wakeAt(time.Now())
	labtest.Eventually(t, "a second call", func() bool { return calls.Load() > 1 })
}
