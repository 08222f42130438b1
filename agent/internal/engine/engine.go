// Package engine defines what a balancer needs from a way of forwarding packets, and moves services between such
// engines without a gap. The engines themselves are in the packages below this one.
package engine

import (
	"cmp"
	"context"
	"net/netip"
	"time"

	"fairlead/ebpf"
	"fairlead/internal/report"
	"fairlead/internal/site"
	"fairlead/internal/snapshot"
)

// Engine forwards clients' packets to backends. It need not be safe for concurrent use.
type Engine interface {
	// Supports returns why the engine cannot run this kind of service on any host, or nil if it can.
	Supports(*site.Frontend) error
	// Apply makes the engine forward the services of want that runs selects by name, and lets the packets of the
	// others through. It repairs what someone else has changed, and is safe to repeat.
	Apply(ctx context.Context, want *Desired, runs func(service string) bool) Failures
	// Path returns the engine's way to a backend, if it has one of its own and does not leave that to the kernel. It may
	// be called from any goroutine.
	Path(backend netip.Addr) (ebpf.Path, bool)
	// Count adds what the engine has counted to the host's counters.
	Count(*Counters)
	// Close releases the engine and leaves it forwarding.
	Close() error
}

// Inspector is an engine that sees every packet for a VIP, whichever engine forwards it. It applies Desired.Filter.
type Inspector interface {
	// StartCapture may be called from any goroutine.
	StartCapture(ebpf.CaptureConfig) (*ebpf.Capture, error)
}

// Desired is what a host should forward. It must not change once it has been applied: an engine that is given the same
// pointer again counts any work that it finds to do as the repair of someone else's change.
type Desired struct {
	// Sequence is that of the snapshot.
	Sequence uint64
	Tunnel   site.Tunnel
	Key      site.Key
	Probers  []netip.Addr
	Filter   []site.Rule
	Services []snapshot.Service
	// Out is failover.Plan.Out.
	Out map[string][]uint16
}

// Failures says what an Apply could not do. Its zero value means success.
type Failures struct {
	// Services holds, by name, the errors that concern one service alone. They hold up no other service.
	Services map[string]error
	// All is set when the engine as a whole failed.
	All error
	// Lost says that after such a failure the engine no longer forwards what it did before.
	Lost bool
}

func (f Failures) of(service string) error { return cmp.Or(f.Services[service], f.All) }

// SplitErrors undoes errors.Join, at any depth. Drivers join an error for each service or route that failed.
func SplitErrors(err error) (parts []error) {
	joined, ok := err.(interface{ Unwrap() []error })
	if !ok {
		return []error{err}
	}
	for _, part := range joined.Unwrap() {
		parts = append(parts, SplitErrors(part)...)
	}
	return parts
}

// Counters is what a balancer or a backend has counted.
type Counters struct {
	// Traffic and SecondHops are by service.
	Traffic    map[string]ebpf.Traffic
	SecondHops map[string]uint64
	Backends   map[netip.Addr]ebpf.Traffic
	Drops      map[string]uint64
	Rules      map[string]ebpf.RuleStats
	// Entries are by service.
	Entries map[string]Entries
	// Closed has the last packet of flows that have closed through this balancer.
	Closed map[site.Flow]time.Time
	// Writes counts changes to the kernel by driver, and Drift those passes in which they were repairs.
	Writes, Drift map[string]uint64
	// Problems are the current ones that belong to no one service.
	Problems []string
}

// Entries counts IPVS's connection entries for one service.
type Entries struct {
	// ByBackend leaves out the backends with none.
	ByBackend map[netip.Addr]uint64
	// Old counts those that were made under an earlier table.
	Old uint64
	// WaitedFor lists some of those that lead to draining backends.
	WaitedFor []report.Entry
}

// NewCounters returns counters that engines can add to.
func NewCounters() Counters {
	return Counters{
		Traffic: map[string]ebpf.Traffic{}, Backends: map[netip.Addr]ebpf.Traffic{}, Drops: map[string]uint64{},
		Entries: map[string]Entries{}, Writes: map[string]uint64{}, Drift: map[string]uint64{},
	}
}

// AddBackend adds to the traffic of a backend, which several services and engines may send to.
func (c *Counters) AddBackend(address netip.Addr, more ebpf.Traffic) {
	sum := c.Backends[address]
	c.Backends[address] = ebpf.Traffic{Packets: sum.Packets + more.Packets, Bytes: sum.Bytes + more.Bytes}
}
