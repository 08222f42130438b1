package ebpf

import (
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"slices"
	"strings"
	"testing"
	"time"

	cilium "github.com/cilium/ebpf"
	"github.com/vishvananda/netlink"

	"fairlead/internal/lab/labtest"
)

// bucket is a current backend and then its holders.
type bucket []*hopBackend

// absentBackend has an address on the near link that nothing answers.
func absentBackend(i int) *hopBackend {
	return &hopBackend{address: dualOf(fmt.Sprint("198.51.100.", 70+i), fmt.Sprint("2001:db8:1::", 70+i))}
}

// listState is hopState with tables of holders, each of which has the same backends in all its buckets.
func listState(kind tunnelKind, self *hopBackend, tables ...bucket) State {
	var backends []Backend
	var holders Holders
	for i, row := range tables {
		t := HolderTable{Table: []Table{Maglev, Adaptive, Adaptive}[i], Key: rigKey}
		for _, address := range addressesOf(kind, row) {
			if !slices.Contains(backends, Backend{Address: address}) {
				backends = append(backends, Backend{Address: address})
			}
			index := uint16(slices.Index(backends, Backend{Address: address}))
			t.Columns = append(t.Columns, slices.Repeat([]uint16{index}, []int{MaglevBuckets, 256, 1024}[i]))
		}
		holders.Tables = append(holders.Tables, t)
	}
	state := hopState(kind.encap, self.address.in(kind.outer6))
	for i := range state.Services {
		s := &state.Services[i]
		s.Backends, s.Holders, s.Current = slices.Clone(backends), cloneHolders(&holders), nil
	}
	return state
}

// steerLists gives the tables to their backends, after edit has had each service, and leaves them without trust. It
// sends the client's packets to the current backend.
func (s *hopSite) steerLists(t testing.TB, kind tunnelKind, edit func(*Service), tables ...bucket) {
	for _, b := range slices.Concat(tables...) {
		if b.redirector == nil {
			continue
		}
		state := listState(kind, b, tables...)
		for i := range state.Services {
			if edit != nil {
				edit(&state.Services[i])
			}
		}
		labtest.Must(t, b.redirector.Trust(0), b.redirector.Apply(t.Context(), state))
	}
	s.setBalancer(s.towards(kind, tables[0][0]))
}

// towards returns what a balancer does that takes the backend for the current one.
func (s *hopSite) towards(kind tunnelKind, b *hopBackend) func(packet []byte) {
	return func(packet []byte) { sendTunnel(s.socket, kind.encap, packet, b.address.in(kind.outer6)) }
}

// openOn opens a connection while the backend is alone in the tables.
func (s *hopSite) openOn(t *testing.T, kind tunnelKind, v6 bool, b *hopBackend) net.Conn {
	t.Helper()
	s.steerLists(t, kind, nil, bucket{b})
	return s.connect(t, v6, b)
}

func gameFlow(v6 bool, port uint16) (client, vip netip.AddrPort) {
	return netip.AddrPortFrom(hopClient.in(v6), port), netip.AddrPortFrom(hopVIP.in(v6), 80)
}

func holdersAreAsked(t *testing.T, s *hopSite) {
	serveWeb(t, s.a, s.b, s.c)
	inEachTunnel(t, func(t *testing.T, kind tunnelKind, v6 bool) {
		onA, onC := s.openOn(t, kind, v6, s.a), s.openOn(t, kind, v6, s.c)
		s.steerLists(t, kind, nil, bucket{s.b, s.c, s.a})
		onB := s.connect(t, v6, s.b)
		// Balancers that lag send to a holder.
		for _, first := range []*hopBackend{s.b, s.c, s.a} {
			s.setBalancer(s.towards(kind, first))
			expectUpload(t, onA, 50_000)
			expectEcho(t, onB)
			expectEcho(t, onC)
		}
	})
}

