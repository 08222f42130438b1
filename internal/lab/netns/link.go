package netns

import (
	"errors"
	"fmt"
	"net/netip"

	"github.com/safchain/ethtool"
	"github.com/vishvananda/netlink"
	"go4.org/netipx"
	"golang.org/x/sys/unix"
)

// Veth joins device aName in a to bName in b, and brings both up. An MTU of 0
// means 1500. The pair behaves like a wire: senders finish their checksums
// and segments, and native XDP can transmit from either end.
func Veth(a *Namespace, aName string, b *Namespace, bName string, mtu int) error {
	attrs := netlink.NewLinkAttrs()
	attrs.Name, attrs.MTU = aName, mtu
	veth := &netlink.Veth{LinkAttrs: attrs, PeerName: bName, PeerNamespace: netlink.NsFd(b.Fd())}
	if err := a.Netlink.LinkAdd(veth); err != nil {
		return fmt.Errorf("add veth pair %s, %s: %w", aName, bName, err)
	}
	// A veth takes frames from its peer's XDP program only while GRO is on.
	return errors.Join(
		a.SetOffload(aName, TxChecksum, false), a.SetOffload(aName, GRO, true),
		b.SetOffload(bName, TxChecksum, false), b.SetOffload(bName, GRO, true),
		a.SetUp(aName, true), b.SetUp(bName, true),
	)
}

// Link finds a device by name.
func (n *Namespace) Link(device string) (netlink.Link, error) {
	link, err := n.Netlink.LinkByName(device)
	if err != nil {
		return nil, fmt.Errorf("device %s: %w", device, err)
	}
	return link, nil
}

func (n *Namespace) change(device, what string, f func(netlink.Link) error) error {
	link, err := n.Link(device)
	if err != nil {
		return err
	}
	if err := f(link); err != nil {
		return fmt.Errorf("device %s: %s: %w", device, what, err)
	}
	return nil
}

// SetUp brings a device up or down.
func (n *Namespace) SetUp(device string, up bool) error {
	if up {
		return n.change(device, "set up", n.Netlink.LinkSetUp)
	}
	return n.change(device, "set down", n.Netlink.LinkSetDown)
}

// AddAddress gives a device addresses, such as 10.0.0.1/24, usable at once.
func (n *Namespace) AddAddress(device string, addresses ...netip.Prefix) error {
	return n.change(device, fmt.Sprint("add ", addresses), func(link netlink.Link) error {
		for _, p := range addresses {
			if err := n.Netlink.AddrAdd(link, &netlink.Addr{IPNet: netipx.PrefixIPNet(p), Flags: unix.IFA_F_NODAD}); err != nil {
				return err
			}
		}
		return nil
	})
}

// SetRoute routes a prefix through gateways, by ECMP if there are several,
// in place of any route that it had. With none it removes the route.
func (n *Namespace) SetRoute(to netip.Prefix, via ...netip.Addr) error {
	return n.SetRouteMetric(to, 0, via...)
}

// SetRouteMetric is SetRoute for one of a prefix's routes. The lowest metric wins.
func (n *Namespace) SetRouteMetric(to netip.Prefix, metric int, via ...netip.Addr) error {
	route := &netlink.Route{Dst: netipx.PrefixIPNet(to), Priority: metric}
	set := n.Netlink.RouteReplace
	switch len(via) {
	case 0:
		set = n.Netlink.RouteDel
	case 1:
		route.Gw = via[0].AsSlice()
	default:
		for _, gateway := range via {
			route.MultiPath = append(route.MultiPath, &netlink.NexthopInfo{Gw: gateway.AsSlice()})
		}
	}
	if err := set(route); err != nil && (len(via) > 0 || !errors.Is(err, unix.ESRCH)) {
		return fmt.Errorf("route %s via %v: %w", to, via, err)
	}
	return nil
}

// SetDefaultRoute makes each gateway the default of its family.
func (n *Namespace) SetDefaultRoute(gateways ...netip.Addr) error {
	for _, gateway := range gateways {
		if err := n.SetRoute(netip.PrefixFrom(gateway, 0).Masked(), gateway); err != nil {
			return err
		}
	}
	return nil
}

// The offloads that matter to XDP and tunnels on a veth, by the kernel's names for them.
const (
	TxChecksum = "tx-checksum-ip-generic" // segmentation offload goes off with it
	GRO        = "rx-gro"
)

// SetOffload switches an offload of a device, as `ethtool -K` does.
func (n *Namespace) SetOffload(device, offload string, on bool) error {
	tool, err := inside(n, ethtool.NewEthtool)
	if err != nil {
		return err
	}
	defer tool.Close()
	return n.change(device, "set "+offload, func(netlink.Link) error { return tool.Change(device, map[string]bool{offload: on}) })
}
