package ebpf

import (
	"fmt"
	"math"
	"slices"

	"github.com/vishvananda/netlink"

	"fairlead/internal/host/rtnl"
)

// links is one reading of the namespace's interfaces.
type links struct {
	all map[int]netlink.Link
	// listed are those that the program is for.
	listed []netlink.Link
}

// egress is how a frame leaves the host.
type egress struct {
	// link is 0 where there is but one interface, so that every frame leaves as it came.
	link int
	mac  [6]byte
	vlan uint16
	mtu  int
}

func readLinks(h *netlink.Handle, names []string) (*links, error) {
	list, err := rtnl.Dump(h.LinkList)
	if err != nil {
		return nil, fmt.Errorf("list interfaces: %w", err)
	}
	l := &links{all: make(map[int]netlink.Link, len(list))}
	for _, link := range list {
		l.all[link.Attrs().Index] = link
	}
	for _, name := range names {
		i := slices.IndexFunc(list, func(link netlink.Link) bool { return link.Attrs().Name == name })
		if i < 0 {
			return nil, fmt.Errorf("interface %s does not exist", name)
		}
		attrs := list[i].Attrs()
		if attrs.EncapType != "ether" {
			return nil, fmt.Errorf("interface %s is not Ethernet", name)
		}
		if master := l.all[attrs.MasterIndex]; master != nil {
			return nil, fmt.Errorf("interface %s is a port of %s %s; list the interface that has the routes", name, master.Type(), master.Attrs().Name)
		}
		l.listed = append(l.listed, list[i])
	}
	return l, nil
}

func (l *links) isListed(index int) bool {
	return slices.ContainsFunc(l.listed, func(link netlink.Link) bool { return link.Attrs().Index == index })
}

// vlanOnListed returns link as a VLAN, if it is an 802.1Q one straight on a listed interface.
func (l *links) vlanOnListed(link netlink.Link) (*netlink.Vlan, bool) {
	vlan, ok := link.(*netlink.Vlan)
	return vlan, ok && vlan.VlanProtocol != netlink.VLAN_PROTOCOL_8021AD && vlan.NetNsID < 0 && l.isListed(vlan.ParentIndex)
}

// trunked reports whether tagged frames for this host arrive at a listed interface.
func (l *links) trunked() bool {
	for _, link := range l.all {
		if _, ok := l.vlanOnListed(link); ok {
			return true
		}
	}
	return false
}

func (l *links) smallestMTU() int {
	mtu := math.MaxUint16
	for _, link := range l.listed {
		mtu = min(mtu, link.Attrs().MTU)
	}
	return mtu
}

// egress returns the way out for a route by this interface. Drivers take frames from XDP reliably only where they
// run a program themselves, so it must be a listed one, or a VLAN on one.
func (l *links) egress(index int) (egress, error) {
	link := l.all[index]
	if link == nil {
		return egress{}, fmt.Errorf("its route leaves by interface %d, which is gone", index)
	}
	attrs := link.Attrs()
	out := egress{link: index, mtu: min(attrs.MTU, math.MaxUint16)}
	copy(out.mac[:], attrs.HardwareAddr)
	if !l.isListed(index) {
		vlan, ok := l.vlanOnListed(link)
		if !ok {
			return egress{}, fmt.Errorf("its route leaves by %s, which is not among the balancer's interfaces", attrs.Name)
		}
		if parent := l.all[vlan.ParentIndex]; hookOf(parent).mode == ModeGeneric {
			// There a tag that the card took off would go out again, besides ours.
			return egress{}, fmt.Errorf("its route leaves by VLAN %s, which generic XDP on %s cannot tag; list %[1]s itself", attrs.Name, parent.Attrs().Name)
		}
		out.link, out.vlan = vlan.ParentIndex, uint16(vlan.VlanId)
	}
	if len(l.listed) == 1 {
		out.link = 0
	}
	return out, nil
}
