package ebpf

import (
	"encoding/binary"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strings"
	"testing"

	cilium "github.com/cilium/ebpf"
	"github.com/gopacket/gopacket"
	"github.com/gopacket/gopacket/layers"
	"github.com/vishvananda/netlink"

	"fairlead/ebpf/internal/hook"
	"fairlead/internal/lab/labtest"
	"fairlead/internal/lab/netns"
)

type xdpAction uint32

const (
	actionDrop xdpAction = iota + 1
	actionPass
	actionTX
	actionRedirect
)

func (a xdpAction) String() string {
	return [...]string{"aborted", "drop", "pass", "tx", "redirect"}[a]
}

var (
	rigPorts = TunnelPorts{FOU4: 5555, FOU6: 5556, GUE: 19523}
	rigKey   = [16]byte{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15}

	rigHostMAC   = net.HardwareAddr{2, 0, 0, 0, 0, 2}
	rigRouterMAC = net.HardwareAddr{2, 0, 0, 0, 0, 1}

	rigHost4, rigHost6     = netip.MustParseAddr("198.51.100.2"), netip.MustParseAddr("2001:db8:1::2")
	rigRouter4, rigRouter6 = netip.MustParseAddr("198.51.100.1"), netip.MustParseAddr("2001:db8:1::1")
	rigVIP4, rigVIP6       = netip.MustParseAddrPort("192.0.2.10:443"), netip.MustParseAddrPort("[2001:db8:f::10]:443")
	rigClient4, rigClient6 = netip.MustParseAddrPort("203.0.113.7:40000"), netip.MustParseAddrPort("[2001:db8:c::7]:40000")
	// The router has the way to backends in 10.0.0.0/8 and 2001:db8:b::/48, and to no others.
	rigA4, rigB4 = netip.MustParseAddr("10.0.0.11"), netip.MustParseAddr("10.0.0.12")
	rigA6, rigB6 = netip.MustParseAddr("2001:db8:b::11"), netip.MustParseAddr("2001:db8:b::12")
)

// xdpRig is a balancer's host, joined by eth0 to a router that forwards nothing.
type xdpRig struct {
	tb           testing.TB
	host, router *netns.Namespace
	config       BalancerConfig
	*Balancer
}

// newBareRig leaves eth0 without addresses, and starts no driver.
func newBareRig(tb testing.TB, mtu int) *xdpRig {
	tb.Helper()
	r := &xdpRig{tb: tb, host: labtest.Namespace(tb), router: labtest.Namespace(tb)}
	r.config = BalancerConfig{Interfaces: []string{"eth0"}, StateDir: tb.TempDir()}
	labtest.Must(tb, netns.Veth(r.host, "eth0", r.router, "eth0", mtu))
	r.setMAC(r.host, "eth0", rigHostMAC)
	r.setMAC(r.router, "eth0", rigRouterMAC)
	return r
}

func newXDPRig(tb testing.TB, mtu int) *xdpRig {
	tb.Helper()
	r := newBareRig(tb, mtu)
	r.address("eth0", "eth0")
	r.restart()
	return r
}

func (r *xdpRig) address(hostDevice, routerDevice string) {
	r.tb.Helper()
	labtest.Must(r.tb,
		r.host.AddAddress(hostDevice, netip.PrefixFrom(rigHost4, 24), netip.PrefixFrom(rigHost6, 64)),
		r.router.AddAddress(routerDevice, netip.PrefixFrom(rigRouter4, 24), netip.PrefixFrom(rigRouter6, 64)),
		r.host.SetRoute(netip.MustParsePrefix("10.0.0.0/8"), rigRouter4),
		r.host.SetRoute(netip.MustParsePrefix("2001:db8:b::/48"), rigRouter6),
	)
}

func (r *xdpRig) link(n *netns.Namespace, device string) netlink.Link {
	r.tb.Helper()
	link, err := n.Link(device)
	labtest.Must(r.tb, err)
	return link
}

func (r *xdpRig) setMAC(n *netns.Namespace, device string, mac net.HardwareAddr) {
	r.tb.Helper()
	labtest.Must(r.tb, n.Netlink.LinkSetHardwareAddr(r.link(n, device), mac))
}

// restart closes the driver, if there is one, and starts another from r.config.
func (r *xdpRig) restart() {
	r.tb.Helper()
	if r.Balancer != nil {
		labtest.Must(r.tb, r.Close())
	}
	labtest.Must(r.tb, r.host.Do(func() (err error) {
		r.Balancer, err = NewBalancer(r.config)
		return err
	}))
	b := r.Balancer
	r.tb.Cleanup(func() { labtest.Must(r.tb, b.Close()) })
}

