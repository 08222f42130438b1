package ebpf

import (
	"fmt"
	"net/netip"
)

// State is everything that a program should do.
type State struct {
	Ports TunnelPorts
	// TunnelSources are the senders whose tunnel packets a Redirector accepts.
	// With none it accepts every sender. A Balancer ignores them.
	TunnelSources []netip.Prefix
	// Services may share or nest prefixes where their protocols or ports differ.
	// A Balancer drops a packet for a VIP that matches no service, and leaves
	// every packet that is not for a VIP to the kernel.
	Services []Service
}

// TunnelPorts are the UDP destination ports of tunnel packets.
type TunnelPorts struct {
	// FOU4 carries IPv4 packets and FOU6 carries IPv6 packets, whatever the outer family.
	FOU4, FOU6 uint16
}

// Service is a set of VIPs and ports, and the table that spreads their flows over backends.
// A Redirector reads only Name, Addresses, Protocol and Ports.
type Service struct {
	// Name identifies the service in errors and statistics, and must be unique.
	Name string
	// Addresses are the VIPs. A single address is a prefix of full length.
	Addresses []netip.Prefix
	Protocol  Protocol
	Ports     []PortRange
	Hash      Hash
	// Backends are the tunnels' destinations, of either family.
	Backends []netip.Addr
	// Current holds an index into Backends for each of the MaglevBuckets buckets.
	// When it is empty, the service's packets are dropped as having no backend.
	Current []uint16
	// Pass leaves the service's packets, with its ICMP errors and fragments, to
	// the kernel. It lets IPVS run a service on a VIP that XDP also serves.
	Pass bool
}

// MaglevBuckets is the size of a service's table, which is that of the kernel's mh scheduler.
const MaglevBuckets = 4093

// Protocol is an IP protocol number.
type Protocol uint8

// The protocols that a service can have.
const (
	TCP Protocol = 6
	UDP Protocol = 17
)

// PortRange is the ports from First to Last, both included.
type PortRange struct{ First, Last uint16 }

// Hash says which part of a packet chooses its bucket.
type Hash uint8

// The parts that can be hashed.
const (
	HashFlow   Hash = iota // the client's address and port
	HashSource             // the client's address
)

// ServiceError says why one service does not forward. Apply joins one for each
// such service with [errors.Join], and has applied all the others.
type ServiceError struct {
	Service string
	Err     error
}

func (e *ServiceError) Error() string { return fmt.Sprintf("service %q: %v", e.Service, e.Err) }

// Unwrap returns the cause.
func (e *ServiceError) Unwrap() error { return e.Err }
