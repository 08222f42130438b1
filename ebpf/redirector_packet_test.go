package ebpf

import (
	"encoding/binary"
	"net/netip"

	"github.com/gopacket/gopacket"
	"github.com/gopacket/gopacket/layers"
	"golang.org/x/sys/unix"
)

// ipPacket returns a packet with its lengths and checksums filled in.
func ipPacket(from, to netip.Addr, transport gopacket.SerializableLayer, payload []byte) []byte {
	protocol := map[gopacket.LayerType]layers.IPProtocol{
		layers.LayerTypeTCP: layers.IPProtocolTCP, layers.LayerTypeUDP: layers.IPProtocolUDP,
		layers.LayerTypeICMPv4: layers.IPProtocolICMPv4, layers.LayerTypeICMPv6: layers.IPProtocolICMPv6,
	}[transport.LayerType()]
	var ip interface {
		gopacket.NetworkLayer
		gopacket.SerializableLayer
	} = &layers.IPv4{Version: 4, TTL: 64, Protocol: protocol, SrcIP: from.AsSlice(), DstIP: to.AsSlice()}
	if from.Is6() {
		ip = &layers.IPv6{Version: 6, HopLimit: 64, NextHeader: protocol, SrcIP: from.AsSlice(), DstIP: to.AsSlice()}
	}
	if summed, ok := transport.(interface {
		SetNetworkLayerForChecksum(gopacket.NetworkLayer) error
	}); ok {
		_ = summed.SetNetworkLayerForChecksum(ip) // it fails only for a layer that is not IP
	}
	buffer := gopacket.NewSerializeBuffer()
	options := gopacket.SerializeOptions{FixLengths: true, ComputeChecksums: true}
	if err := gopacket.SerializeLayers(buffer, options, ip, transport, gopacket.Payload(payload)); err != nil {
		panic(err)
	}
	return buffer.Bytes()
}

func udpPacket(from, to netip.AddrPort, payload []byte) []byte {
	return ipPacket(from.Addr(), to.Addr(), &layers.UDP{SrcPort: layers.UDPPort(from.Port()), DstPort: layers.UDPPort(to.Port())}, payload)
}

// tooBigFor returns the error about a packet to the client, which quotes 8 bytes after its IP header.
func tooBigFor(router netip.Addr, reply []byte, mtu uint16) []byte {
	if router.Is6() {
		body := append([]byte{0, 0, byte(mtu >> 8), byte(mtu)}, reply[:48]...)
		return ipPacket(router, netip.AddrFrom16([16]byte(reply[8:])), &layers.ICMPv6{TypeCode: layers.CreateICMPv6TypeCode(2, 0)}, body)
	}
	icmp := &layers.ICMPv4{TypeCode: layers.CreateICMPv4TypeCode(3, 4), Seq: mtu}
	return ipPacket(router, netip.AddrFrom4([4]byte(reply[12:])), icmp, reply[:28])
}

func tcpOf(packet []byte) *layers.TCP {
	first := layers.LayerTypeIPv4
	if packet[0]>>4 == 6 {
		first = layers.LayerTypeIPv6
	}
	tcp, _ := gopacket.NewPacket(packet, first, gopacket.Default).Layer(layers.LayerTypeTCP).(*layers.TCP)
	return tcp
}

// etherFrame puts a header, with no addresses, before an IP packet.
func etherFrame(packet []byte) []byte {
	header := []byte{12: 0x08, 13: 0x00}
	if packet[0]>>4 == 6 {
		header[12], header[13] = 0x86, 0xdd
	}
	return append(header, packet...)
}

// tunnelFrame returns the frame that sendTunnel would send.
func tunnelFrame(encap Encap, from netip.AddrPort, packet []byte, to ...netip.Addr) []byte {
	port, payload := tunnelPayload(encap, packet, to[1:])
	return etherFrame(udpPacket(from, netip.AddrPortFrom(to[0], port), payload))
}

func tunnelPayload(encap Encap, packet []byte, hops []netip.Addr) (port uint16, payload []byte) {
	inner6 := packet[0]>>4 == 6
	switch {
	case encap == GUE:
		return hopPorts.GUE, append(gueBytes(inner6, hops...), packet...)
	case inner6:
		return hopPorts.FOU6, packet
	}
	return hopPorts.FOU4, packet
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
