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
	via := w.balancers[r.IntN(balancerCount)]
	if anywhere := r.IntN(w.Backends); w.foreign && (via.view.svc.Stage == site.Standby || r.IntN(2) == 0) {
		c.backend = anywhere
	} else {
		first := w.firstHop(via, &c)
		if first == nil {
			return false
		}
		v := first.view
		switch _, rank := w.standIns(first, c.bucketIn(v)); {
		case rank > 0 && via.plan.Out[serviceName] != nil:
			w.result.StoodIn++
		case rank > 0:
		// A host that knows better than the balancer hands the SYN to the bucket's current backend.
		case w.trusts(first) || v.svc.Backends[slices.Index(v.numbers, first.number)].Drain.Done:
			first = w.receiver(v, v.slots.Current[c.bucketIn(v)])
		}
		if first != nil && first.view == v && w.during(first.stopped) && !first.translates() {
			first = w.relieve(first, c.bucketIn(v))
		}
		if first == nil || w.during(first.stopped) {
			return false
		}
		c.backend = first.number
	}
	w.open = append(w.open, c)
	w.result.Connections++
	return true
}

// relieve returns the backend to which a host whose application has stopped passes a SYN, or nil.
func (w *churn) relieve(h *host, bucket int) *host {
	h.doubt(w.now, time.Minute)
	standIns, rank := w.standIns(h, bucket)
	return w.receiver(h.view, append(standIns, h.view.slots.Current[bucket])[rank])
}

// firstHop returns the backend to which a balancer sends a connection's packets, or nil if that gets none.
func (w *churn) firstHop(via *host, c *connection) *host {
	v := via.view
	backend, out := v.slots.Current[c.bucketIn(v)], via.plan.Out[serviceName]
	if slices.Contains(out, backend) {
		backend = v.standIns().Pick(backend, c.bucketIn(v), out)
	}
	if first := w.receiver(v, backend); first != nil && !w.during(via.severed[first.number]) {
		return first
	}
	return nil
}

// receiver returns a backend of a view, or nil if that takes no packet.
func (w *churn) receiver(v *view, backend uint16) *host {
	if backend == table.None || !w.receives(w.backends[v.numbers[backend]]) {
		return nil
	}
	return w.backends[v.numbers[backend]]
}

// sure reports whether a host resets a connection of this bucket that no holder claims.
func (w *churn) sure(h *host, bucket int) bool {
	v := h.view
	current := v.slots.Current[bucket] != table.None && v.numbers[v.slots.Current[bucket]] == h.number
	return current && (w.trusts(h) || w.Without == Trust) && (!v.svc.Learning() || w.Without == Learning)
}

// standIns returns those of a bucket unless the host is sure, and its place among them from 1, or 0.
func (w *churn) standIns(h *host, bucket int) (ranking []uint16, rank int) {
	v := h.view
	if v.slots.Current[bucket] == table.None || w.sure(h, bucket) {
		return nil, 0
	}
	for _, backend := range v.standIns().Of(v.slots.Current[bucket], bucket) {
		if backend != table.None {
			ranking = append(ranking, backend)
		}
	}
	return ranking, 1 + slices.IndexFunc(ranking, func(backend uint16) bool { return v.numbers[backend] == h.number })
}

func (w *churn) receives(h *host) bool {
	return !w.during(h.dead) && slices.Contains(h.view.numbers, h.number)
}

// fate is what becomes of a packet.
type fate int

const (
	delivered fate = iota
	// deliveredInDoubt is by way of a stand-in, which is asked only for as long as the first hop is unsure.
	deliveredInDoubt
	dropped
	reset
)

// forward sends a packet of every connection through every balancer, since routers may choose any.
func (w *churn) forward() {
	if !w.running {
		return
	}
	var routes []*host
	for _, via := range w.balancers {
		same := func(o *host) bool { return o.view == via.view && len(o.plan.Out) == 0 && len(o.severed) == 0 }
		if via.announces() && (!same(via) || !slices.ContainsFunc(routes, same)) {
			routes = append(routes, via)
		}
	}
	for i := range w.open {
		c := &w.open[i]
		worst := delivered
		for n := 0; n < len(routes) && c.checked != w.epoch; n++ {
			worst = max(worst, w.deliver(c, routes[n]))
		}
		w.result.Packets++
		switch {
		case worst <= deliveredInDoubt:
			c.heard = w.now
			if worst == delivered {
				c.checked = w.epoch
			}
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
func (w *churn) deliver(c *connection, via *host) fate {
	first := w.firstHop(via, c)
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
		case holder.number == c.backend && !slices.ContainsFunc(w.listed, func(b uint16) bool { return v.numbers[b] == c.backend }):
			return deliveredInDoubt
		case holder.number == c.backend:
			return delivered
		case w.hides(holder, c):
			return reset
		}
	}
	if w.sure(first, bucket) {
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
	ask := func(backends []uint16, those func(uint16) bool) {
		for _, backend := range backends {
			if h := w.backends[v.numbers[backend]]; h != first && those(backend) && !slices.Contains(w.asked, h) {
				w.asked = append(w.asked, h)
			}
		}
	}
	standIns, rank := w.standIns(first, bucket)
	ask(w.listed, func(b uint16) bool { return !svc.Backends[b].Doubtful() && (rank == 0 || b != v.slots.Current[bucket]) })
	ask(standIns[rank:], func(b uint16) bool { return !slices.Contains(w.listed, b) })
	ask(w.listed, func(uint16) bool { return true })
	ask(standIns, func(uint16) bool { return true })
	return w.asked
}

func (w *churn) hides(h *host, c *connection) bool {
	if w.Without != ClosedSockets {
		return false
	}
	closed, found := w.closed[c.client]
	return found && closed.backend == h.number && w.now.Before(closed.until)
}
