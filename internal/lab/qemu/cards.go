package qemu

import (
	"bytes"
	"errors"
	"fmt"
	"net"
	"slices"

	"github.com/vishvananda/netlink"

	"fairlead/internal/host/rtnl"
	"fairlead/internal/lab/netns"
)

// cards are the guest's network cards, in pairs. Each pair has a hub to itself, and no hub has a way out.
var cards = [...][2]string{
	{virtio, virtio},
	{virtio, virtio},
	offloadCable: {"vmxnet3", virtio + ",rss=on"},
}

const virtio, offloadCable = "virtio-net-pci", 2

func cardAddress(cable, end int) net.HardwareAddr {
	return net.HardwareAddr{0x52, 0x54, 0, 0xf1, byte(cable), byte(end)}
}

func cardArgs() (args []string) {
	for cable, pair := range cards {
		for end, model := range pair {
			id := fmt.Sprintf("cable%d-%d", cable, end)
			args = append(args, "-netdev", fmt.Sprintf("hubport,id=%s,hubid=%d", id, cable),
				"-device", fmt.Sprintf("%s,netdev=%s,mac=%v,romfile=", model, id, cardAddress(cable, end)))
		}
	}
	return args
}

// Cable is like netns.Veth in the guest, with a free pair of virtio-net cards, which it leaves down. The cards show while
// the module virtio_net is loaded, and loading it anew frees them all.
func Cable(a *netns.Namespace, aName string, b *netns.Namespace, bName string, mtu int) error {
	first, second, err := freePair(0, 1)
	if err != nil {
		return err
	}
	return errors.Join(handOver(first, a, aName, mtu), handOver(second, b, bName, mtu))
}

// OffloadCards gives a namespace a card that has LRO, and one whose receive hash can be set. They need the modules vmxnet3
// and virtio_net.
func OffloadCards(to *netns.Namespace, lroName, hashName string, mtu int) error {
	lro, hash, err := freePair(offloadCable)
	if err != nil {
		return err
	}
	return errors.Join(handOver(lro, to, lroName, mtu), handOver(hash, to, hashName, mtu))
}

func freePair(cables ...int) (first, second netlink.Link, err error) {
	links, err := rtnl.Links(nil)
	if err != nil {
		return nil, nil, err
	}
	find := func(cable, end int) int {
		return slices.IndexFunc(links, func(l netlink.Link) bool { return bytes.Equal(l.Attrs().HardwareAddr, cardAddress(cable, end)) })
	}
	for _, cable := range cables {
		if first, second := find(cable, 0), find(cable, 1); first >= 0 && second >= 0 {
			return links[first], links[second], nil
		}
	}
	return nil, nil, errors.New("the guest has no such cards free: load their modules anew")
}

func handOver(card netlink.Link, to *netns.Namespace, name string, mtu int) error {
	return errors.Join(netlink.LinkSetName(card, name), netlink.LinkSetMTU(card, mtu), netlink.LinkSetNsFd(card, to.Fd()))
}
