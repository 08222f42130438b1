package ebpf

import (
	"fmt"
	"net/netip"
	"slices"

	"fairlead/ebpf/internal/abi"
)

// State is everything that a program should do.
type State struct {
	Ports TunnelPorts
	// Key is the secret key of the hash of Adaptive tables.
	Key [16]byte
	// TunnelSources are the senders whose tunnel packets a Redirector accepts, besides the services' backends.
	// With none it accepts every sender. A Balancer ignores them.
	TunnelSources []netip.Prefix
	// Self is the address by which services list this host among their backends, if they do. A Balancer hands
	// packets for it to the host's own Redirector.
	Self netip.Addr
	// Services may share or nest prefixes where their protocols or ports differ.
	// A Balancer drops a packet for a VIP that matches no service, and leaves
	// every packet that is not for a VIP to the kernel.
	Services []Service
	// Filter holds the rules that a Balancer first applies to every packet for a VIP, also those of services with
	// Pass. There may be 2,000, with 10,000 combinations in all: a rule has the product of the lengths of its lists,
	// times 4 if it has a Payload. A Redirector ignores them.
	Filter []Rule
}

// TunnelPorts are the UDP destination ports of tunnel packets.
type TunnelPorts struct {
	// FOU4 carries IPv4 packets and FOU6 carries IPv6 packets, whatever the outer family.
	FOU4, FOU6 uint16
	GUE        uint16
}

// Service is a set of VIPs and ports, and the table that spreads their flows over backends.
type Service struct {
	// Name identifies the service in errors and statistics, and must be unique.
	Name string
	// Addresses are the VIPs. A single address is a prefix of full length.
	Addresses []netip.Prefix
	Protocol  Protocol
	Ports     []PortRange
	// Datagram says that a UDP service's packets form no flows, and so take no second hop.
	Datagram bool
	// Clients, if set, are the only sources whose packets a Balancer forwards.
	Clients []netip.Prefix
	Table   Table
	Encap   Encap
	Hash    Hash
	// Session is the part of the UDP payload that HashSession hashes.
	Session Session
	// Backends are the tunnels' destinations, of either family.
	Backends []Backend
	// Current holds an index into Backends, or NoBackend, for each bucket: MaglevBuckets of them, or a power of two
	// for an Adaptive table. When it is empty, a Balancer drops the service's packets as having no backend. A
	// Redirector needs it only with Previous, and FOU or a Maglev table.
	//
	// Neither column may be changed after Apply, which takes the same slice for the same content.
	Current []uint16
	// Previous is like Current, for the second hop. It is empty when no bucket has one.
	Previous []uint16
	// Pass leaves the service's packets, with its ICMP errors and fragments, to
	// the kernel. It lets IPVS run a service on a VIP that XDP also serves.
	Pass bool
}

// Backend is a server of a service.
type Backend struct {
	Address netip.Addr
	// ServerID names the backend in QUIC connection IDs, for HashQUIC. With all zeros none names it.
	ServerID [4]byte
}

// NoBackend marks an empty slot of a bucket.
const NoBackend = 0xffff

// MaglevBuckets is the size of a Maglev table, which is that of the kernel's mh scheduler.
const MaglevBuckets = 4093

// These fail to compile if the programs' constants differ from the two above.
var (
	_ [abi.BalancerImageLimitNO_BACKEND]struct{} = [NoBackend]struct{}{}
	_ [abi.BalancerMaglevMAGLEV_BUCKETS]struct{} = [MaglevBuckets]struct{}{}
)

// Table is the way in which a packet's hash chooses its bucket.
type Table uint8

// The kinds of table.
const (
	Maglev   Table = iota // the public hash of the kernel's mh scheduler
	Adaptive              // SipHash-1-3 under State.Key
)

// Encap is the format of tunnel packets.
type Encap uint8

// The tunnel formats.
const (
	FOU Encap = iota // the client's packet straight after the UDP header
	GUE              // a header before it, which names the second hop
)

// Session is a run of 1 to 16 bytes in a UDP payload.
type Session struct {
	Offset uint16
	Length uint8
}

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
	HashFlow    Hash = iota // the client's address and port
	HashSource              // the client's address
	HashSession             // bytes of the UDP payload; needs an Adaptive table
	HashQUIC                // the server ID in a QUIC connection ID, or else as HashFlow; needs an Adaptive table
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

// cloneState copies all that a caller may change after Apply, which is all but the columns.
func cloneState(s State) State {
	s.TunnelSources, s.Services = slices.Clone(s.TunnelSources), slices.Clone(s.Services)
	for i := range s.Services {
		svc := &s.Services[i]
		svc.Addresses, svc.Ports = slices.Clone(svc.Addresses), slices.Clone(svc.Ports)
		svc.Clients, svc.Backends = slices.Clone(svc.Clients), slices.Clone(svc.Backends)
	}
	return s
}

func sameState(a, b *State) bool {
	return a.Ports == b.Ports && a.Key == b.Key && a.Self == b.Self && slices.Equal(a.TunnelSources, b.TunnelSources) &&
		slices.EqualFunc(a.Services, b.Services, sameService)
}

func sameService(a, b Service) bool {
	return a.Name == b.Name && a.Protocol == b.Protocol && a.Datagram == b.Datagram && a.Pass == b.Pass &&
		a.Table == b.Table && a.Encap == b.Encap && a.Hash == b.Hash && a.Session == b.Session &&
		slices.Equal(a.Addresses, b.Addresses) && slices.Equal(a.Ports, b.Ports) && slices.Equal(a.Clients, b.Clients) &&
		slices.Equal(a.Backends, b.Backends) && sameColumn(a.Current, b.Current) && sameColumn(a.Previous, b.Previous)
}

func sameColumn(a, b []uint16) bool {
	return len(a) == len(b) && (len(a) == 0 || &a[0] == &b[0] || slices.Equal(a, b))
}
