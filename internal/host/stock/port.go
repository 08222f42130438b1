package stock

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"fairlead/iptables"
)

// port is a FOU receiver on all addresses of a family. It cannot be bound to the backend's: Linux 6.1 looks the socket
// up by the inner header once GRO has merged packets, and drops them if that finds none.
type port struct {
	family   iptables.Family
	number   uint16
	protocol uint8
	// device carries the port's tag.
	device string
}

// tagFormat is an alternative name of a device of ours, which records that we opened a port. A port can carry no mark
// of its own.
const tagFormat = devicePrefix + "-port-%d-%d"

func (p port) tag() string { return fmt.Sprintf(tagFormat, int(p.family), p.number) }

func taggedPorts(link netlink.Link) []port {
	var ports []port
	for _, name := range link.Attrs().AltNames {
		var p port
		if _, err := fmt.Sscanf(name, tagFormat, &p.family, &p.number); err == nil {
			ports = append(ports, p)
		}
	}
	return ports
}

func (p Plan) ports() []port {
	var ports []port
	devices := p.devices()
	for _, f := range families {
		if i := slices.IndexFunc(devices, func(d device) bool { return family(d.local) == f }); i >= 0 {
			ports = append(ports,
				port{f, p.Tunnel.Ports.FOU4, unix.IPPROTO_IPIP, devices[i].name},
				port{f, p.Tunnel.Ports.FOU6, unix.IPPROTO_IPV6, devices[i].name})
		}
	}
	return ports
}

// addresses returns the host's in one family.
func (p Plan) addresses(f iptables.Family) []netip.Addr {
	return slices.DeleteFunc(slices.Clone(p.Addresses), func(a netip.Addr) bool { return family(a) != f })
}

func (p port) fou() netlink.Fou {
	f := netlink.Fou{Family: unix.AF_INET6, Port: int(p.number), Protocol: int(p.protocol), EncapType: netlink.FOU_ENCAP_DIRECT}
	if p.family == iptables.IPv4 {
		f.Family = unix.AF_INET
	}
	return f
}

// openPort leaves a port that is open already to whoever opened it.
func (s *session) openPort(p port) error {
	want := p.fou()
	open, err := netlink.FouList(want.Family)
	if err != nil {
		return fmt.Errorf("list FOU ports: %w", err)
	}
	if slices.ContainsFunc(open, func(f netlink.Fou) bool {
		return f.Family == want.Family && f.Port == want.Port && f.Protocol == want.Protocol && f.EncapType == want.EncapType &&
			(f.Local == nil || f.Local.IsUnspecified())
	}) {
		return nil
	}
	switch err := s.count(netlink.FouAdd(want)); {
	case errors.Is(err, unix.EADDRINUSE):
		return fmt.Errorf("open %v FOU port %d: %w; free it, or change tunnel.ports", p.family, p.number, err)
	case err != nil:
		return fmt.Errorf("open %v FOU port %d: %w", p.family, p.number, err)
	}
	link, err := netlink.LinkByName(p.device)
	if err == nil && !slices.Contains(link.Attrs().AltNames, p.tag()) {
		err = netlink.LinkAddAltName(link, p.tag())
	}
	if err != nil {
		return fmt.Errorf("record %v FOU port %d on %s: %w", p.family, p.number, p.device, err)
	}
	return nil
}

func (s *session) closePort(p port) error {
	// The kernel answers EINVAL for a port that is not open, and ENOENT when it has no FOU.
	if err := s.count(netlink.FouDel(p.fou())); err != nil && !errors.Is(err, unix.EINVAL) && !errors.Is(err, unix.ENOENT) {
		return fmt.Errorf("close %v FOU port %d: %w", p.family, p.number, err)
	}
	return nil
}
