// Package iptables keeps a set of iptables chains, and the jumps that lead to
// them, equal to a desired state.
package iptables

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strings"
	"sync"
	"time"
)

// Config sets up a Driver.
type Config struct {
	// Owner is 1 to 12 lower-case letters and digits. Drivers with different
	// owners share a host without touching each other's rules.
	Owner string
	// Flavor is detected, on first use, unless it is set.
	Flavor Flavor
	// LockTimeout bounds each wait for the xtables lock. The default is 5 s.
	LockTimeout time.Duration
}

// Driver owns the chains named FL-OWNER-*, and the rules elsewhere whose comment
// is fairlead:OWNER:HASH.
//
// It changes nothing else: writes go through iptables-restore --noflush, and in a
// shared chain only insert or delete its own jumps. No packet sees half a change:
// each table is one transaction. A pass with nothing to change runs one process
// per family and writes nothing: the hash covers a rule's arguments, chain and
// position, so it does not matter that iptables prints rules in its own way. Yet
// an edit that keeps the comment is repaired: the driver remembers how each rule
// was printed when it was written, and has iptables check those it finds at
// start-up.
//
// A Driver is safe for concurrent use. It acts on the network namespace of the
// calling thread.
type Driver struct {
	mu     sync.Mutex
	config Config
	flavor Flavor
	active []*store // by family, in the flavor that is used; nil until first use
	other  []*store // the other flavor, where we only ever remove
}

// New checks the configuration. It neither reads nor writes the kernel.
func New(config Config) (*Driver, error) {
	switch {
	case !ownerPattern.MatchString(config.Owner):
		return nil, fmt.Errorf("iptables owner %q: use 1 to 12 lower-case letters and digits", config.Owner)
	case config.Flavor != Auto && config.Flavor != Legacy && config.Flavor != NFT:
		return nil, fmt.Errorf("iptables flavor %q: use %q or %q, or leave it out", config.Flavor, Legacy, NFT)
	case config.LockTimeout < 0:
		return nil, fmt.Errorf("iptables lock time-out %v: use a positive duration", config.LockTimeout)
	}
	config.LockTimeout = cmp.Or(config.LockTimeout, 5*time.Second)
	return &Driver{config: config}, nil
}

// open settles the flavor.
func (d *Driver) open(ctx context.Context) error {
	if d.active != nil {
		return nil
	}
	plain := plainFlavor(ctx)
	tools := map[Flavor][]tool{}
	for _, flavor := range []Flavor{Legacy, NFT} {
		for _, family := range []Family{IPv4, IPv6} {
			tools[flavor] = append(tools[flavor], newTool(family, flavor, plain, d.config.LockTimeout))
		}
	}
	d.flavor = d.config.Flavor
	if d.flavor == Auto {
		legacy, legacyErr := survey(ctx, tools[Legacy])
		nft, nftErr := survey(ctx, tools[NFT])
		if err := cmp.Or(legacyErr, nftErr); err != nil {
			return fmt.Errorf("find which iptables the host uses: %w", err)
		}
		d.flavor = choose(legacy, nft, plain)
	}
	for flavor, list := range tools {
		for _, t := range list {
			s := &store{tool: t, planner: planner{owner: owner(d.config.Owner), known: spellings{}}}
			if flavor == d.flavor {
				d.active = append(d.active, s)
			} else {
				d.other = append(d.other, s)
			}
		}
	}
	return nil
}

// Apply makes the owner's chains equal want, in both families, and removes any
// that it left in the other flavor. An empty want removes everything it owns,
// except that a chain to which an operator's rule jumps is only emptied.
//
// A family's tables are committed one by one, in the order in which want first
// names them; a table with a rule that iptables refuses stays as it was. A family
// that the host lacks is an error only if want has chains in it.
func (d *Driver) Apply(ctx context.Context, want []Chain) error {
	tables, err := owner(d.config.Owner).compile(want)
	if err != nil {
		return fmt.Errorf("iptables: %w", err)
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	if err := d.open(ctx); err != nil {
		return err
	}
	var errs []error
	for i, s := range d.active {
		err := s.apply(ctx, tables[s.tool.family])
		if err == nil {
			// Leftovers may still be forwarding, so they go only once they are replaced.
			err = d.other[i].apply(ctx, nil)
		}
		if err != nil {
			errs = append(errs, fmt.Errorf("apply %v rules: %w", s.tool.family, err))
		}
	}
	return errors.Join(errs...)
}

// Stats is what the driver has done, and what its rules have matched.
type Stats struct {
	Flavor Flavor
	// Writes counts the chains that the driver has created, changed or deleted.
	Writes uint64
	// Repairs counts the writes that undid someone else's change.
	Repairs uint64
	Rules   []RuleStats
}

// RuleStats is the counters of one rule. They last as long as the rule keeps its
// arguments and its position, except that ip6tables-nft 1.8.9 restarts them at
// any change to its chain.
type RuleStats struct {
	Family         Family
	Table          Table
	Chain          string // as in Chain.Name
	Index          int    // in Chain.Rules
	Packets, Bytes uint64
}

// Stats reads the counters of the owner's chains from the kernel. Writes and
// Repairs are valid even if that fails.
func (d *Driver) Stats(ctx context.Context) (Stats, error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if err := d.open(ctx); err != nil {
		return Stats{}, err
	}
	for _, s := range d.active {
		if s.vacant {
			continue
		}
		have, err := s.tool.read(ctx)
		if err != nil && !errors.Is(err, errUnavailable) {
			return d.stats(), fmt.Errorf("read %v rules: %w", s.tool.family, err)
		}
		s.counted = s.owner.counters(s.tool.family, have)
	}
	return d.stats(), nil
}

// LastStats is Stats with the counters as Apply or Stats last read them. It runs
// no program, so it is the cheaper call right after an Apply that succeeded.
func (d *Driver) LastStats() Stats {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.stats()
}

func (d *Driver) stats() Stats {
	stats := Stats{Flavor: d.flavor}
	for i, s := range d.active {
		stats.Writes += s.writes + d.other[i].writes
		stats.Repairs += s.repairs
		if !s.vacant {
			stats.Rules = append(stats.Rules, s.counted...)
		}
	}
	return stats
}

func (o owner) counters(family Family, have ruleset) []RuleStats {
	var stats []RuleStats
	for _, table := range have {
		for _, name := range table.names {
			short, ours := strings.CutPrefix(name, o.chain(""))
			if !ours {
				continue
			}
			for i, rule := range table.chains[name] {
				stats = append(stats, RuleStats{
					Family: family, Table: table.name, Chain: short, Index: i, Packets: rule.packets, Bytes: rule.bytes,
				})
			}
		}
	}
	return stats
}

// Close leaves the rules in the kernel, so that forwarding outlives the process.
// To remove them, apply an empty state first.
func (d *Driver) Close() error { return nil }
