package bgp

import (
	"cmp"
	"encoding/binary"
	"errors"
	"fmt"
	"maps"
	"math/rand/v2"
	"net"
	"net/netip"
	"slices"
	"sync"
	"time"

	"golang.org/x/net/ipv6"

	"fairlead/internal/wait"
)

const (
	// callInterval is the least time between two calls for the router.
	callInterval = recheck - 200*time.Millisecond
	// memory is for how long a router that has answered counts as present.
	memory = 3 * recheck
)

var (
	allNodes   = net.ParseIP("ff02::1")
	allRouters = net.ParseIP("ff02::2")
)

// finder finds the link-local address of the router on a link, and makes this host known to it.
//
// It solicits a router advertisement, and also pings all routers, since BIRD advertises nothing unless told to. FRR takes
// a session only from an address that has sent an advertisement, so the finder sends one, which offers no route.
type finder struct {
	device  string
	changed chan<- struct{}

	conn   *ipv6.PacketConn
	pingID uint16
	called time.Time
	err    error // why the last call failed

	mu    sync.Mutex
	link  int
	heard map[netip.Addr]answer
}

// answer is when a router was last heard, and when it last advertised itself.
type answer struct{ heard, advertised time.Time }

// routersAmong lists the addresses that have advertised themselves lately, or failing that all. A router with two
// link-local addresses may advertise from one and answer pings from the other.
func routersAmong(heard map[netip.Addr]answer) []netip.Addr {
	all := slices.SortedFunc(maps.Keys(heard), netip.Addr.Compare)
	if advertisers := slices.DeleteFunc(slices.Clone(all), func(a netip.Addr) bool { return time.Since(heard[a].advertised) > memory }); len(advertisers) > 0 {
		return advertisers
	}
	return all
}

// find calls for the router, and returns the one that has answered lately. If none has, that is the known one, if any.
func (f *finder) find(known netip.Addr) (netip.Addr, error) {
	if time.Since(f.called) >= callInterval {
		f.called, f.err = time.Now(), f.call()
	}
	if f.err != nil {
		return netip.Addr{}, fmt.Errorf("cannot look for a router on %s: %w", f.device, f.err)
	}
	f.mu.Lock()
	defer f.mu.Unlock()
	maps.DeleteFunc(f.heard, func(_ netip.Addr, last answer) bool { return time.Since(last.heard) > memory })
	switch routers := routersAmong(f.heard); {
	case len(routers) == 1:
		return routers[0], nil
	case len(routers) > 1:
		return netip.Addr{}, fmt.Errorf("%s has several routers, such as %v and %v; name each by its address", f.device, routers[0], routers[1])
	case known.IsValid():
		return known, nil
	}
	return netip.Addr{}, fmt.Errorf("no router has answered on %s; check that it has IPv6 on that link, or name it by its address", f.device)
}

func (f *finder) call() error {
	device, err := net.InterfaceByName(f.device)
	switch {
	case err != nil:
		return errors.New("there is no such interface")
	case device.Flags&net.FlagRunning == 0:
		return errors.New("the link is down")
	case f.conn == nil:
		if err := f.open(); err != nil {
			return err
		}
	}
	f.mu.Lock()
	f.link = device.Index
	f.mu.Unlock()

	// The kernel fills in the checksums. The advertisement's zeros say that this host is no default router.
	solicitation := icmpMessage(ipv6.ICMPTypeRouterSolicitation, 8)
	advertisement := icmpMessage(ipv6.ICMPTypeRouterAdvertisement, 16)
	if len(device.HardwareAddr) == 6 {
		const sourceLinkAddress, oneUnit = 1, 1
		advertisement = append(append(advertisement, sourceLinkAddress, oneUnit), device.HardwareAddr...)
	}
	ping := icmpMessage(ipv6.ICMPTypeEchoRequest, 8)
	binary.BigEndian.PutUint16(ping[4:], f.pingID)
	send := func(message []byte, to net.IP) error {
		_, err := f.conn.WriteTo(message, &ipv6.ControlMessage{IfIndex: device.Index, HopLimit: 255}, &net.IPAddr{IP: to})
		return err
	}
	if err := cmp.Or(send(advertisement, allNodes), send(solicitation, allRouters), send(ping, allRouters)); err != nil {
		return fmt.Errorf("%w; check that the interface has an IPv6 link-local address", err)
	}
	return nil
}

func icmpMessage(kind ipv6.ICMPType, size int) []byte {
	message := make([]byte, size)
	message[0] = byte(kind)
	return message
}

func (f *finder) open() error {
	raw, err := net.ListenIP("ip6:ipv6-icmp", &net.IPAddr{IP: net.IPv6unspecified})
	if err != nil {
		return err
	}
	var filter ipv6.ICMPFilter
	filter.SetAll(true)
	filter.Accept(ipv6.ICMPTypeRouterAdvertisement)
	filter.Accept(ipv6.ICMPTypeEchoReply)
	conn := ipv6.NewPacketConn(raw)
	// A host that forwards would otherwise answer its own ping.
	err = errors.Join(conn.SetICMPFilter(&filter), conn.SetMulticastLoopback(false), conn.SetControlMessage(ipv6.FlagInterface, true))
	if err != nil {
		return errors.Join(err, conn.Close())
	}
	f.conn, f.pingID, f.heard = conn, uint16(rand.Uint32()), map[netip.Addr]answer{}
	go f.listen()
	return nil
}

func (f *finder) listen() {
	buffer := make([]byte, 64)
	for {
		n, control, from, err := f.conn.ReadFrom(buffer)
		if errors.Is(err, net.ErrClosed) {
			return
		}
		if sender, ok := from.(*net.IPAddr); ok && err == nil && control != nil && fromRouter(buffer[:n], f.pingID) {
			address, _ := netip.AddrFromSlice(sender.IP)
			f.hear(address, control.IfIndex, ipv6.ICMPType(buffer[0]) == ipv6.ICMPTypeRouterAdvertisement)
		}
	}
}

// fromRouter reports whether an ICMPv6 message shows its sender to be a router. An advertisement with a router lifetime
// of 0 does not, for it may be another balancer's.
func fromRouter(message []byte, pingID uint16) bool {
	if len(message) < 8 {
		return false
	}
	if ipv6.ICMPType(message[0]) == ipv6.ICMPTypeEchoReply {
		return binary.BigEndian.Uint16(message[4:]) == pingID
	}
	return binary.BigEndian.Uint16(message[6:]) > 0
}

func (f *finder) hear(address netip.Addr, link int, advertises bool) {
	const most = 16 // two are enough to refuse, and nothing on the link should make the map grow
	f.mu.Lock()
	defer f.mu.Unlock()
	address = address.WithZone(f.device)
	last, known := f.heard[address]
	if link != f.link || !linkLocal6(address) || !known && len(f.heard) >= most {
		return
	}
	last.heard = time.Now()
	if advertises {
		last.advertised = last.heard
	}
	f.heard[address] = last
	if !known {
		wait.Wake(f.changed)
	}
}

func (f *finder) close() {
	if f.conn != nil {
		_ = f.conn.Close() // datagrams leave when they are sent
	}
}
