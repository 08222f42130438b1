// Package ipvs is the engine that forwards with the kernel's IPVS.
//
// A client's packet is marked by a firewall rule, routed to the host because its VIP is local, given an alias by the
// IPVS service of that mark, and routed by the alias into a tunnel. Apply builds that path from its far end and takes
// it down from its near end, so that no packet enters a part that is not there.
package ipvs

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net/netip"
	"os"
	"slices"
	"sync/atomic"

	"github.com/vishvananda/netlink"

	"fairlead/agent/internal/engine"
	"fairlead/agent/internal/engine/ipvs/firewall"
	"fairlead/ebpf"
	"fairlead/fou"
	"fairlead/internal/api"
	"fairlead/internal/config"
	"fairlead/internal/host/localvip"
	"fairlead/internal/host/nft"
	"fairlead/internal/host/rtnl"
	"fairlead/internal/host/sysctl"
	"fairlead/internal/site"
	"fairlead/internal/snapshot"
	"fairlead/iptables"
	"fairlead/ipvs"
)

// owner names the engine's files.
const owner = "ipvs"

// Config describes the host.
type Config struct {
	// Firewall returns the one to use, which may change between passes. Nil stands for auto.
	Firewall func() config.Firewall
	// IPTables is "legacy" or "nft"; anything else means the one that the host uses.
	IPTables string
	// Sources are the tunnels' source addresses, at most one per family. The kernel chooses for a family with none.
	Sources []netip.Addr
	// Interfaces are those on which clients' packets arrive.
	Interfaces []string
	// DecapsulatedMark, unless 0, has the bits that a redirector on this host sets in the mark of the packets that it
	// unwraps. They seem to come from Interfaces, but are for the host itself. Leave it 0 on a host with no
	// redirector, since it also makes the packets for the host's own alias go through one.
	DecapsulatedMark uint32
	// StateDir is the agent's state directory. It must exist.
	StateDir string
	Logger   *slog.Logger
}

// Engine is an engine.Engine. It must be called in the network namespace in which it was made.
type Engine struct {
	config Config

	// ipvs is nil in Cleanup on a host that has not loaded IPVS.
	ipvs     *ipvs.Driver
	tunnels  *fou.Driver
	rules    *firewall.Driver
	settings *sysctl.Keeper
	vips     *localvip.Keeper

	store    *store
	routes   []fou.Route
	services []snapshot.Service
	standIns map[netip.Addr]netip.Addr
	ledger   ledger
	flows    flows

	// steady is what the last Apply was given, if it did all of it and read the counters. Otherwise it is nil.
	steady *engine.Desired
	// firewall is the one that the last Apply used, and ruleset the generation of nftables' rules after it.
	firewall config.Firewall
	ruleset  uint32
	// The rest is as of the last readStats. Writes and drift are by driver.
	writes, drift, drops map[string]uint64
	generations          int
	// tables is for any goroutine.
	tables atomic.Pointer[[]api.Generation]
}

// New returns an engine, or an error that says what the host lacks. It may load modules, and changes nothing else.
func New(host Config) (*Engine, error) {
	driver, err := ipvs.New()
	if err != nil {
		return nil, err
	}
	if err := checkFOU(); err != nil {
		return nil, err
	}
	if _, err := host.firewall().Resolve(); err != nil {
		return nil, err
	}
	return open(host, driver)
}

func (c *Config) firewall() config.Firewall {
	if c.Firewall == nil {
		return config.AutoFirewall
	}
	return c.Firewall()
}

func open(host Config, driver *ipvs.Driver) (*Engine, error) {
	flavor := iptables.Flavor(host.IPTables)
	if flavor != iptables.Legacy && flavor != iptables.NFT {
		flavor = iptables.Auto
	}
	logger := cmp.Or(host.Logger, slog.New(slog.DiscardHandler))
	e := &Engine{
		config:   host,
		ipvs:     driver,
		drift:    map[string]uint64{},
		settings: sysctl.New(host.StateDir, owner),
		store:    openStore(host.StateDir, logger),
	}
	var err error
	if e.rules, err = firewall.New(flavor, logger); err != nil {
		return nil, err
	}
	if e.tunnels, err = fou.New(); err != nil {
		return nil, err
	}
	if e.vips, err = localvip.New(localvip.Balancer, host.StateDir); err != nil {
		return nil, errors.Join(err, e.tunnels.Close())
	}
	return e, nil
}

