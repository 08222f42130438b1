package health

import (
	"context"
	"encoding/binary"
	"net"
	"net/netip"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/gopacket/gopacket"
	"github.com/gopacket/gopacket/layers"
	"golang.org/x/sys/unix"

	"fairlead/internal/site"
)

// icmpPace is the time that Linux leaves between ICMP errors to one peer, after a short burst.
const icmpPace = time.Second

// entrance is a way into a backend's tunnel.
type entrance struct {
	encap site.Encap
	port  uint16
}

func entranceOf(encap site.Encap, ports site.TunnelPorts, backend netip.Addr) entrance {
	switch {
	case encap == site.GUE:
		return entrance{encap, ports.GUE}
	case backend.Is4():
		return entrance{site.FOU, ports.FOU4}
	}
	return entrance{site.FOU, ports.FOU6}
}

// tunnel probes whether a backend decapsulates. The inner packet is UDP from the probe's own socket to a closed port
// of the backend, so the ICMP error that quotes it comes back to that socket, and no privilege is needed.
//
// Backends limit such errors, so all checks of one share a tunnel, and an answer stands until another can be had.
type tunnel struct {
	backend netip.Addr
	// source is nil until there is a route to the backend. moved is called when it changes.
	source atomic.Pointer[netip.Addr]
	moved  func()
	// entrances counts those that are checked.
	entrances atomic.Int32
	// answered holds, for each encapsulation, when it was last found to work. Taking that is the turn to probe.
	answered map[site.Encap]chan time.Time
}

func newTunnel(backend netip.Addr, moved func()) *tunnel {
	t := &tunnel{backend: backend, moved: moved, answered: map[site.Encap]chan time.Time{}}
	for _, encap := range []site.Encap{site.FOU, site.GUE} {
		t.answered[encap] = make(chan time.Time, 1)
		t.answered[encap] <- time.Time{}
	}
	if source, err := sourceFor(backend); err == nil { // Otherwise the first probe reports it.
		t.source.Store(&source)
	}
	return t
}

// sourceFor asks the routes which address a packet to backend would come from. It sends nothing.
func sourceFor(backend netip.Addr) (netip.Addr, error) {
	conn, err := net.DialUDP("udp", nil, net.UDPAddrFromAddrPort(netip.AddrPortFrom(backend, site.ProbePort)))
	if err != nil {
		return netip.Addr{}, err
	}
	defer conn.Close()
	return localOf(conn).Addr(), nil
}

func localOf(conn *net.UDPConn) netip.AddrPort {
	local := conn.LocalAddr().(*net.UDPAddr).AddrPort()
	return netip.AddrPortFrom(local.Addr().Unmap().WithZone(""), local.Port())
}

func (t *tunnel) probe(ctx context.Context, via entrance) error {
	var answered time.Time
	select {
	case answered = <-t.answered[via.encap]:
		defer func() { t.answered[via.encap] <- answered }()
	case <-ctx.Done():
		return ctx.Err()
	}
	if time.Since(answered) < time.Duration(t.entrances.Load())*icmpPace {
		return nil
	}
	source, err := sourceFor(t.backend)
	if err != nil {
		return err
	}
	if old := t.source.Swap(&source); old == nil || *old != source {
		t.moved()
	}
	sent := time.Now()
	if err := knock(ctx, source, t.backend, via); err != nil {
		return err
	}
	answered = sent
	return nil
}

// knock sends one probe, and waits for the error that it draws.
func knock(ctx context.Context, source, backend netip.Addr, via entrance) error {
	level, option := unix.IPPROTO_IP, unix.IP_RECVERR
	if backend.Is6() {
		level, option = unix.IPPROTO_IPV6, unix.IPV6_RECVERR
	}
	conn, err := net.ListenUDP("udp", net.UDPAddrFromAddrPort(netip.AddrPortFrom(source, 0)))
	if err != nil {
		return err
	}
	defer conn.Close()
	defer interrupt(ctx, conn)()
	raw, err := conn.SyscallConn()
	if err != nil {
		return err
	}
	if failed := raw.Control(func(fd uintptr) { err = unix.SetsockoptInt(int(fd), level, option, 1) }); failed != nil {
		return failed
	}
	if err != nil {
		return err
	}
	packet, err := encapsulate(localOf(conn), backend, via.encap)
	if err != nil {
		return err
	}
	if _, err := conn.WriteToUDPAddrPort(packet, netip.AddrPortFrom(backend, via.port)); err != nil {
		return err
	}
	if failed := raw.Read(func(fd uintptr) bool {
		err = readError(int(fd))
		return err != unix.EAGAIN //nolint:errorlint // It is a bare number.
	}); failed != nil {
		return failed
	}
	return err
}

// readError takes an ICMP error from a socket's queue. It returns nil for one that quotes the inner packet, which only
// a host that decapsulated can have seen, and otherwise the reason why the outer one failed.
func readError(fd int) error {
	control := make([]byte, 256)
	_, n, _, about, err := unix.Recvmsg(fd, make([]byte, 1), control, unix.MSG_ERRQUEUE)
	if err != nil {
		return err
	}
	var port int
	switch a := about.(type) {
	case *unix.SockaddrInet4:
		port = a.Port
	case *unix.SockaddrInet6:
		port = a.Port
	}
	if port == site.ProbePort {
		return nil
	}
	messages, err := unix.ParseSocketControlMessage(control[:n])
	if err != nil || len(messages) == 0 || len(messages[0].Data) < 4 {
		return unix.EPROTO
	}
	return syscall.Errno(binary.NativeEndian.Uint32(messages[0].Data)) // The first field of sock_extended_err.
}

// encapsulate returns the UDP payload of a probe.
func encapsulate(from netip.AddrPort, backend netip.Addr, encap site.Encap) ([]byte, error) {
	const hops = 64
	var (
		ip interface {
			gopacket.NetworkLayer
			gopacket.SerializableLayer
		}
		protocol byte
	)
	if backend.Is4() {
		protocol = unix.IPPROTO_IPIP
		ip = &layers.IPv4{Version: 4, TTL: hops, Protocol: layers.IPProtocolUDP, SrcIP: from.Addr().AsSlice(), DstIP: backend.AsSlice()}
	} else {
		protocol = unix.IPPROTO_IPV6
		ip = &layers.IPv6{Version: 6, HopLimit: hops, NextHeader: layers.IPProtocolUDP, SrcIP: from.Addr().AsSlice(), DstIP: backend.AsSlice()}
	}
	udp := &layers.UDP{SrcPort: layers.UDPPort(from.Port()), DstPort: site.ProbePort}
	if err := udp.SetNetworkLayerForChecksum(ip); err != nil {
		return nil, err
	}
	var header gopacket.Payload
	if encap == site.GUE {
		header = []byte{1, protocol, 0, 0, 0, 0, 0, 0} // One private word, which lists no hops.
	}
	packet := gopacket.NewSerializeBuffer()
	err := gopacket.SerializeLayers(packet, gopacket.SerializeOptions{FixLengths: true, ComputeChecksums: true},
		header, ip, udp, gopacket.Payload("fairlead health check"))
	return packet.Bytes(), err
}
