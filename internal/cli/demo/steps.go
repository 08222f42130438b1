package demo

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"fairlead/internal/lab"
	"fairlead/internal/lab/guest"
	"fairlead/internal/report"
	"fairlead/internal/site"
	"fairlead/internal/snapshot"
	"fairlead/internal/wait"
)

// enough is the number of new connections after which a change counts as seen.
const enough = 20

var vips = []netip.Addr{lab.VIP4, lab.VIP6}

func (d *demo) note(format string, args ...any) { d.View.Note(fmt.Sprintf(format, args...)) }

func names(hosts []*lab.Host) string { return strings.Join(lab.Names(hosts), ", ") }

// command runs fairlead on the conductor's host, as an operator would.
func (d *demo) command(ctx context.Context, args ...string) error {
	d.View.Command("fairlead " + strings.Join(args, " "))
	return d.Conductor.Fairlead(ctx, append(args, "--conductor", d.Conductor.Socket())...).Err()
}

func (d *demo) start(ctx context.Context) error {
	d.View.Step("Start a router, a conductor, two balancers and their backends")
	if err := d.WriteServices(d.service(d.backends...)); err != nil {
		return err
	}
	err := d.Start(ctx)
	if err == nil {
		err = d.Await(ctx, func() error { return d.Serving(ctx) })
	}
	if err != nil {
		if slices.ContainsFunc(d.balancers, func(h *lab.Host) bool { return h.Engines[0] == site.IPVS && !h.Running() }) {
			return fmt.Errorf("%w\nOn a kernel without IPVS or FOU, use --engines xdp, or `make demo GUEST=1`", err)
		}
		return err
	}
	for _, vip := range vips {
		hops, err := d.Router.NextHops(vip)
		if err != nil {
			return err
		}
		d.note("The router learned %s over BGP from %s.", vip, names(hops))
	}
	return nil
}

func (d *demo) fetch(ctx context.Context) error {
	d.View.Step("Fetch a page from each VIP")
	for _, vip := range vips {
		answer, err := d.Client.Get(ctx, vip)
		if err != nil {
			return err
		}
		seen := answer.Client.Addr().Unmap()
		if seen != d.Client.AddressFor(vip) {
			return fmt.Errorf("backend %s saw the client as %s", answer.Backend, seen)
		}
		d.note("http://%s: backend %s saw the client's own address, %s.", netip.AddrPortFrom(vip, lab.HTTPPort), answer.Backend, seen)
	}
	return nil
}

func (d *demo) crash(ctx context.Context) error {
	victim, rate := d.backends[0], 100
	load := lab.Load{NewPerSecond: rate, Timeout: 30 * time.Second}
	if guest.Inside() {
		// At a fixed rate, connections would pile up whenever an emulated processor falls behind.
		rate, load.NewPerSecond, load.NewEvery = 2, 0, 500*time.Millisecond
	}
	d.View.Step(fmt.Sprintf("Kill the application on backend %s, under %d new connections a second", victim.Name, rate))
	traffic, err := d.StartTraffic(ctx, load)
	if err != nil {
		return err
	}
	awaitMore := func() error {
		before := traffic.Report().Opened
		return d.Await(ctx, func() error {
			if traffic.Report().Opened < before+rate {
				return errors.New("new connections do not open")
			}
			return nil
		})
	}
	// The redirector learns which ports to guard one pass after the snapshot, so some connections come in between.
	err = errors.Join(d.Await(ctx, func() error { return d.judgesItself(ctx, victim) }), awaitMore())
	victim.Server.Stop()
	err = errors.Join(err, d.awaitShare(ctx, victim, func(share float64) bool { return share == 0 }), awaitMore())
	r := traffic.Finish()
	d.duringCrash = r
	d.note("Its agent took it out. Of %d connections, %d were refused and %d died with it; the slowest took %.1f s.",
		r.Opened+r.Refused, r.Rejected, r.Refused-r.Rejected, r.SlowestNew.Seconds())
	if err := errors.Join(err, victim.Server.Start()); err != nil {
		return err
	}
	d.note("The application starts again, and gets its share back.")
	return d.awaitShare(ctx, victim, func(share float64) bool { return share >= 1/float64(len(d.backends)+1) })
}