func TestRedirectorFindsConnectionsAlongLongListsInThreeTables(t *testing.T) {
	t.Parallel()
	s := newHopSite(t)
	all := bucket{s.a, s.b, s.c}
	bridge, err := s.edge.Link("near")
	labtest.Must(t, err)
	for i := range 8 {
		b := newHopBackend(t, s.edge, fmt.Sprint("d", i), dualOf(fmt.Sprint("198.51.100.2", i), fmt.Sprint("2001:db8:1::2", i)), hopNear)
		port, err := s.edge.Link(b.name)
		labtest.Must(t, err)
		labtest.Must(t, s.edge.Netlink.LinkSetMaster(port, bridge))
		all = append(all, b)
	}
	serveWeb(t, all...)
	inEachTunnel(t, func(t *testing.T, kind tunnelKind, v6 bool) {
		var open []net.Conn
		for _, b := range all {
			open = append(open, s.openOn(t, kind, v6, b))
		}
		for _, tables := range [][]bucket{{all}, {all[:8], all[6:10], {all[10], all[0]}}} {
			s.steerLists(t, kind, nil, tables...)
			labtest.Must(t, s.a.redirector.Trust(time.Hour))
			for _, c := range open {
				expectEcho(t, c)
			}
		}
	})
}

func fullSizePacketWalks(t *testing.T, s *hopSite) {
	inEachTunnel(t, func(t *testing.T, kind tunnelKind, v6 bool) {
		client, vip := gameFlow(v6, 1111)
		onA := udpSocket(t, s.a.Namespace, vip, client)
		s.steerLists(t, kind, nil, bucket{s.b, s.c, s.a})
		hops := func() [2]uint64 { return [2]uint64{s.b.stats(t).SecondHops["game"], s.c.stats(t).SecondHops["game"]} }
		want := hops()
		want[0]++

		added := map[tunnelKind]int{{FOU, false}: 28, {FOU, true}: 48, {GUE, false}: 36, {GUE, true}: 56}[kind]
		payload := strings.Repeat("x", hopMTU-added-len(udpPacket(client, vip, nil)))
		s.towards(kind, s.b)(udpPacket(client, vip, []byte(payload)))
		expectDatagram(t, onA, payload)
		if got := hops(); got != want {
			t.Errorf("the first hop and the holder have counted %v, want %v", got, want)
		}
	})
}

// inEachStanding calls f with c as a holder in a bucket of b's, and with the backend to which c must give new connections.
func inEachStanding(t *testing.T, s *hopSite, kind tunnelKind, f func(want *hopBackend)) {
	s.steerLists(t, kind, nil, bucket{s.b, s.c, s.a})
	f(s.c)
	labtest.Must(t, s.c.redirector.Trust(time.Hour))
	f(s.b)
	s.steerLists(t, kind, func(s *Service) { s.Holders.Retired = true }, bucket{s.b, s.c, s.a})
	f(s.b)
}

func newFlowGoesToCurrent(t *testing.T, s *hopSite) {
	inEachTunnel(t, func(t *testing.T, kind tunnelKind, v6 bool) {
		recent, vip := gameFlow(v6, 2222)
		old, _ := gameFlow(v6, 1111)
		sockets := map[*hopBackend]*net.UDPConn{
			s.a: udpSocket(t, s.a.Namespace, vip, old),
			s.b: udpSocket(t, s.b.Namespace, vip, netip.AddrPort{}),
			s.c: udpSocket(t, s.c.Namespace, vip, netip.AddrPort{}),
		}
		inEachStanding(t, s, kind, func(want *hopBackend) {
			s.towards(kind, s.c)(udpPacket(old, vip, []byte("old")))
			expectDatagram(t, sockets[s.a], "old")
			s.towards(kind, s.c)(udpPacket(recent, vip, []byte("through a holder")))
			expectDatagram(t, sockets[want], "through a holder")
			s.towards(kind, s.b)(udpPacket(recent, vip, []byte("through the current")))
			expectDatagram(t, sockets[s.b], "through the current")
		})
	})
}

