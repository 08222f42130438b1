// Package dataplane turns services into the desired state of the drivers of each role, and applies it in a safe order.
package dataplane

import (
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"slices"

	"fairlead/ebpf"
	"fairlead/internal/site"
	"fairlead/internal/snapshot"
)

// Desired is what a host should forward. It is not changed once applied: a role that is given the same pointer
// again takes any work that it finds to do for drift.
type Desired struct {
	Tunnel   site.Tunnel
	Key      site.Key
	Probers  []netip.Addr
	Filter   []site.Rule
	Services []snapshot.Service
}

// decapsulatedMark is the bit in a packet's mark by which the redirector tells IPVS on the same host to leave it alone.
const decapsulatedMark = 0x0080_0000

// Outcome is what became of a service on a balancer.
type Outcome struct {
	// Engine forwards the service, or would but for Err.
	Engine site.Engine
	// Err says why the service is not forwarded.
	Err error
	// Note says why Engine is not the one that the service names.
	Note string
}

// Counters is what a role has counted.
type Counters struct {
	Traffic map[string]ebpf.Traffic
	Drops   map[string]uint64
	Rules   map[string]ebpf.RuleStats
	// Entries counts IPVS's connection entries by service and backend, leaving out those with none.
	Entries map[string]map[string]uint64
	// Drift counts repairs by driver.
	Drift map[string]uint64
	// Problems are those that belong to no one service.
	Problems []string
}

func newCounters() Counters {
	return Counters{Traffic: map[string]ebpf.Traffic{}, Drops: map[string]uint64{}, Drift: map[string]uint64{}, Entries: map[string]map[string]uint64{}}
}

// failures is the result of applying services to an engine.
type failures struct {
	byService map[string]error
	// all is set when the engine as a whole failed.
	all error
	// lost says that after such a failure the engine no longer forwards what it did.
	lost bool
}

func (f failures) of(service string) error {
	if err := f.byService[service]; err != nil {
		return err
	}
	return f.all
}

// splitFailures sorts the parts of an error of the ebpf drivers by the service that they concern.
func splitFailures(err error) failures {
	f := failures{byService: map[string]error{}}
	var walk func(error)
	walk = func(err error) {
		var service *ebpf.ServiceError
		if joined, ok := err.(interface{ Unwrap() []error }); ok {
			for _, part := range joined.Unwrap() {
				walk(part)
			}
		} else if errors.As(err, &service) {
			f.byService[service.Service] = service.Err
		} else {
			f.all = errors.Join(f.all, err)
		}
	}
	walk(err)
	return f
}

func (c *Counters) addEBPF(stats ebpf.Stats, err error) {
	if err != nil {
		c.Problems = append(c.Problems, fmt.Sprintf("read the eBPF counters: %v", err))
		return
	}
	maps.Copy(c.Traffic, stats.Services)
	maps.Copy(c.Drops, stats.Drops)
	c.Rules = stats.Rules
	c.Drift["ebpf"] = stats.Repairs
	c.Problems = append(c.Problems, stats.Warnings...)
	for _, i := range stats.Interfaces {
		if i.Fallback != "" {
			c.Problems = append(c.Problems, fmt.Sprintf("XDP runs in the slower generic mode on %s: %s", i.Name, i.Fallback))
		}
	}
	for _, address := range slices.SortedFunc(maps.Keys(stats.Backends), netip.Addr.Compare) {
		if why := stats.Backends[address].Unreachable; why != "" {
			c.Problems = append(c.Problems, fmt.Sprintf("backend %v is out of reach: %s", address, why))
		}
	}
}
