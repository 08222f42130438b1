package dataplane

import (
	"fmt"
	"maps"
	"net/netip"
	"slices"

	"fairlead/agent/internal/ipvsengine"
	"fairlead/ebpf"
	"fairlead/internal/snapshot"
)

// Counters is what a role has counted.
type Counters struct {
	// Traffic and SecondHops are by service.
	Traffic    map[string]ebpf.Traffic
	SecondHops map[string]uint64
	Backends   map[netip.Addr]ebpf.Traffic
	Drops      map[string]uint64
	Rules      map[string]ebpf.RuleStats
	// Entries counts IPVS's connection entries by service and backend, leaving out those with none.
	Entries map[string]map[string]uint64
	// Writes counts changes to the kernel by driver, and Drift those passes in which they were repairs.
	Writes, Drift map[string]uint64
	// Problems are those that belong to no one service.
	Problems []string
}

func newCounters() Counters {
	return Counters{
		Traffic: map[string]ebpf.Traffic{}, Backends: map[netip.Addr]ebpf.Traffic{},
		Drops: map[string]uint64{}, Writes: map[string]uint64{}, Drift: map[string]uint64{}, Entries: map[string]map[string]uint64{},
	}
}

func (c *Counters) addEBPF(stats ebpf.Stats, err error) {
	if err != nil {
		c.Problems = append(c.Problems, fmt.Sprintf("read the eBPF counters: %v", err))
		return
	}
	maps.Copy(c.Traffic, stats.Services)
	maps.Copy(c.Drops, stats.Drops)
	c.Rules, c.SecondHops = stats.Rules, stats.SecondHops
	c.Writes["ebpf"], c.Drift["ebpf"] = stats.Writes, stats.Repairs
	c.Problems = append(c.Problems, stats.Warnings...)
	for _, i := range stats.Interfaces {
		if i.Fallback != "" {
			c.Problems = append(c.Problems, fmt.Sprintf("XDP runs in the slower generic mode on %s: %s", i.Name, i.Fallback))
		}
	}
	for _, address := range slices.SortedFunc(maps.Keys(stats.Backends), netip.Addr.Compare) {
		c.Backends[address] = stats.Backends[address].Traffic
		if why := stats.Backends[address].Unreachable; why != "" {
			c.Problems = append(c.Problems, fmt.Sprintf("backend %v is out of reach: %s", address, why))
		}
	}
}

func (c *Counters) addIPVS(stats ipvsengine.Stats, services []snapshot.Service) {
	maps.Copy(c.Writes, stats.Writes)
	for reason, n := range stats.Drops {
		c.Drops[reason] += n
	}
	for i := range services {
		svc := &services[i]
		counted, runs := stats.Services[svc.Name]
		if !runs {
			continue
		}
		c.Traffic[svc.Name], c.Entries[svc.Name] = ebpf.Traffic{Packets: counted.Packets, Bytes: counted.Bytes}, map[string]uint64{}
		for _, b := range svc.Backends {
			own, sum := counted.Backends[b.Name], c.Backends[b.Address]
			c.Backends[b.Address] = ebpf.Traffic{Packets: sum.Packets + own.Packets, Bytes: sum.Bytes + own.Bytes}
			if own.Connections > 0 {
				c.Entries[svc.Name][b.Name] = own.Connections
			}
		}
	}
}
