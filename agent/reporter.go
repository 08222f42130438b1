package agent

import (
	"context"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"fairlead/agent/internal/backend"
	"fairlead/agent/internal/engine"
	"fairlead/agent/internal/follow"
	"fairlead/agent/internal/probe"
	"fairlead/internal/report"
	"fairlead/internal/site"
	"fairlead/internal/snapshot"
	"fairlead/internal/wait"
)

const (
	// For eagerTime after a new snapshot a backend reports at every tick, since changes wait for its lists.
	eagerTime = 2 * time.Second
	// stillTime is how long a drained backend must get no packet to say that it gets none.
	stillTime = 2 * time.Second
	// listingShare keeps the listing of sockets on a busy backend to one part in so many of a core.
	listingShare = 20
	// restingShare is the same while no decision waits for the list, which then only gives operators their counts.
	restingShare = 1000
)

// account is the loop's part of a report.
type account struct {
	report.Report
	// snapshot is the one that Applied names, or nil.
	snapshot *snapshot.Snapshot
	// unapplied says why that is not the newest.
	unapplied error
	// unreachable says why routers do not send the host what it asks for.
	unreachable error
	mayAnnounce bool
	passes      uint64
	// The counters are for metrics, which have more detail than reports.
	balancer, backend engine.Counters
}

// reporter sends the loop's last account together with what a backend measures, on a schedule of its own, so that
// a slow pass is not taken for silence and a slow listing delays no pass.
type reporter struct {
	follower *follow.Follower
	latest   atomic.Pointer[account]
	changed  chan struct{}

	// prober is nil on a host that is no balancer, and the next two on one that is no backend.
	prober  *probe.Prober
	backend *backend.Receiver
	watcher *backend.Watcher

	cpu      backend.CPUMeter
	usage    *site.Usage
	usageErr error
	// listed is when the last listing began, and cost the processor time that it took.
	listed time.Time
	cost   time.Duration
	// packets has the last count of each service in which the host is drained, and when that was new.
	packets map[string]count
}

type count struct {
	n    uint64
	rose time.Time
}

func (r *reporter) set(a *account) {
	if last := r.latest.Swap(a); last == nil || !a.Repeats(&last.Report) {
		wait.Wake(r.changed)
	}
}

func (r *reporter) run(ctx context.Context) {
	var last *snapshot.Snapshot
	var eagerUntil time.Time
	var serial uint64
	pause := time.Second
	for {
		select {
		case <-ctx.Done():
			return
		case <-r.changed:
		case <-time.After(pause):
		}
		a := r.latest.Load()
		if a == nil {
			continue
		}
		sent := a.Report
		if a.snapshot != last {
			last, eagerUntil = a.snapshot, time.Now().Add(eagerTime)
		}
		receipt, heard := r.follower.Receipt()
		pause = receipt.Pause(time.Now())
		if r.watcher != nil && a.snapshot != nil {
			r.measure(a, &sent, receipt.Settled, receipt.AtRest && receipt.Applied >= a.snapshot.Sequence && time.Since(heard) < report.TrustTime)
			if time.Now().Before(eagerUntil) {
				pause = tickTime
			}
		}
		if r.prober != nil {
			addFindings(&sent, r.prober.Findings())
		}
		for _, flow := range receipt.WaitedFor {
			if heard, closed := a.balancer.Closed[flow]; closed {
				sent.Closed = append(sent.Closed, report.Entry{Flow: flow, Heard: heard})
			}
		}
		serial++
		sent.Serial, sent.Clock = serial, time.Now()
		r.follower.Report(&sent)
	}
}

// measure adds a backend's connections and load to a report.
func (r *reporter) measure(a *account, report *report.Report, settled uint64, atRest bool) {
	now := time.Now()
	// A list is in terms of the applied snapshot, so it cannot speak for a later one.
	r.watcher.Settled(min(settled, a.snapshot.Sequence), now)
	pause := listingShare * r.cost
	if atRest {
		pause = restingShare * r.cost
	}
	if now.Sub(r.listed) >= min(pause, time.Minute) {
		r.listed, r.cost = now, cpuTime(func() { r.usage, r.usageErr = r.watcher.Usage(a.snapshot, a.Name, now) })
	}
	report.Usage, report.Load = r.usage, r.cpu.Read(now)
	report.Verdicts, report.Receiving = r.backend.Judge.Verdicts(), r.receiving(a, now)
	if r.usageErr != nil {
		report.Problems = append(slices.Clip(report.Problems), "cannot list connections, so changes wait: "+r.usageErr.Error())
	}
}

// receiving names the services in which the host is drained, and has lately got packets all the same.
func (r *reporter) receiving(a *account, now time.Time) (services []string) {
	before, read := r.packets, sync.OnceValues(r.backend.Packets)
	r.packets = map[string]count{}
	for _, svc := range a.snapshot.Services {
		if !slices.ContainsFunc(svc.Backends, func(b snapshot.Backend) bool { return b.Name == a.Name && b.Drain.Done }) {
			continue
		}
		counts, err := read()
		last, known := before[svc.Name]
		if !known || err != nil || last.n != counts[svc.Name] {
			last = count{counts[svc.Name], now}
		}
		r.packets[svc.Name] = last
		if now.Sub(last.rose) < stillTime {
			services = append(services, svc.Name)
		}
	}
	return services
}

// cpuTime returns the processor time that f takes. The clock would also count a pause of the whole process.
func cpuTime(f func()) time.Duration {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	var before, after unix.Timespec
	// Neither fails, since every kernel has this clock.
	_ = unix.ClockGettime(unix.CLOCK_THREAD_CPUTIME_ID, &before)
	f()
	_ = unix.ClockGettime(unix.CLOCK_THREAD_CPUTIME_ID, &after)
	return time.Duration(after.Nano() - before.Nano())
}
