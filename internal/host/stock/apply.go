package stock

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink"

	"fairlead/internal/host/localvip"
	"fairlead/internal/host/rtnl"
	"fairlead/iptables"
)

// Result says what Apply did.
type Result struct {
	// Changes is 0 if the host was already set up.
	Changes  uint64
	Warnings []string
}

// session is one run of Apply or Cleanup.
type session struct {
	stateDir string
	changes  uint64
}

func (s *session) count(err error) error {
	if err == nil {
		s.changes++
	}
	return err
}

// Apply sets up the calling thread's network namespace, and removes what an earlier plan needed and this one does not.
// It remembers the original ARP settings in stateDir.
func Apply(ctx context.Context, p Plan, stateDir string) (Result, error) {
	if err := preflight(ctx, p); err != nil {
		return Result{}, err
	}
	s := &session{stateDir: stateDir}
	// No port is ever open without its firewall rules: old ones close first, and new ones open last.
	links, err := s.removeStale(p)
	if err != nil {
		return Result{}, err
	}
	warnings, foreign := p.Warnings(), foreignTunnel(links)
	if foreign != "" {
		warnings = append(warnings, fmt.Sprintf("tunnel %q is in use, so IP-in-IP is not blocked; "+
			"limit IP protocols 4 and 41 to its peers in the host's firewall", foreign))
	}
	if err := s.setFirewall(ctx, p.chains(foreign == "")); err != nil {
		return Result{}, err
	}
	if err := s.setVIPs(ctx, p.VIPs()); err != nil {
		return Result{}, err
	}
	for _, d := range p.devices() {
		if err := s.ensureDevice(d, links); err != nil {
			return Result{}, fmt.Errorf("set up %s device %s: %w", d.kind, d.name, err)
		}
	}
	for _, port := range p.ports() {
		if err := s.openPort(port); err != nil {
			return Result{}, err
		}
	}
	return Result{Changes: s.changes, Warnings: warnings}, nil
}

// Cleanup removes all that Apply or a script made. It does nothing on a host that was never set up.
func Cleanup(ctx context.Context, stateDir string) error {
	s := &session{stateDir: stateDir}
	if _, err := s.removeStale(Plan{}); err != nil {
		return err
	}
	return errors.Join(s.setVIPs(ctx, nil), s.setFirewall(ctx, nil))
}

// preflight refuses, before anything changes, a host on which the plan cannot work.
func preflight(ctx context.Context, p Plan) error {
	local, err := rtnl.Addresses(nil)
	if err != nil {
		return err
	}
	for i, a := range p.Addresses {
		if !local[a] {
			return fmt.Errorf("backend %q has the address %s, which this host does not; run this there, or use --print", p.Backends[i], a)
		}
	}
	if _, err := netlink.FouFamilyId(); err == nil {
		return nil
	}
	if err := rtnl.LoadFOU(ctx); err != nil {
		return fmt.Errorf("the kernel has no FOU; install its modules, or run the agent here with the backend role: %w", err)
	}
	return nil
}

// removeStale removes our devices that p has no use for, with their ports, and returns all other devices.
func (s *session) removeStale(p Plan) ([]netlink.Link, error) {
	links, err := rtnl.Links(nil)
	if err != nil {
		return nil, err
	}
	devices := p.devices()
	var kept []netlink.Link
	for _, link := range links {
		if !ours(link) || slices.ContainsFunc(devices, func(d device) bool { return d.matches(link) }) {
			kept = append(kept, link)
			continue
		}
		for _, port := range taggedPorts(link) {
			if err := s.closePort(port); err != nil {
				return nil, err
			}
		}
		if err := s.count(netlink.LinkDel(link)); err != nil {
			return nil, fmt.Errorf("remove device %s: %w", link.Attrs().Name, err)
		}
	}
	return kept, nil
}

func (s *session) setFirewall(ctx context.Context, chains []iptables.Chain) error {
	driver, err := iptables.New(iptables.Config{Owner: firewallOwner})
	if err != nil {
		return err
	}
	defer driver.Close()
	if err := driver.Apply(ctx, chains); err != nil {
		return fmt.Errorf("set up the firewall: %w", err)
	}
	stats, _ := driver.Stats(ctx) // Writes is valid even if the counters cannot be read.
	s.changes += stats.Writes
	return nil
}

func (s *session) setVIPs(ctx context.Context, vips []netip.Prefix) error {
	keeper, err := localvip.New(localvip.Stock, s.stateDir)
	if err != nil {
		return err
	}
	defer keeper.Close()
	err = keeper.Apply(ctx, vips)
	s.changes += keeper.Writes()
	return err
}
