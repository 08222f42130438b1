package ebpf

import (
	"context"
	"errors"
	"log/slog"
)

// RedirectorConfig holds what does not change in a Redirector's life.
type RedirectorConfig struct {
	// Interfaces are the Ethernet interfaces on which tunnel packets arrive.
	Interfaces []string
	// StateDir names the programs' owner, as Remove is given it. Nothing is written there.
	StateDir string
	// Mark holds bits to set in the mark of decapsulated packets, so that IPVS on this host can leave them alone.
	Mark uint32
	// NoSecondHop keeps every packet on this host, as a stock backend would.
	NoSecondHop bool
	// Logger may be nil.
	Logger *slog.Logger
}

// Redirector drives the TC program that decapsulates on a backend. The caller
// makes the VIPs local. Its methods are safe for concurrent use.
type Redirector struct{}

// NewRedirector returns a driver for the calling thread's network namespace. It attaches nothing.
func NewRedirector(RedirectorConfig) (*Redirector, error) { return nil, errors.ErrUnsupported }

// Apply makes the interfaces decapsulate packets for want's services. An error
// made only of *ServiceError values means that all other services work.
func (*Redirector) Apply(context.Context, State) error { return errors.ErrUnsupported }

// Stats reads the counters.
func (*Redirector) Stats() (Stats, error) { return Stats{}, errors.ErrUnsupported }

// Close releases the driver and leaves the program running.
func (*Redirector) Close() error { return nil }
