package site

import (
	"fmt"
	"net/netip"
	"slices"
)

// Hosts holds the backends and VIPs of a site, and says whether another backend can join them. A source that finds
// backends by itself asks it, so that it can leave one out and say why.
type Hosts struct {
	byName    map[string]host
	byAddress map[netip.Addr]host
	vips      map[netip.Prefix]vip
	// lengths are those of the VIPs.
	lengths []int
}

type host struct {
	Backend
	at Path
}

type vip struct {
	service string
	at      Path
}

// NewHosts returns the VIPs and backends of valid services.
func NewHosts(services []Service) *Hosts {
	h := vipsOf(services)
	for i := range services {
		for _, b := range services[i].Backends {
			h.record(b, Path{})
		}
	}
	return h
}

func vipsOf(services []Service) *Hosts {
	h := &Hosts{byName: map[string]host{}, byAddress: map[netip.Addr]host{}, vips: map[netip.Prefix]vip{}}
	for i := range services {
		for j, p := range services[i].Addresses {
			if !p.IsValid() {
				continue
			}
			h.vips[p] = vip{services[i].Name, entryPath(InServices, i).item("addresses", j)}
			if !slices.Contains(h.lengths, p.Bits()) {
				h.lengths = append(h.lengths, p.Bits())
			}
		}
	}
	return h
}

// NameOf returns the name of the backend with this address, or "".
func (h *Hosts) NameOf(address netip.Addr) string { return h.byAddress[address].Name }

// Add takes a backend in, or says why it cannot be one.
func (h *Hosts) Add(b Backend) error {
	_, err := h.add(b, Path{})
	return err
}

// add also returns the field that the backend clashes with, if any.
func (h *Hosts) add(b Backend, at Path) (other Path, _ error) {
	sameName, nameKnown := h.byName[b.Name]
	sameAddress, addressKnown := h.byAddress[b.Address]
	switch {
	case nameKnown && sameName.Address == b.Address:
		return Path{}, nil
	case nameKnown:
		return sameName.at, fmt.Errorf("it is %v here and %v elsewhere; a name has one address site-wide, so rename one", b.Address, sameName.Address)
	case addressKnown:
		return sameAddress.at, fmt.Errorf("its address %v is that of backend %q; an address has one name site-wide, so use the same for both", b.Address, sameAddress.Name)
	case b.Address.Zone() != "":
		return Path{}, fmt.Errorf(`its address %q has a zone; use an address that needs no "%%"`, b.Address)
	}
	if err := CheckRoutable(Single(b.Address)); err != nil {
		return Path{}, fmt.Errorf("its address %v %w", b.Address, err)
	}
	if err := CheckName(b.Name); err != nil {
		return Path{}, fmt.Errorf("its name %w", err)
	}
	// Routers would send the tunnel packets for such a backend back to the balancers.
	for _, bits := range h.lengths {
		p, err := b.Address.Prefix(bits)
		if owner, isVIP := h.vips[p]; err == nil && isVIP {
			return owner.at, fmt.Errorf("its address %v is inside the VIP %v of service %q; use the server's own address", b.Address, p, owner.service)
		}
	}
	h.record(b, at)
	return Path{}, nil
}

func (h *Hosts) record(b Backend, at Path) {
	h.byName[b.Name] = host{b, at}
	h.byAddress[b.Address] = host{b, at}
}
