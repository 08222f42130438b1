package backend

import (
	"errors"
	"fmt"
	"os"
	"slices"
	"strconv"
	"strings"
	"sync/atomic"
	"time"

	"fairlead/internal/site"
	"fairlead/internal/snapshot"
)

// cookieLifetime is how long the kernel honours a SYN cookie, which no socket shows until the client answers.
const cookieLifetime = 2 * time.Minute

// Watcher makes a backend's usage reports. It is not safe for concurrent use.
//
// Once a snapshot is settled, no balancer sends new connections to a backend that it made a holder. After a grace
// period those that were under way have their sockets, so a listing is complete for that snapshot's buckets.
type Watcher struct {
	grace time.Duration
	// interfaces and translates are the Receiver's.
	interfaces []string
	translates *atomic.Bool
	// readings rise in both number and time.
	readings []reading
	// cookies is the kernel's count of SYN cookies sent, and cookiesRose the time at which it was seen to change.
	cookies     uint64
	cookiesRose time.Time
}

// reading is a settled number, and the time at which it was first read.
type reading struct {
	sequence uint64
	at       time.Time
}

// Settled records the settled sequence number that the conductor has just given.
func (w *Watcher) Settled(sequence uint64, now time.Time) {
	if n := len(w.readings); n > 0 {
		switch last := w.readings[n-1].sequence; {
		case sequence == last:
			return
		case sequence < last:
			// The conductor has started over, or taken its word back. Earlier numbers no longer say anything.
			w.readings = nil
		}
	}
	w.readings = append(w.readings, reading{sequence, now})
	for len(w.readings) > 1 && now.Sub(w.readings[1].at) >= max(w.grace, cookieLifetime) {
		w.readings = w.readings[1:]
	}
}

// Usage lists the backend's connections in the calling thread's network namespace. now must not be later than the call.
func (w *Watcher) Usage(s *snapshot.Snapshot, backend string, now time.Time) (*site.Usage, error) {
	cookies, err := cookiesSent()
	if err != nil {
		return nil, fmt.Errorf("count SYN cookies: %w", err)
	}
	settled := w.matured(cookies, now)
	t := newTally(s, backend, w.interfaces)
	if err := t.list(); err != nil {
		return nil, err
	}
	if t.translated > 0 {
		w.translates.Store(true)
	}
	return t.usage(settled), nil
}

// matured returns the newest number that was read long enough ago, or 0.
func (w *Watcher) matured(cookies uint64, now time.Time) uint64 {
	// Cookies from before the first look are of unknown age, and so count as new.
	if cookies != w.cookies {
		w.cookies, w.cookiesRose = cookies, now
	}
	wait := w.grace
	if w.cookies > 0 && now.Sub(w.cookiesRose) < cookieLifetime {
		wait = max(wait, cookieLifetime)
	}
	for _, r := range slices.Backward(w.readings) {
		if now.Sub(r.at) >= wait {
			return r.sequence
		}
	}
	return 0
}

func cookiesSent() (uint64, error) {
	const path = "/proc/thread-self/net/netstat"
	text, err := os.ReadFile(path)
	if err != nil {
		return 0, err
	}
	// Each line of names is followed by a line of values.
	column := -1
	for line := range strings.Lines(string(text)) {
		fields := strings.Fields(line)
		if column >= 0 && column < len(fields) {
			return strconv.ParseUint(fields[column], 10, 64)
		}
		column = slices.Index(fields, "SyncookiesSent")
	}
	return 0, errors.New(path + " has no SyncookiesSent")
}
