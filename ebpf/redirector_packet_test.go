package ebpf

import (
	"encoding/binary"
	"net/netip"

	"github.com/gopacket/gopacket"
	"github.com/gopacket/gopacket/layers"
	"golang.org/x/sys/unix"
)

func udpPacket(from, to netip.AddrPort, payload []byte) []byte {
	return flowPacket(UDP, from, to, payload)
}

func tcpOf(packet []byte) *layers.TCP {
	first := layers.LayerTypeIPv4
	if packet[0]>>4 == 6 {
		first = layers.LayerTypeIPv6
	}
	tcp, _ := gopacket.NewPacket(packet, first, gopacket.Default).Layer(layers.LayerTypeTCP).(*layers.TCP)
	return tcp
}

// tunnelFrame returns the frame that sendTunnel would send.
func tunnelFrame(encap Encap, from netip.AddrPort, packet []byte, to ...netip.Addr) []byte {
	port, payload := tunnelPayload(encap, packet, to[1:])
	return fromRouter(udpPacket(from, netip.AddrPortFrom(to[0], port), payload))
}

func tunnelPayload(encap Encap, packet []byte, hops []netip.Addr) (port uint16, payload []byte) {
	inner6 := packet[0]>>4 == 6
	switch {
	case encap == GUE:
		return rigPorts.GUE, append(gueBytes(inner6, hops...), packet...)
	case inner6:
		return rigPorts.FOU6, packet
	}
	return rigPorts.FOU4, packet
}

func gueBytes(inner6 bool, hops ...netip.Addr) []byte {
	header := []byte{0, unix.IPPROTO_IPIP, 0, 0, 0, 0, 0, byte(len(hops))}
	if inner6 {
		header[1] = unix.IPPROTO_IPV6
	}
	for _, hop := range hops {
		if header = append(header, hop.AsSlice()...); hop.Is6() {
			binary.BigEndian.PutUint16(header[4:], 1)
		}
	}
	header[0] = byte(len(header)/4 - 1)
	return header
}