func synGoesToCurrent(t *testing.T, s *hopSite) {
	serveWeb(t, s.b, s.c)
	inEachTunnel(t, func(t *testing.T, kind tunnelKind, v6 bool) {
		toC := s.towards(kind, s.c)
		inEachStanding(t, s, kind, func(want *hopBackend) {
			s.setBalancer(toC)
			s.connect(t, v6, want)
		})

		s.steerLists(t, kind, nil, bucket{s.c})
		syns := make(chan []byte, 1)
		s.setBalancer(func(packet []byte) {
			if tcp := tcpOf(packet); tcp != nil && tcp.SYN {
				offer(syns, packet)
				toC(packet)
			}
		})
		c := s.dial(t, "tcp", v6, 80)
		s.setBalancer(func([]byte) {})
		state := listState(kind, s.c, bucket{s.b, s.c})
		labtest.Must(t, s.c.redirector.Apply(t.Context(), state), s.c.redirector.Trust(time.Hour))
		before := s.c.stats(t).Services["web"]
		toC(<-syns)
		labtest.Eventually(t, "c to keep the repeated SYN", func() bool { return s.c.stats(t).Services["web"] != before })
		if s.b.hasSocket(t, netlink.TCP_SYN_RECV, c.LocalAddr().(*net.TCPAddr).Port) {
			t.Error("the repeated SYN went to the current backend")
		}
	})
}

// expectUnclaimed checks that the first hop drops what the client writes, and that the connection goes on once the
// tables lead to its holder.
func (s *hopSite) expectUnclaimed(t *testing.T, kind tunnelKind, c net.Conn, first, holder *hopBackend) {
	t.Helper()
	before := first.stats(t).Drops["unclaimed"]
	_, err := io.WriteString(c, "patient")
	labtest.Must(t, err)
	labtest.Eventually(t, "the drop", func() bool { return first.stats(t).Drops["unclaimed"] > before })
	s.steerLists(t, kind, nil, bucket{first, holder})
	expectText(t, c, "patient")
}

func unclaimedPackets(t *testing.T, s *hopSite) {
	serveWeb(t, s.b, s.c)
	inEachTunnel(t, func(t *testing.T, kind tunnelKind, v6 bool) {
		for _, row := range []bucket{{s.b}, {s.b, s.a}} {
			c := s.openOn(t, kind, v6, s.c)
			s.steerLists(t, kind, func(s *Service) { s.Holders.Learning = true }, row)
			labtest.Must(t, s.b.redirector.Trust(time.Hour))
			s.expectUnclaimed(t, kind, c, s.b, s.c)

			s.steerLists(t, kind, nil, row)
			labtest.Must(t, s.b.redirector.Trust(time.Hour))
			expectReset(t, c)
		}

		// Nothing listens on a, so it cannot know that its own connections would show.
		c := s.openOn(t, kind, v6, s.c)
		s.steerLists(t, kind, nil, bucket{s.a, s.b})
		expectReset(t, c)
	})
}

// runOn returns what the backend's program does with a frame.
func (b *hopBackend) runOn(t *testing.T, frame []byte) (tcAction, []byte) {
	options := cilium.RunOptions{Data: frame, DataOut: make([]byte, len(frame)+256), Context: skbContext{Ifindex: uint32(b.eth0(t).Attrs().Index)}}
	var action uint32
	labtest.Must(t, b.Do(func() (err error) {
		action, err = b.redirector.running.program.Run(&options)
		return err
	}))
	return tcAction(action), options.DataOut
}

func strayFrame(kind tunnelKind, v6 bool, to *hopBackend) []byte {
	client, vip := gameFlow(v6, 1111)
	return tunnelFrame(kind.encap, netip.AddrPortFrom(hopNear.in(kind.outer6), 50000), flowPacket(TCP, client, vip, nil), to.address.in(kind.outer6))
}