func rigState(services ...Service) State {
	return State{Ports: rigPorts, Key: rigKey, Services: services}
}

// apply also waits for the router to answer, which on a busy machine can take longer than Apply does.
func (r *xdpRig) apply(want State) {
	r.tb.Helper()
	labtest.Eventually(r.tb, "the router's MAC address", func() bool {
		err := r.Apply(r.tb.Context(), want)
		if strings.Contains(fmt.Sprint(err, r.stats().Backends), "does not answer") {
			return false
		}
		labtest.Must(r.tb, err)
		return true
	})
}

func (r *xdpRig) stats() Stats {
	r.tb.Helper()
	stats, err := r.Stats()
	labtest.Must(r.tb, err)
	return stats
}

func (r *xdpRig) hook(device string) hook.State { return hook.Of(r.link(r.host, device)) }

// attached returns the program that the first interface runs.
func (r *xdpRig) attached() *cilium.Program {
	r.tb.Helper()
	program, err := cilium.NewProgramFromID(r.hook(r.config.Interfaces[0]).Program)
	labtest.Must(r.tb, err)
	r.tb.Cleanup(func() { _ = program.Close() })
	return program
}

func runXDP(tb testing.TB, program *cilium.Program, frame []byte) (xdpAction, []byte) {
	tb.Helper()
	options := cilium.RunOptions{Data: frame, DataOut: make([]byte, len(frame)+256)}
	action, err := program.Run(&options)
	labtest.Must(tb, err)
	return xdpAction(action), options.DataOut
}

// rigService returns a TCP service on both VIPs, whose every bucket has the first backend and, if given, the second.
func rigService(name string, backends ...netip.Addr) Service {
	s := Service{
		Name: name, Protocol: TCP, Ports: []PortRange{{443, 443}},
		Addresses: []netip.Prefix{netip.PrefixFrom(rigVIP4.Addr(), 32), netip.PrefixFrom(rigVIP6.Addr(), 128)},
		Current:   make([]uint16, MaglevBuckets),
	}
	for _, address := range backends {
		s.Backends = append(s.Backends, Backend{Address: address})
	}
	if len(backends) > 1 {
		s.Previous = slices.Repeat([]uint16{1}, MaglevBuckets)
	}
	return s
}

func rigBackends(n int) []Backend {
	backends := make([]Backend, n)
	for i := range backends {
		backends[i].Address = netip.AddrFrom4([4]byte{10, 1, byte(i >> 8), byte(i)})
		binary.BigEndian.PutUint32(backends[i].ServerID[:], uint32(i+1)*2654435761)
	}
	return backends
}

func networkLayer(from, to netip.Addr, protocol layers.IPProtocol) interface {
	gopacket.NetworkLayer
	gopacket.SerializableLayer
} {
	if from.Is4() {
		return &layers.IPv4{Version: 4, TTL: 60, Flags: layers.IPv4DontFragment, Protocol: protocol, SrcIP: from.AsSlice(), DstIP: to.AsSlice()}
	}
	return &layers.IPv6{Version: 6, HopLimit: 60, NextHeader: protocol, SrcIP: from.AsSlice(), DstIP: to.AsSlice()}
}

func serializeLayers(all ...gopacket.SerializableLayer) []byte {
	buffer := gopacket.NewSerializeBuffer()
	if err := gopacket.SerializeLayers(buffer, gopacket.SerializeOptions{FixLengths: true, ComputeChecksums: true}, all...); err != nil {
		panic(err)
	}
	return buffer.Bytes()
}

// flowPacket returns an IP packet: a TCP acknowledgement, or a UDP datagram.
func flowPacket(protocol Protocol, from, to netip.AddrPort, payload []byte) []byte {
	ip := networkLayer(from.Addr(), to.Addr(), layers.IPProtocol(protocol))
	if protocol == UDP {
		udp := &layers.UDP{SrcPort: layers.UDPPort(from.Port()), DstPort: layers.UDPPort(to.Port())}
		_ = udp.SetNetworkLayerForChecksum(ip)
		return serializeLayers(ip, udp, gopacket.Payload(payload))
	}
	tcp := &layers.TCP{SrcPort: layers.TCPPort(from.Port()), DstPort: layers.TCPPort(to.Port()), ACK: true}
	_ = tcp.SetNetworkLayerForChecksum(ip)
	return serializeLayers(ip, tcp, gopacket.Payload(payload))
}

// sizedPacket returns a TCP packet of this many bytes.
func sizedPacket(from, to netip.AddrPort, size int) []byte {
	return flowPacket(TCP, from, to, make([]byte, size-len(flowPacket(TCP, from, to, nil))))
}

