package lab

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
)

// marker is a prefix that only a RouteWatch uses.
var marker = netip.MustParsePrefix("192.0.2.255/32")

// RouteWatch records every change to the router's BGP routes, however brief.
type RouteWatch struct {
	router *Router

	mu      sync.Mutex
	changed []netip.Prefix
}

// Watch starts a RouteWatch, which lasts as long as the lab.
func (r *Router) Watch() (*RouteWatch, error) {
	w := &RouteWatch{router: r}
	updates, done := make(chan netlink.RouteUpdate), make(chan struct{})
	if err := netlink.RouteSubscribeAt(netns.NsHandle(r.Fd()), updates, done); err != nil {
		return nil, fmt.Errorf("watch the router's routes: %w", err)
	}
	r.lab.undo = append(r.lab.undo, func() { close(done) })
	go func() {
		for update := range updates {
			if prefix, ok := netipx.FromStdIPNet(update.Dst); ok && (update.Priority == bgpMetric || prefix == marker) {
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
	// News comes in order, so once that of the marker has, none from before it is missing.
	before, r := w.count(marker), w.router
	err := errors.Join(r.SetRoute(marker, r.lab.Client.IPv4), r.SetRoute(marker), r.lab.Await(ctx, func() error {
		if w.count(marker) < before+2 {
			return errors.New("the watch of the router's routes has stopped")
		}
		return nil
	}))
	for _, vip := range vips {
		if n := w.count(single(vip)); n > 0 {
			err = errors.Join(err, fmt.Errorf("the router's route to %s changed %d times", vip, n))
		}
	}
	return err
}
