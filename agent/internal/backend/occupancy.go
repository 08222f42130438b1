package backend

import (
	"errors"
	"fmt"
	"net/netip"
	"os"
	"slices"
	"strconv"
	"strings"
	"time"

	"fairlead/internal/site"
	"fairlead/internal/snapshot"
)

// connection is a flow that this host holds: a TCP socket, a connected UDP socket, or a conntrack entry that translates
// a VIP. TIME_WAIT is left out: both sides have closed and all data is acknowledged, so the worst that losing the bucket
// can do is to answer a repeated FIN with a reset, and that is not worth holding every drain for a minute or two.
type connection struct {
	site.Flow
	// closing says that no more data can be delivered on it.
	closing bool
}

// listConnections returns site.Usage.Services for the services that list the backend, from the calling thread's network
// namespace. It leaves out those whose flows no socket shows: datagram, quic and session services.
func listConnections(s *snapshot.Snapshot, backend string) (map[string]map[int]uint32, error) {
	t := newTally(s, backend)
	for _, protocol := range t.protocols {
		if err := sockets(protocol, t.add); err != nil {
			return nil, fmt.Errorf("list %s sockets: %w", protocol, err)
		}
	}
	if len(t.protocols) > 0 {
		if err := translated(t.add); err != nil {
			return nil, fmt.Errorf("list conntrack entries: %w", err)
		}
	}
	return t.buckets, nil
}

// tally sorts connections into buckets. The cost of each depends on the number of prefix lengths, not of services.
type tally struct {
	key       site.Key
	protocols []site.Protocol
	lengths   []int
	services  map[netip.Prefix][]*snapshot.Service
	buckets   map[string]map[int]uint32
}

func newTally(s *snapshot.Snapshot, backend string) *tally {
	t := &tally{key: s.Key, services: map[netip.Prefix][]*snapshot.Service{}, buckets: map[string]map[int]uint32{}}
	for i := range s.Services {
		svc := &s.Services[i]
		if !visible(svc) || !Serves(svc, backend) {
			continue
		}
		t.buckets[svc.Name] = map[int]uint32{}
		t.protocols = append(t.protocols, svc.Protocol)
		for _, vip := range svc.Addresses {
			t.lengths = append(t.lengths, vip.Bits())
			t.services[vip.Masked()] = append(t.services[vip.Masked()], svc)
		}
	}
	t.protocols = slices.Compact(slices.Sorted(slices.Values(t.protocols)))
	t.lengths = slices.Compact(slices.Sorted(slices.Values(t.lengths)))
	return t
}

func visible(svc *snapshot.Service) bool {
	return svc.UDP != site.Datagram && svc.Hash != site.HashQUIC && svc.Hash != site.HashSession
}

func (t *tally) add(c connection) {
	svc := t.find(c.Flow)
	if svc == nil {
		return
	}
	var open uint32
	if !c.closing {
		open = 1
	}
	t.buckets[svc.Name][svc.Bucket(t.key, c.Client)] += open
}

func (t *tally) find(flow site.Flow) *snapshot.Service {
	hasPort := func(r site.PortRange) bool { return r.Contains(flow.VIP.Port()) }
	for _, length := range t.lengths {
		// A length that is too long for the family gives the zero prefix, which has no service.
		vip, _ := flow.VIP.Addr().Prefix(length)
		for _, svc := range t.services[vip] {
			if svc.Protocol == flow.Protocol && slices.ContainsFunc(svc.Ports, hasPort) {
				return svc
			}
		}
	}
	return nil
}

// cookieLifetime is how long the kernel honours a SYN cookie, which no socket shows until the client answers.
const cookieLifetime = 2 * time.Minute

// Watcher makes a backend's usage reports. It is not safe for concurrent use.
//
// Once a snapshot is settled, no balancer sends new connections to a backend that it made previous. After a grace
// period those that were under way have their sockets, so a listing is complete for that snapshot's buckets.
type Watcher struct {
	grace time.Duration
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

// NewWatcher returns a Watcher that has read no settled number.
func NewWatcher(grace time.Duration) *Watcher { return &Watcher{grace: grace} }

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
	services, err := listConnections(s, backend)
	if err != nil {
		return nil, err
	}
	return &site.Usage{Settled: settled, Services: services}, nil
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