func doubtfulComesLater(t *testing.T, s *hopSite) {
	serveWeb(t, s.a, s.c)
	inEachTunnel(t, func(t *testing.T, kind tunnelKind, v6 bool) {
		onA, onC := s.openOn(t, kind, v6, s.a), s.openOn(t, kind, v6, s.c)
		doubt := func(s *Service) { s.Backends[1].Doubtful, s.Backends[2].Doubtful = true, true }
		s.steerLists(t, kind, doubt, bucket{s.b, s.c, absentBackend(0)}, bucket{s.a})
		expectEcho(t, onA)
		expectEcho(t, onC)
	})
}

func stockComesLast(t *testing.T, s *hopSite) {
	serveWeb(t, s.a, s.c)
	makeStock := func(stock bool) {
		s.c.cfg.NoSecondHop = stock
		s.c.restart(t)
	}
	makeStock(true)
	defer makeStock(false)
	inEachTunnel(t, func(t *testing.T, kind tunnelKind, v6 bool) {
		// In the other order, c would reset a delayed acknowledgement for a.
		onC, onA := s.openOn(t, kind, v6, s.c), s.openOn(t, kind, v6, s.a)
		s.steerLists(t, kind, func(s *Service) { s.Backends[1].Stock = true }, bucket{s.b, s.c, s.a})
		expectEcho(t, onA)
		expectEcho(t, onC)

		client, vip := gameFlow(v6, 2222)
		onB := udpSocket(t, s.b.Namespace, vip, netip.AddrPort{})
		s.towards(kind, s.b)(udpPacket(client, vip, []byte("new")))
		expectDatagram(t, onB, "new")
	})
}

func holderNeedsNoTable(t *testing.T, s *hopSite) {
	serveWeb(t, s.a)
	inEachTunnel(t, func(t *testing.T, kind tunnelKind, v6 bool) {
		c := s.openOn(t, kind, v6, s.a)
		s.steerLists(t, kind, nil, bucket{s.b, s.c, s.a})
		// Neither knows b as a backend. a has two slots, and c has not even the service.
		for _, b := range []*hopBackend{s.a, s.c} {
			state := hopState(kind.encap, b.address.in(kind.outer6), addressesOf(kind, bucket{s.c, s.a})...)
			state.TunnelSources = hopNear.subnets()
			if b == s.c {
				state.Services = nil
			}
			labtest.Must(t, b.redirector.Apply(t.Context(), state))
		}
		expectEcho(t, c)
	})
}

// steerAcrossFamilies sends packets to b, whose holders c and a have addresses of the other family.
func (s *hopSite) steerAcrossFamilies(t *testing.T, kind tunnelKind) {
	for _, b := range []*hopBackend{s.a, s.b, s.c} {
		state := listState(tunnelKind{kind.encap, !kind.outer6}, b, bucket{s.b, s.c, s.a})
		state.TunnelSources = hopNear.subnets()
		for i := range state.Services {
			state.Services[i].Backends[0].Address = s.b.address.in(kind.outer6)
		}
		if b == s.b {
			state.Self = s.b.address.in(kind.outer6)
		}
		labtest.Must(t, b.redirector.Apply(t.Context(), state))
	}
	s.setBalancer(s.towards(kind, s.b))
}

func holdersOfOtherFamily(t *testing.T, s *hopSite) {
	serveWeb(t, s.a)
	inEachTunnel(t, func(t *testing.T, kind tunnelKind, v6 bool) {
		c := s.openOn(t, tunnelKind{kind.encap, !kind.outer6}, v6, s.a)
		s.steerAcrossFamilies(t, kind)
		expectUpload(t, c, 50_000)
	})
}

