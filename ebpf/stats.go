package ebpf

import "net/netip"

// Stats are a driver's counters, which start at zero with the driver and carry on across changes.
type Stats struct {
	// Writes counts changes made to the kernel. An Apply that finds nothing to change adds none.
	Writes uint64
	// Repairs counts the times that Apply found its work undone or altered, and restored it.
	Repairs uint64
	// Interfaces are those to which the program is attached.
	Interfaces []InterfaceStats
	// Services counts, by name, the packets that were encapsulated or decapsulated.
	Services map[string]Traffic
	// Backends is filled by a Balancer only.
	Backends map[netip.Addr]BackendStats
	// SecondHops counts, by service, the packets that a Redirector sent on to another backend. With Holders, only a
	// packet's first hop counts it, and only once.
	SecondHops map[string]uint64
	// Drops counts dropped packets, and has a key for each reason that the program can give.
	Drops map[string]uint64
	// Rules holds the counters of the filter's rules, by name.
	Rules map[string]RuleStats
	// Warnings name what the program cannot do on this kernel, and the remedy.
	Warnings []string
}

// InterfaceStats says how a program is attached to an interface.
type InterfaceStats struct {
	Name string
	// Mode is ModeNative or ModeGeneric for a Balancer, and empty for a Redirector.
	Mode Mode
	// Fallback says why ModeAuto settled for ModeGeneric.
	Fallback string
}

// Traffic counts packets and their bytes, from the client's IP header on.
type Traffic struct{ Packets, Bytes uint64 }

// BackendStats describes one backend, over all its services.
type BackendStats struct {
	Traffic
	// Unreachable says why packets cannot be sent to the backend. It is empty when they can.
	Unreachable string
}
