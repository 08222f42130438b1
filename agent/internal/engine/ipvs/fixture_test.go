package ipvs

import (
	"net/netip"
	"slices"

	"fairlead/internal/lab"
	"fairlead/internal/site"
	"fairlead/internal/snapshot"
	"fairlead/internal/table"
)

var bothVIPs = []netip.Addr{lab.VIP4, lab.VIP6}

func single(a netip.Addr) netip.Prefix { return netip.PrefixFrom(a, a.BitLen()) }

func backend(name string, address netip.Addr) snapshot.Backend {
	return snapshot.Backend{Name: name, Address: address, Alias: table.Aliases([]netip.Addr{address})[address], Weight: 1}
}

// imaginary returns backends that no host answers for, in 198.18.0.0/15.
func imaginary(n int) []snapshot.Backend {
	backends := make([]snapshot.Backend, n)
	for i := range backends {
		address := netip.AddrFrom4([4]byte{198, 18, byte(i / 250), byte(1 + i%250)})
		backends[i] = backend(address.String(), address)
	}
	return backends
}

// service returns a service on both VIPs and the ports of a lab's servers.
func service(name string, protocol site.Protocol, backends ...snapshot.Backend) snapshot.Service {
	s := snapshot.Service{
		Frontend: site.Frontend{
			Name: name, Addresses: []netip.Prefix{single(lab.VIP4), single(lab.VIP6)}, Protocol: protocol,
			Ports:  []site.PortRange{{First: lab.HTTPPort, Last: lab.HTTPPort}, {First: lab.EchoPort, Last: lab.EchoPort}},
			Engine: site.IPVS, Table: site.Maglev, Encap: site.FOU, Hash: site.HashFlow,
		},
		Backends: backends,
	}
	return edited(s, "", nil)
}

// edited returns s with one backend changed, and the table that follows from that.
func edited(s snapshot.Service, name string, edit func(*snapshot.Backend)) snapshot.Service {
	s.Backends = slices.Clone(s.Backends)
	var members []table.Member
	for i := range s.Backends {
		b := &s.Backends[i]
		if b.Name == name {
			edit(b)
		}
		if !b.Gone() {
			members = append(members, table.Member{Alias: b.Alias, Weight: b.Weight})
		}
	}
	s.Current = table.Normalize(members)
	return s
}

func drain(b *snapshot.Backend) { b.Weight = 0 }
func fail(b *snapshot.Backend)  { b.Down = true }

func handedOver(s snapshot.Service) snapshot.Service {
	s.Change.Phase = snapshot.HandedOver
	return s
}
