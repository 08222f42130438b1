package ebpf

import (
	"context"
	"errors"
	"log/slog"
	"net/netip"
)

// Mode is the place where an XDP program runs.
type Mode string

// The modes. The empty Mode means ModeAuto.
const (
	ModeAuto    Mode = "auto"    // native where the driver allows it, or else generic with a warning
	ModeNative  Mode = "native"  // in the network driver
	ModeGeneric Mode = "generic" // after the kernel has allocated a socket buffer, which is slower
)

// BalancerConfig holds what does not change in a Balancer's life.
type BalancerConfig struct {
	// Interfaces are the Ethernet interfaces on which packets for VIPs arrive.
	Interfaces []string
	// Sources are the tunnels' source addresses, at most one per family.
	// For a family with none, each route's preferred source is used.
	Sources []netip.Addr
	// StateDir names the programs' owner, as Remove is given it. Nothing is written there.
	StateDir string
	Mode     Mode
	// Logger may be nil.
	Logger *slog.Logger
}

// Balancer drives the XDP program. Its methods are safe for concurrent use.
type Balancer struct{}

// NewBalancer returns a driver for the calling thread's network namespace. It attaches nothing.
func NewBalancer(BalancerConfig) (*Balancer, error) { return nil, errors.ErrUnsupported }

// Apply makes the interfaces forward as want says. An error made only of
// *ServiceError values means that all other services forward.
func (*Balancer) Apply(context.Context, State) error { return errors.ErrUnsupported }

// Stats reads the counters.
func (*Balancer) Stats() (Stats, error) { return Stats{}, errors.ErrUnsupported }

// Close releases the driver and leaves the program forwarding.
func (*Balancer) Close() error { return nil }
