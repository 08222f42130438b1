// Package firewall marks clients' packets for IPVS, and keeps all other packets for a VIP from the host's own listeners.
//
// An Intent says what is to happen, and either iptables or nftables carries it out. Both take the same steps ahead of
// conntrack and NAT, and neither hides a packet from the operator's rules.
package firewall

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"slices"

	"fairlead/internal/config"
	"fairlead/internal/host/nft"
	"fairlead/iptables"
)

const (
	// owner names our iptables chains, and tableName our nftables table.
	owner     = "ipvs"
	tableName = "fairlead-ipvs"
	// liveTableName has a second copy of the bypass, which outlasts a flush of the ruleset.
	liveTableName = tableName + "-live"
)

// Driver acts on the network namespace of the calling thread.
type Driver struct {
	iptables *iptables.Driver
	nftables *nft.Keeper
	live     *nft.Owned
	guard    guard
}

// New returns a driver that uses this flavor if it is to use iptables. It neither reads nor writes the kernel.
func New(flavor iptables.Flavor, logger *slog.Logger) (*Driver, error) {
	rules, err := iptables.New(iptables.Config{Owner: owner, Flavor: flavor})
	return &Driver{iptables: rules, nftables: nft.NewKeeper(tableName), live: nft.NewOwned(liveTableName), guard: guard{logger: logger}}, err
}

// Apply carries the intent out in one firewall, and then takes it out of the other. They agree while both have it.
func (d *Driver) Apply(ctx context.Context, firewall config.Firewall, in *Intent) error {
	firewall, err := firewall.Resolve()
	if err != nil && len(in.vips()) > 0 {
		return err
	}
	// The bypass comes before any mark, or the packets for this host's own backend would go round until their TTL ends.
	bypass := nft.Table{Chains: bypassChains(in.DecapsulatedMark)}
	if err := d.live.Apply(bypass); err != nil {
		return fmt.Errorf("%w; a host that is balancer and backend needs nftables for IPVS", err)
	}
	if firewall == config.NFTables {
		table := nftTable(in)
		table.Chains = append(table.Chains, bypass.Chains...)
		if err := d.nftables.Apply(table); err != nil {
			return err
		}
		if err := d.iptables.Apply(ctx, nil); err != nil {
			return err
		}
		return d.guard.apply(in)
	}
	if err := d.iptables.Apply(ctx, iptablesChains(in)); err != nil {
		return err
	}
	if err := d.nftables.Apply(bypass); err != nil {
		return err
	}
	return d.guard.apply(in)
}

// Close leaves the rules in force.
func (d *Driver) Close() error { return d.live.Close() }

// Stats has the changes made to the kernel by driver, and the packets dropped by reason.
type Stats struct {
	Writes, Drops map[string]uint64
}

// Stats reads the counters. Right after an Apply that succeeded, justApplied spares it running iptables again.
func (d *Driver) Stats(ctx context.Context, justApplied bool) (Stats, error) {
	rules := d.iptables.LastStats()
	var rulesErr error
	if !justApplied {
		rules, rulesErr = d.iptables.Stats(ctx)
	}
	packets, err := d.nftables.Packets(slices.Collect(maps.Keys(dropReasons))...)
	if err := errors.Join(rulesErr, err); err != nil {
		return Stats{}, err
	}
	for _, rule := range rules.Rules {
		packets[rule.Chain] += rule.Packets
	}
	stats := Stats{
		Writes: map[string]uint64{"iptables": rules.Writes, "nftables": d.nftables.Writes(), "xfrm": d.guard.writes},
		Drops:  map[string]uint64{},
	}
	for chain, reason := range dropReasons {
		if n, counted := packets[chain]; counted {
			stats.Drops[reason] = n
		}
	}
	return stats, nil
}
