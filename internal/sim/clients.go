package sim

import (
	"net/netip"
	"slices"
	"time"

	"fairlead/internal/site"
	"fairlead/internal/snapshot"
	"fairlead/internal/table"
)

const (
	// handshake is the longest that a connection stays out of its backend's list of sockets.
	handshake = 4 * time.Second
	// giveUpTime is how long a client goes on sending a packet that gets no answer.
	giveUpTime   = 2 * time.Minute
	timeWaitTime = time.Minute
)

type connection struct {
	client        netip.AddrPort
	backend       int
	long          bool
	visible, ends time.Time
	// heard is when a packet last got through.
	heard time.Time
	// checked is the epoch in which its packets were last seen to arrive through every balancer, and hops is how many
	// trips between backends its last one made.
	checked, hops int
	// shortcut is the holder that the first hop named by shortcutAt asks ahead of the others.
	shortcut, shortcutAt *host
	// bucket is its own in a table of this shape.
	shape  snapshot.Shape
	bucket int
}

func (c *connection) bucketIn(v *view) int {
	if c.shape != v.shape {
		c.shape, c.bucket = v.shape, v.shape.Bucket(c.client)
	}
	return c.bucket
}

// closedSocket is a socket in TIME_WAIT.
type closedSocket struct {
	backend int
	until   time.Time
}

type clients struct {
	running bool
	// foreign says that another balancer still opens some connections.
	foreign bool
	// used says which of the first table's buckets clients use.
	used func(netip.AddrPort) bool
	open []connection
	// missing counts the long-lived connections that have ended and are yet to be replaced.
	missing  int
	closed   map[netip.AddrPort]closedSocket
	reusable []netip.AddrPort
	// epoch rises whenever a packet's path may have changed.
	epoch int
	// listed and asked are scratch space for path.
	listed []uint16
	asked  []*host
}

func (w *churn) startClients() {
	first := w.conductor.view.shape
	w.clients = clients{running: true, foreign: w.Takeover, epoch: 1, closed: map[netip.AddrPort]closedSocket{}}
	buckets := first.Size()
	if w.PerBucket >= 1 {
		buckets = min(buckets, w.Buckets)
	}
	w.used = func(client netip.AddrPort) bool { return first.Bucket(client) < buckets }
	w.missing = int(w.PerBucket * float64(buckets))
}

func (w *churn) stopClients() {
	w.running, w.open = false, nil
	for _, h := range w.backends {
		h.usage = nil
	}
}

// forget ends the connections of a backend that has died.
func (w *churn) forget(h *host) {
	w.epoch++
	for i := range w.open {
		if c := &w.open[i]; c.backend == h.number {
			c.ends = w.now
		}
	}
}

func (w *churn) openAndClose() {
	if !w.running {
		return
	}
	w.open = slices.DeleteFunc(w.open, func(c connection) bool {
		ended := !c.ends.After(w.now)
		if ended || c.visible.Equal(w.now) {
			w.backends[c.backend].usage = nil
		}
		if ended && c.long {
			w.missing++
		}
		if ended && !w.during(w.backends[c.backend].dead) {
			w.closed[c.client], w.reusable = closedSocket{c.backend, w.now.Add(timeWaitTime)}, append(w.reusable, c.client)
		}
		return ended
	})
	for range w.missing {
		if w.connect(w.LongLife, true) {
			w.missing--
		}
	}
	for range w.Rate {
		w.connect(shortLife, false)
	}
}

func (w *churn) newClient() netip.AddrPort {
	r := w.traffic
	if n := len(w.reusable); n > 0 && r.IntN(4) == 0 {
		client := w.reusable[n-1]
		w.reusable = w.reusable[:n-1]
		return client
	}
	for {
		a := r.Uint64()
		if client := netip.AddrPortFrom(netip.AddrFrom4([4]byte{100, byte(a), byte(a >> 8), byte(a >> 16)}), uint16(a>>24)); w.used(client) {
			return client
		}
	}
}