// judgesItself fails until the site has settled on a snapshot that has the backend's agent check its application.
func (d *demo) judgesItself(ctx context.Context, backend *lab.Host) error {
	published, err := d.Conductor.Snapshot(ctx)
	if err == nil && (published.Services[0].Check == nil || !published.Services[0].Direct) {
		err = fmt.Errorf("%s does not check itself yet", backend.Name)
	}
	return errors.Join(err, d.Ready(ctx))
}

// connect starts traffic that lasts as long as ctx.
func (d *demo) connect(ctx context.Context) error {
	load := lab.Load{
		VIPs: []netip.Addr{lab.VIP4}, // the router can tell which way an IPv4 flow goes
		Busy: 120, Interval: time.Second, NewEvery: 50 * time.Millisecond, Timeout: 10*d.HoldTime + 10*time.Second,
	}
	if guest.Inside() {
		// More would starve the daemons of an emulated processor.
		load.Busy, load.Interval, load.NewEvery = 40, 2*time.Second, 200*time.Millisecond
	}
	d.View.Step(fmt.Sprintf("Keep %d connections busy, while short ones come and go", load.Busy))
	traffic, err := d.StartTraffic(ctx, load)
	if err == nil {
		d.traffic.Store(traffic)
	}
	return err
}

// watchNew waits for enough new connections, and returns their number by backend.
func (d *demo) watchNew(ctx context.Context) (total int, byBackend map[string]int, err error) {
	before := d.traffic.Load().Report()
	err = d.Await(ctx, func() error {
		now := d.traffic.Load().Report()
		total, byBackend = now.Opened-before.Opened, now.OpenedByBackend
		if total+now.Refused-before.Refused < enough {
			return errors.New("new connections do not open")
		}
		return nil
	})
	for backend, n := range before.OpenedByBackend {
		byBackend[backend] -= n
	}
	return total, byBackend, err
}

// awaitShare waits until the kernels have a table in which a backend's share of new connections is as wanted.
func (d *demo) awaitShare(ctx context.Context, backend *lab.Host, wanted func(share float64) bool) error {
	return d.Await(ctx, func() error {
		status, err := d.Conductor.Status(ctx)
		if err != nil {
			return err
		}
		if share := backendIn(&status, backend.Name).Share; !wanted(share) {
			return fmt.Errorf("backend %s has %.0f%% of the table", backend.Name, 100*share)
		}
		return d.Ready(ctx)
	})
}

// displaced returns a test for connections whose buckets have gone to another backend, and their number.
func (d *demo) displaced(ctx context.Context) (is func(lab.ConnReport) bool, n int, err error) {
	published, err := d.Conductor.Snapshot(ctx)
	if err != nil {
		return nil, 0, err
	}
	finder := snapshot.NewFinder(published)
	is = func(conn lab.ConnReport) bool {
		to, err := finder.Find(conn.Flow)
		return conn.Err == nil && err == nil && to.Current != conn.Backend
	}
	for _, conn := range d.traffic.Load().Check().Conns {
		if is(conn) {
			n++
		}
	}
	return is, n, nil
}

func (d *demo) drain(ctx context.Context) error {
	leaver, traffic := d.backends[len(d.backends)-1], d.traffic.Load()
	d.View.Step("Drain backend " + leaver.Name)
	if err := d.command(ctx, "drain", leaver.Name); err != nil {
		return err
	}
	if err := d.awaitShare(ctx, leaver, func(share float64) bool { return share == 0 }); err != nil {
		return err
	}
	total, byBackend, err := d.watchNew(ctx)
	if err != nil {
		return err
	}
	isDisplaced, _, err := d.displaced(ctx)
	if err != nil {
		return err
	}
	d.note("Of %d new connections it got %d. Its %d old ones still work.", total, byBackend[leaver.Name], traffic.Report().ByBackend[leaver.Name])

	// Their clients finish a few at a time, and connect again.
	for more := true; more; {
		quota := 4
		traffic.Renew(func(conn lab.ConnReport) bool {
			if quota == 0 || !isDisplaced(conn) {
				return false
			}
			quota--
			return true
		})
		more = quota == 0
		if !wait.Sleep(ctx, frameTime) {
			return context.Cause(ctx)
		}
	}
	if err := d.command(ctx, "drain", leaver.Name, "--wait"); err != nil {
		return err
	}
	d.note("Its clients have finished, so it is safe to power it off.")
	return nil
}

