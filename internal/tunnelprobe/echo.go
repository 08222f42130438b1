package tunnelprobe

import (
	"bytes"
	"encoding/binary"
	"math"
	"net/netip"
	"time"

	"github.com/gopacket/gopacket"
	"github.com/gopacket/gopacket/layers"

	"fairlead/internal/site"
)

// An echo is the probe that balancers send all the time, which errors would be too rate-limited to answer. It is an ICMP
// echo request, whose data are a question, a nonce, and room for an answer. A redirector fills that in and sends the tunnel
// packet back. On any other backend the kernel replies.
const (
	question, answered = "airlead?", "airlead!"
	answerSize         = 128
	echoDataSize       = len(question) + len(Nonce{}) + answerSize
)

// Nonce keeps those who cannot see the probes from answering them.
type Nonce [8]byte

// Echo returns the UDP payload of an echo. promise is as for failover.Tracker.Next.
func Echo(source, backend netip.Addr, encap site.Encap, nonce Nonce, promise time.Duration) ([]byte, error) {
	data := make(gopacket.Payload, echoDataSize)
	n := copy(data, question+string(nonce[:]))
	binary.BigEndian.PutUint16(data[n:], uint16(min(promise.Milliseconds(), math.MaxUint16)))
	if backend.Is4() {
		request := &layers.ICMPv4{TypeCode: layers.CreateICMPv4TypeCode(layers.ICMPv4TypeEchoRequest, 0)}
		return serialize(header(encap, backend), ipHeader(source, backend, layers.IPProtocolICMPv4), request, data)
	}
	ip, request := ipHeader(source, backend, layers.IPProtocolICMPv6), &layers.ICMPv6{TypeCode: layers.CreateICMPv6TypeCode(layers.ICMPv6TypeEchoRequest, 0)}
	if err := request.SetNetworkLayerForChecksum(ip); err != nil {
		return nil, err
	}
	return serialize(header(encap, backend), ip, request, &layers.ICMPv6Echo{}, data)
}

// Frame wraps a tunnel's UDP payload as XDP does, with no outer checksum. A VLAN of 0 stands for no tag.
func Frame(fromMAC, toMAC [6]byte, vlan uint16, from, to netip.AddrPort, payload []byte) ([]byte, error) {
	kind := layers.EthernetTypeIPv4
	if to.Addr().Is6() {
		kind = layers.EthernetTypeIPv6
	}
	link := &layers.Ethernet{SrcMAC: fromMAC[:], DstMAC: toMAC[:], EthernetType: kind}
	parts := []gopacket.SerializableLayer{link}
	if vlan != 0 {
		link.EthernetType, parts = layers.EthernetTypeDot1Q, append(parts, &layers.Dot1Q{VLANIdentifier: vlan, Type: kind})
	}
	udp, _ := binary.Append(nil, binary.BigEndian, [4]uint16{from.Port(), to.Port(), uint16(8 + len(payload)), 0}) // numbers cannot fail
	return serialize(append(parts, ipHeader(from.Addr(), to.Addr(), layers.IPProtocolUDP), gopacket.Payload(udp), gopacket.Payload(payload))...)
}

// ReadEcho reads either kind of reply, with or without its headers. answer is nil in the kernel's.
func ReadEcho(reply []byte, nonce Nonce) (answer *[answerSize]byte, ok bool) {
	if len(reply) < echoDataSize {
		return nil, false
	}
	data := reply[len(reply)-echoDataSize:]
	words, rest := string(data[:len(question)]), data[len(question):]
	rest, ok = bytes.CutPrefix(rest, nonce[:])
	if ok && words == answered {
		return (*[answerSize]byte)(rest), true
	}
	return nil, ok && words == question
}
