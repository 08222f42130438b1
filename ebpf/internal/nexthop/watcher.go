package nexthop

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"fairlead/internal/wait"
)

const (
	// maxDrain is more events than the queue holds. It keeps a flood from holding the lock for ever.
	maxDrain = 1 << 15
	// batchPause lets a flood of events gather, so that they do not wake the reader one by one.
	batchPause = 5 * time.Millisecond
	// recheckDelay is when a change of routes is reported a second time. The kernel announces a deletion just before it
	// makes it, so the first look-up may still find the old route.
	recheckDelay = 200 * time.Millisecond
	// maxRest limits the rest after a refresh, which keeps flapping routes from taking a whole core.
	maxRest    = 250 * time.Millisecond
	retryDelay = time.Second
)

var routeGroups = []int{
	unix.RTNLGRP_LINK, unix.RTNLGRP_NEXTHOP,
	unix.RTNLGRP_IPV4_ROUTE, unix.RTNLGRP_IPV4_RULE, unix.RTNLGRP_IPV4_IFADDR, unix.RTNLGRP_IPV4_NETCONF,
	unix.RTNLGRP_IPV6_ROUTE, unix.RTNLGRP_IPV6_RULE, unix.RTNLGRP_IPV6_IFADDR, unix.RTNLGRP_IPV6_NETCONF,
}

// watcher reads the kernel's events, and keeps a digest of those that are of interest until its owner takes it.
type watcher struct {
	socket *eventSocket
	groups []int
	// due is signalled when there are changes to take, and by alarm.
	due    chan struct{}
	alarm  *time.Timer
	stop   context.CancelFunc
	reader sync.WaitGroup

	mu       sync.Mutex
	want     interest
	pending  changes
	recheck  routeChanges
	overflow bool
}

// newWatcher watches the calling thread's network namespace. It calls refresh, which should take the changes, whenever
// there are some, and again after a failure.
func newWatcher(groups []int, refresh func() error, log *slog.Logger) (*watcher, error) {
	socket, err := openEventSocket()
	if err != nil {
		return nil, fmt.Errorf("open netlink for route events: %w", err)
	}
	ctx, stop := context.WithCancel(context.Background())
	w := &watcher{socket: socket, groups: groups, due: make(chan struct{}, 1), stop: stop}
	w.alarm = time.AfterFunc(time.Hour, func() { wait.Wake(w.due) })
	w.alarm.Stop()
	w.reader.Go(func() { w.read(ctx) })
	go w.follow(ctx, refresh, log)
	return w, nil
}

// close does not wait for a call of refresh, so the owner may hold the lock that refresh takes.
func (w *watcher) close() {
	w.stop()
	w.alarm.Stop()
	w.socket.interrupt()
	w.reader.Wait()
	w.socket.close()
}

// watch sets what is of interest, which must be done before its state is read. With no destination, the kernel sends nothing.
func (w *watcher) watch(want interest) error {
	w.mu.Lock()
	defer w.mu.Unlock()
	if on := len(want.destinations) > 0; on != (len(w.want.destinations) > 0) {
		if err := w.socket.subscribe(w.groups, on); err != nil {
			return fmt.Errorf("subscribe to route events: %w", err)
		}
	}
	w.want = want
	return nil
}

// take returns what has changed since the last call. That includes every change that was complete before this one began.
func (w *watcher) take() changes {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.drain()
	taken := w.pending
	if fresh := w.pending.routes; fresh.any() {
		time.AfterFunc(recheckDelay, func() {
			w.mu.Lock()
			defer w.mu.Unlock()
			w.recheck.add(fresh)
			wait.Wake(w.due)
		})
	}
	w.recheck.add(taken.routes)
	taken.routes = w.recheck
	w.pending, w.recheck = changes{}, routeChanges{}
	return taken
}

// wakeAt has refresh called at a time, or with the zero time only for changes. It replaces what an earlier call said.
func (w *watcher) wakeAt(t time.Time) {
	if t.IsZero() {
		w.alarm.Stop()
	} else {
		w.alarm.Reset(time.Until(t))
	}
}

func (w *watcher) read(ctx context.Context) {
	for {
		w.socket.await()
		w.mu.Lock()
		w.drain()
		if w.pending.any() {
			wait.Wake(w.due)
		}
		w.mu.Unlock()
		if !wait.Sleep(ctx, batchPause) {
			return
		}
	}
}

// drain reads the queued events. The caller holds the lock.
func (w *watcher) drain() {
	for range maxDrain {
		events, err := w.socket.receive()
		// The kernel reports an overflow once, and goes on dropping events until the queue is empty.
		if w.overflow {
			w.pending.lose()
		}
		if errors.Is(err, unix.EAGAIN) {
			w.overflow = false
			return
		}
		w.overflow = w.overflow || err != nil
		for _, event := range events {
			w.pending.note(event, w.want)
		}
	}
}

func (w *watcher) follow(ctx context.Context, refresh func() error, log *slog.Logger) {
	var retry <-chan time.Time
	var lastProblem string
	for {
		select {
		case <-w.due:
		case <-retry:
		case <-ctx.Done():
			return
		}
		start := time.Now()
		err := refresh()
		retry = nil
		if err != nil {
			retry = time.After(retryDelay)
			if err.Error() != lastProblem {
				log.Warn("cannot follow the routes to backends", "error", err)
			}
		}
		lastProblem = fmt.Sprint(err)
		wait.Sleep(ctx, min(3*time.Since(start), maxRest))
	}
}