func (d *demo) add(ctx context.Context) error {
	d.View.Step("Add backend " + d.spare.Name)
	backends := append(slices.Clone(d.backends), d.spare)
	if err := d.WriteServices(d.service(backends...)); err != nil {
		return err
	}
	if err := d.command(ctx, "apply", filepath.Base(d.ServicesFile())); err != nil {
		return err
	}
	// One of the backends is drained, so this is most of a fair share.
	if err := d.awaitShare(ctx, d.spare, func(share float64) bool { return share >= 1/float64(len(backends)) }); err != nil {
		return err
	}
	total, byBackend, err := d.watchNew(ctx)
	if err != nil {
		return err
	}
	_, displaced, err := d.displaced(ctx)
	if err != nil {
		return err
	}
	d.note("Of %d new connections it got %d.", total, byBackend[d.spare.Name])
	if displaced == 0 {
		d.note("It took only buckets that held no connection.")
	} else {
		d.note("%d old ones now hash elsewhere, and still reach their backends.", displaced)
	}
	return nil
}

func (d *demo) cut(ctx context.Context) error {
	victim, traffic := d.balancers[0], d.traffic.Load()
	d.View.Step(fmt.Sprintf("Kill balancer %s: cut its link, with no BGP goodbye", victim.Name))
	if err := d.awaitBFD(ctx, victim); err != nil {
		return err
	}
	before := traffic.Report()
	carried := d.byBalancer(before)[victim.Name]
	began := time.Now()
	if err := victim.Crash(); err != nil {
		return err
	}
	if err := d.awaitDropped(ctx, victim); err != nil {
		return err
	}
	d.failover = time.Since(began)
	if d.BFD > 0 {
		d.note("BFD, at %s × 3, made the router drop it after %.2f s. BGP's hold time is %s.", d.BFD, d.failover.Seconds(), d.HoldTime)
	} else {
		d.note("The router's %s hold timer expired after %.1f s.", d.HoldTime, d.failover.Seconds())
	}
	after := traffic.Check()
	d.note("The %d connections on %s moved to %s. With TCP's back-off, the longest paused %.1f s.",
		carried, victim.Name, names(d.balancers[1:]), after.LongestPause.Seconds())
	d.note("Meanwhile %d long-lived connections broke, %d new ones opened, and %d were refused.",
		after.Broken-before.Broken, after.Opened-before.Opened, after.Refused-before.Refused)
	return nil
}

func (d *demo) awaitBFD(ctx context.Context, balancer *lab.Host) error {
	if d.BFD == 0 {
		return nil
	}
	return d.Await(ctx, func() error {
		r, err := balancer.Report(ctx)
		if err == nil && (len(r.Peers) == 0 || r.Peers[0].BFD != report.BFDUp) {
			return fmt.Errorf("BFD with %s is not up", balancer.Name)
		}
		return errors.Join(err, d.Ready(ctx))
	})
}

// awaitDropped looks more often than Await, since the wait is measured.
func (d *demo) awaitDropped(ctx context.Context, balancer *lab.Host) error {
	for _, vip := range vips {
		for {
			hops, err := d.Router.NextHops(vip)
			if err != nil {
				return err
			}
			if !slices.Contains(hops, balancer) {
				break
			}
			if !wait.Sleep(ctx, 10*time.Millisecond) {
				return fmt.Errorf("the router still sends %s to %s: %w", vip, balancer.Name, context.Cause(ctx))
			}
		}
	}
	return nil
}