// connect sends a SYN, and reports whether a backend took it.
func (w *churn) connect(life time.Duration, long bool) bool {
	r := w.traffic
	c := connection{client: w.newClient(), long: long, ends: w.now.Add(lifetime(r, life)), heard: w.now}
	c.visible = w.now.Add(time.Duration(1+r.IntN(int(handshake/time.Second))) * time.Second)
	via := w.balancers[r.IntN(balancerCount)].view
	if anywhere := r.IntN(w.Backends); w.foreign && (via.svc.Stage == site.Standby || r.IntN(2) == 0) {
		c.backend = anywhere
	} else {
		first := w.receiver(via, &c)
		if first == nil {
			return false
		}
		// A host that knows better than the balancer hands the SYN to the bucket's current backend.
		if w.now.Before(first.trusted) || first.view.svc.Backends[slices.Index(first.view.numbers, first.number)].Drain.Done {
			first = w.receiver(first.view, &c)
		}
		if first == nil {
			return false
		}
		c.backend = first.number
	}
	w.open = append(w.open, c)
	w.result.Connections++
	return true
}

// receiver returns the current backend of a connection's bucket by one host's table, or nil if that takes no packet.
func (w *churn) receiver(v *view, c *connection) *host {
	current := v.slots.Current[c.bucketIn(v)]
	if current == table.None || !w.receives(w.backends[v.numbers[current]]) {
		return nil
	}
	return w.backends[v.numbers[current]]
}

func (w *churn) receives(h *host) bool {
	return !w.during(h.dead) && slices.Contains(h.view.numbers, h.number)
}

// fate is what becomes of a packet.
type fate int

const (
	delivered fate = iota
	dropped
	reset
)

// forward sends a packet of every connection through every balancer, since routers may choose any.
func (w *churn) forward() {
	if !w.running {
		return
	}
	var views []*view
	for _, via := range w.balancers {
		if via.view.svc.AnnouncedBy(via.name) && !slices.Contains(views, via.view) {
			views = append(views, via.view)
		}
	}
	for i := range w.open {
		c := &w.open[i]
		worst := delivered
		for n := 0; n < len(views) && c.checked != w.epoch; n++ {
			worst = max(worst, w.deliver(c, views[n]))
		}
		w.result.Packets++
		switch {
		case worst == delivered:
			c.checked, c.heard = w.epoch, w.now
			w.result.PassedOn, w.result.Hops = w.result.PassedOn+min(1, c.hops), w.result.Hops+c.hops
			c.hops = min(1, c.hops) // the next one has a shortcut
		case worst == dropped && w.now.Sub(c.heard) < giveUpTime:
			w.result.Stalled++
		default:
			w.result.Broken++
			c.ends = w.now
		}
	}
}

// deliver does what the redirectors do with a packet that is no SYN.
func (w *churn) deliver(c *connection, via *view) fate {
	first := w.receiver(via, c)
	c.hops = 0
	switch {
	case first == nil:
		return dropped
	case first.number == c.backend:
		return delivered
	case w.Without == SecondHop || w.hides(first, c):
		return reset
	}
	v := first.view
	bucket := c.bucketIn(v)
	path := w.path(first, bucket, c.client)
	if c.shortcutAt == first && slices.Index(path, c.shortcut) > 0 {
		path = slices.Insert(path, 0, c.shortcut)
	}
	for asked, holder := range path {
		// Each that was asked before has sent the packet back.
		c.hops = 2*asked + 1
		if asked > 0 {
			c.shortcut, c.shortcutAt = holder, first
		}
		switch {
		case !w.receives(holder):
			return dropped
		case holder.number == c.backend:
			return delivered
		case w.hides(holder, c):
			return reset
		}
	}
	current := v.slots.Current[bucket] != table.None && v.numbers[v.slots.Current[bucket]] == first.number
	if current && (w.now.Before(first.trusted) || w.Without == Trust) && (!v.svc.Learning() || w.Without == Learning) {
		return reset
	}
	return dropped
}

// path returns the backends that a host asks, in order.
func (w *churn) path(first *host, bucket int, client netip.AddrPort) []*host {
	v, svc := first.view, first.view.svc
	if w.Without == OldTable {
		svc = new(*svc)
		svc.Other = nil
	}
	w.listed = svc.AppendPath(w.listed[:0], v.slots, bucket, client)
	if w.Without == Lists {
		w.listed = w.listed[:min(len(w.listed), 2)]
	}
	w.asked = w.asked[:0]
	for _, doubtful := range []bool{false, true} {
		for _, backend := range w.listed {
			if h := w.backends[v.numbers[backend]]; h != first && svc.Backends[backend].Doubtful() == doubtful {
				w.asked = append(w.asked, h)
			}
		}
	}
	return w.asked
}

func (w *churn) hides(h *host, c *connection) bool {
	if w.Without != ClosedSockets {
		return false
	}
	closed, found := w.closed[c.client]
	return found && closed.backend == h.number && w.now.Before(closed.until)
}
