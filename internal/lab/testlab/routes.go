// Package testlab adds to a lab what only tests need: BIRD or FRR as the router, and control of the router's routes.
// The fairlead program does not link it.
package testlab

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"sync"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netns"
	"go4.org/netipx"

	"fairlead/internal/lab"
	"fairlead/internal/site"
)

// steerMetric is lower than lab.BGPMetric, so steered routes win.
const steerMetric = 1

// Steer sends a VIP's packets to these hosts, whatever BGP says. With none, BGP decides again.
func Steer(l *lab.Lab, vip netip.Addr, hosts ...*lab.Host) error {
	var via []netip.Addr
	for _, h := range hosts {
		if vip.Is4() {
			via = append(via, h.IPv4)
		} else {
			via = append(via, h.IPv6)
		}
	}
	return l.Router.SetRouteMetric(site.Single(vip), steerMetric, via...)
}

// LimitClientMTU narrows the path towards the client without the client
// knowing, so that the router answers larger replies with "packet too big".
func LimitClientMTU(l *lab.Lab, mtu int) error {
	for _, address := range []netip.Addr{l.Client.IPv4, l.Client.IPv6} {
		current, err := l.Router.Netlink.RouteGet(address.AsSlice())
		if err != nil {
			return fmt.Errorf("find the route to %s: %w", address, err)
		}
		route := &netlink.Route{Dst: netipx.AddrIPNet(address), LinkIndex: current[0].LinkIndex, MTU: mtu, MTULock: true}
		if err := l.Router.Netlink.RouteReplace(route); err != nil {
			return fmt.Errorf("limit the MTU towards %s: %w", address, err)
		}
	}
	return nil
}

// marker is a prefix that only a RouteWatch uses.
var marker = netip.MustParsePrefix("192.0.2.255/32")

// RouteWatch records every change to the router's BGP routes, however brief.
type RouteWatch struct {
	lab *lab.Lab

	mu      sync.Mutex
	changed []netip.Prefix
}

// Watch starts a RouteWatch, which lasts as long as the lab.
func Watch(l *lab.Lab) (*RouteWatch, error) {
	w := &RouteWatch{lab: l}
	updates, done := make(chan netlink.RouteUpdate), make(chan struct{})
	if err := netlink.RouteSubscribeAt(netns.NsHandle(l.Router.Fd()), updates, done); err != nil {
		return nil, fmt.Errorf("watch the router's routes: %w", err)
	}
	l.OnClose(func() { close(done) })
	go func() {
		for update := range updates {
			if prefix, ok := netipx.FromStdIPNet(update.Dst); ok && (update.Priority == lab.BGPMetric || prefix == marker) {
				w.mu.Lock()
				w.changed = append(w.changed, prefix)
				w.mu.Unlock()
			}
		}
	}()
	return w, nil
}

func (w *RouteWatch) count(prefix netip.Prefix) int {
	w.mu.Lock()
	defer w.mu.Unlock()
	return len(slices.DeleteFunc(slices.Clone(w.changed), func(p netip.Prefix) bool { return p != prefix }))
}

// Quiet returns an error if the route to any of these VIPs has come, gone or changed since the watch began.
func (w *RouteWatch) Quiet(ctx context.Context, vips ...netip.Addr) error {
	// Updates arrive in order, so once the marker's have arrived, every earlier one has too.
	before, r := w.count(marker), w.lab.Router
	err := errors.Join(r.SetRoute(marker, w.lab.Client.IPv4), r.SetRoute(marker), w.lab.Await(ctx, func() error {
		if w.count(marker) < before+2 {
			return errors.New("the watch of the router's routes has stopped")
		}
		return nil
	}))
	for _, vip := range vips {
		if n := w.count(site.Single(vip)); n > 0 {
			err = errors.Join(err, fmt.Errorf("the router's route to %s changed %d times", vip, n))
		}
	}
	return err
}