// tooBigPacket returns the ICMP error that from would send about a packet.
func tooBigPacket(from, to netip.Addr, mtu int, quote []byte) []byte {
	if from.Is4() {
		icmp := &layers.ICMPv4{TypeCode: layers.CreateICMPv4TypeCode(3, 4), Seq: uint16(mtu)}
		ip := networkLayer(from, to, layers.IPProtocolICMPv4)
		ip.(*layers.IPv4).TTL = 64
		return serializeLayers(ip, icmp, gopacket.Payload(quote))
	}
	ip := networkLayer(from, to, layers.IPProtocolICMPv6)
	ip.(*layers.IPv6).HopLimit = 64
	icmp := &layers.ICMPv6{TypeCode: layers.CreateICMPv6TypeCode(2, 0)}
	_ = icmp.SetNetworkLayerForChecksum(ip)
	return serializeLayers(ip, icmp, gopacket.Payload(append(binary.BigEndian.AppendUint32(nil, uint32(mtu)), quote...)))
}

// fragmentPacket returns the part of a packet's payload from offset on, of at most size bytes, as a fragment.
func fragmentPacket(packet []byte, offset, size int) []byte {
	headerSize, more := 40, 0
	if packet[0]>>4 == 4 {
		headerSize = 20
	}
	out, part := slices.Clone(packet[:headerSize]), packet[headerSize+offset:]
	if len(part) > size {
		part, more = part[:size], 1
	}
	if headerSize == 20 {
		binary.BigEndian.PutUint16(out[2:], uint16(20+len(part)))
		binary.BigEndian.PutUint16(out[6:], uint16(more<<13|offset/8))
		out[10], out[11] = 0, 0
		binary.BigEndian.PutUint16(out[10:], gopacket.FoldChecksum(gopacket.ComputeChecksum(out, 0)))
	} else {
		binary.BigEndian.PutUint16(out[4:], uint16(8+len(part)))
		out = append(out, out[6], 0, byte(offset>>8), byte(offset|more), 0, 0, 0, 1)
		out[6] = byte(layers.IPProtocolIPv6Fragment)
	}
	return append(out, part...)
}

func etherFrame(to, from net.HardwareAddr, packet []byte) []byte {
	etherType := []byte{0x86, 0xdd}
	if packet[0]>>4 == 4 {
		etherType = []byte{8, 0}
	}
	return slices.Concat(to, from, etherType, packet)
}

// fromRouter puts a packet in a frame for the host.
func fromRouter(packet []byte) []byte { return etherFrame(rigHostMAC, rigRouterMAC, packet) }

// tunnelled is a tunnel packet, taken apart.
type tunnelled struct {
	mac, sourceMAC net.HardwareAddr
	vlan           uint16
	from, to       netip.AddrPort
	// gue is the GUE header with its private data, and is empty for FOU.
	gue, inner []byte
}

func parseTunnelled(frame []byte) (t tunnelled, err error) {
	packet := gopacket.NewPacket(frame, layers.LayerTypeEthernet, gopacket.Default)
	udp, ok := packet.Layer(layers.LayerTypeUDP).(*layers.UDP)
	if !ok || int(udp.Length) != 8+len(udp.Payload) || !slices.Contains([]uint16{rigPorts.FOU4, rigPorts.FOU6, rigPorts.GUE}, uint16(udp.DstPort)) {
		return t, fmt.Errorf("not a tunnel packet: %v", packet)
	}
	if ip, ok := packet.NetworkLayer().(*layers.IPv4); ok && gopacket.FoldChecksum(gopacket.ComputeChecksum(ip.Contents, 0)) != 0 {
		return t, fmt.Errorf("wrong checksum: %v", packet)
	}
	if tag, ok := packet.Layer(layers.LayerTypeDot1Q).(*layers.Dot1Q); ok {
		t.vlan = tag.VLANIdentifier
	}
	from, to := packet.NetworkLayer().NetworkFlow().Endpoints()
	t.mac, t.sourceMAC, t.inner = frame[:6], frame[6:12], udp.Payload
	t.from, t.to = netip.AddrPortFrom(rawAddress(from.Raw()), uint16(udp.SrcPort)), netip.AddrPortFrom(rawAddress(to.Raw()), uint16(udp.DstPort))
	if t.to.Port() == rigPorts.GUE {
		size := 4 + 4*int(t.inner[0])
		t.gue, t.inner = t.inner[:size], t.inner[size:]
	}
	return t, nil
}

func rawAddress(raw []byte) netip.Addr {
	address, _ := netip.AddrFromSlice(raw)
	return address.Unmap()
}