// imageChangesInMidWalk carries a frame from program to program, so that it can hold it up.
func imageChangesInMidWalk(t *testing.T, s *hopSite) {
	inEachTunnel(t, func(t *testing.T, kind tunnelKind, v6 bool) {
		s.b.restart(t) // which forgets the flow's shortcut
		s.steerLists(t, kind, nil, bucket{s.b, s.c, s.a})
		_, asked := s.b.runOn(t, strayFrame(kind, v6, s.b))
		_, returned := s.c.runOn(t, asked)
		s.steerLists(t, kind, nil, bucket{s.b, s.c, s.a})
		if action, next := s.b.runOn(t, returned); action != tcRedirect || len(next) != len(asked) {
			t.Errorf("with the same tables, got action %d and %d bytes for %d", action, len(next), len(asked))
		}

		// By the old cursor, a would now be passed over.
		s.steerLists(t, kind, nil, bucket{s.b, s.a, s.c})
		before := s.b.stats(t).Drops["hop_stale"]
		if action, _ := s.b.runOn(t, returned); action != tcDrop || s.b.stats(t).Drops["hop_stale"] == before {
			t.Errorf("with new tables, got action %d and drops %v", action, s.b.stats(t).Drops)
		}
	})
}

func TestRedirectorAsksAHolderInVainOnlyOnceForAFlow(t *testing.T) {
	t.Parallel()
	s := newHopSite(t)
	serveWeb(t, s.a, s.c)
	inEachTunnel(t, func(t *testing.T, kind tunnelKind, v6 bool) {
		c := s.openOn(t, kind, v6, s.a)
		s.steerLists(t, kind, nil, bucket{s.b, s.c, s.a})
		expectEcho(t, c)
		labtest.Must(t, s.edge.SetUp("c", false))
		defer func() { labtest.Must(t, s.edge.SetUp("c", true), s.edge.AddAddress("c", hopFar.subnets()[1])) }()
		expectUpload(t, c, 50_000)
	})
}

func translatedHolder(t *testing.T, s *hopSite) {
	serveWeb(t, s.a)
	inPod := udpSocket(t, addPod(t, s.c), netip.AddrPortFrom(netip.IPv6Unspecified(), 8080), netip.AddrPort{})
	translated := func(s *Service) { s.Holders.Translated = true }
	inEachTunnel(t, func(t *testing.T, kind tunnelKind, v6 bool) {
		// In the other order, c would reset a delayed acknowledgement for a.
		onC, onA := s.openOn(t, kind, v6, s.c), s.openOn(t, kind, v6, s.a)
		client, vip := gameFlow(v6, 4444)
		s.towards(kind, s.c)(udpPacket(client, vip, []byte("first")))
		expectDatagram(t, inPod, "first")

		s.steerLists(t, kind, nil, bucket{s.b, s.a, s.c})
		expectUpload(t, onC, 50_000)
		s.towards(kind, s.b)(udpPacket(client, vip, []byte("second")))
		expectDatagram(t, inPod, "second")

		// No listener shows on c.
		s.steerLists(t, kind, translated, bucket{s.c})
		expectEcho(t, onC)
		s.expectUnclaimed(t, kind, onA, s.c, s.a)
	})
}

func TestRedirectorLosesNoPacketFromABalancerWhileImagesAreSwapped(t *testing.T) {
	t.Parallel()
	s := newHopSite(t)
	kind, r := tunnelKind{}, s.b.redirector
	// In the second image every offset is another.
	states := []State{listState(kind, s.b, bucket{s.b, s.a}), listState(kind, s.b, bucket{s.b, s.a, s.c}, bucket{s.c})}
	slices.Reverse(states[1].Services)
	s.b.run(t, "iptables -A INPUT -m conntrack --ctstate NEW") // or another test's loading it would replace the program
	labtest.Must(t, r.Apply(t.Context(), states[0]))
	program, context, frame := r.running.program, &skbContext{Ifindex: uint32(s.b.eth0(t).Attrs().Index)}, strayFrame(kind, false, s.b)

	done := make(chan error, 1)
	go func() {
		var err error
		for i := 1; i <= 100 && err == nil; i++ {
			err = r.Apply(t.Context(), states[i%2])
		}
		done <- err
	}()
	err := s.b.Do(func() error {
		for len(done) == 0 {
			if action, _, err := timeOnce(program, frame, context); err != nil || action != tcRedirect {
				return errors.Join(err, fmt.Errorf("got action %d", action))
			}
		}
		return nil
	})
	labtest.Must(t, <-done, err)
}