// Supports implements engine.Engine.
func (e *Engine) Supports(s *site.Frontend) error { return supports(s) }

// Path implements engine.Engine. The kernel routes the tunnels' packets.
func (e *Engine) Path(netip.Addr) (ebpf.Path, bool) { return ebpf.Path{}, false }

// Apply implements engine.Engine, and reads the counters.
func (e *Engine) Apply(ctx context.Context, want *engine.Desired, runs func(service string) bool) (failed engine.Failures) {
	services := slices.DeleteFunc(slices.Clone(want.Services), func(s snapshot.Service) bool { return !runs(s.Name) })
	unchanged := want == e.steady && e.firewall == e.config.firewall() &&
		slices.EqualFunc(services, e.services, func(a, b snapshot.Service) bool { return a.Name == b.Name })
	e.standIns = standIns(services, want.Out)
	failed.Services, failed.All = e.forward(ctx, want.Tunnel, services)
	err := e.readStats(ctx, unchanged, failed.All == nil)
	e.steady = nil
	if err == nil && failed.All == nil && len(failed.Services) == 0 {
		e.steady = want
	}
	e.firewall = e.config.firewall()
	e.ruleset, _ = nft.Generation() // without nftables it stays 0
	return failed
}

// Disturbed reports whether someone has changed nftables' rules, among which are those of iptables-nft, since the last
// Apply. A firewall's reload may take ours away, and new connections wait until they are back.
func (e *Engine) Disturbed() bool {
	if len(e.services) == 0 || e.ruleset == 0 {
		return false
	}
	now, err := nft.Generation()
	return err == nil && now != e.ruleset
}

// forward makes the host forward exactly these services. One that failed for want of a tunnel keeps the table that it
// had. If err is set, the work stopped short and what was forwarding before still is.
func (e *Engine) forward(ctx context.Context, tunnel site.Tunnel, services []snapshot.Service) (failed map[string]error, err error) {
	e.services = services
	if len(services) == 0 {
		return nil, e.remove(ctx)
	}
	p := &pass{Engine: e, ports: tunnel.Ports, failed: map[string]error{}}
	return p.failed, p.run(ctx)
}

// remove takes away all that the engine owns.
func (e *Engine) remove(ctx context.Context) error {
	// A local VIP without the rules would lead to the host's own listeners.
	if err := e.vips.Apply(ctx, nil); err != nil {
		return fmt.Errorf("remove VIPs: %w", err)
	}
	errs := []error{e.rules.Apply(ctx, e.config.firewall(), &firewall.Intent{})}
	if e.ipvs != nil {
		errs = append(errs, e.ipvs.Apply(ctx, nil))
	}
	errs = append(errs, e.tunnels.Apply(ctx, fou.State{}), e.settings.Restore())
	e.routes, e.ledger = nil, ledger{}
	e.store.save(state{})
	return errors.Join(errs...)
}

// Close releases the engine and leaves forwarding running.
func (e *Engine) Close() error {
	errs := []error{e.vips.Close(), e.tunnels.Close(), e.rules.Close()}
	if e.ipvs != nil {
		errs = append(errs, e.ipvs.Close())
	}
	return errors.Join(errs...)
}

// Cleanup removes all that an engine made on this host. Any field of the config may be empty, and the host need not
// have IPVS. Only the sysctls' former values need StateDir.
func Cleanup(ctx context.Context, host Config) error {
	var driver *ipvs.Driver
	// Opening the driver would load IPVS on a host that has never used it.
	if _, err := os.Stat("/proc/sys/net/ipv4/vs"); err == nil {
		driver, err = ipvs.New()
		if err != nil && !errors.Is(err, errors.ErrUnsupported) {
			return err
		}
	}
	e, err := open(host, driver)
	if err != nil {
		return err
	}
	return errors.Join(e.remove(ctx), e.Close())
}

func checkFOU() error {
	if _, err := netlink.GenlFamilyGet("fou"); err == nil {
		return nil
	}
	if err := rtnl.LoadFOU(context.Background()); err != nil {
		return fmt.Errorf("%w: the kernel has no FOU (%w); run \"modprobe fou\" on the host, or use a kernel with "+
			"CONFIG_NET_FOU_IP_TUNNELS", errors.ErrUnsupported, err)
	}
	return nil
}
