package e2e

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"slices"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"fairlead/internal/lab"
	"fairlead/internal/site"
)

func TestDrainedBackendKeepsOldConnectionsAndGetsNoNewOnes(t *testing.T) {
	t.Parallel()
	eachTable(t, func(t *testing.T, keys lab.Keys) {
		s := newSite(t, lab.Options{})
		s.addBalancers("lb1", "lb2")
		a := s.addBackends("a", "b", "c")[0]
		s.start(lab.Service{Name: "web", Keys: keys})
		traffic := s.traffic(lab.Load{Busy: 20, Idle: 80, NewEvery: time.Millisecond})
		s.drainBackend(a)
		if served := s.sample(1000); served["a"] > 0 || len(served) != 2 {
			t.Errorf("new connections went to %v", served)
		}

		waited := make(chan lab.Result, 1)
		go func() { waited <- s.fairlead("drain", "a", "--role", "backend", "--wait") }()
		report := traffic.Check()
		s.must(report.Err(), atLeast("connections on a", report.ByBackend["a"], 1))
		select {
		case result := <-waited:
			t.Fatalf("drain --wait ended while a had connections: %+v", result)
		case <-time.After(2 * time.Second): // several times what a backend takes to report
		}
		traffic.Renew(func(conn lab.ConnReport) bool { return conn.Backend == "a" })
		s.wantStatus(<-waited, 0)

		// Which means that it can be powered off.
		s.must(a.Crash(), traffic.Finish().Err())
	})
}

func TestClientThatReusesItsPortLeavesADrainedBackend(t *testing.T) {
	t.Parallel()
	eachTable(t, func(t *testing.T, keys lab.Keys) {
		s := newSite(t, lab.Options{})
		s.addBalancers("lb1")
		backends := s.addBackends("a", "b")
		s.start(lab.Service{Name: "web", Keys: keys})
		var closed []site.Flow
		for _, vip := range bothVIPs {
			s.dialTo(backends[1], vip) // so that no neighbour is left to resolve
			s.dialTo(backends[0], vip) // so that the drain does not end
			conn := s.dialTo(backends[0], vip)
			conn.Close()
			closed = append(closed, conn.Flow)
		}
		s.drainBackend(backends[0])
		for _, flow := range closed {
			conn := s.dial(site.TCP, flow.VIP.Addr(), flow.Client.Port())
			retransmits, err := retransmitsOf(conn)
			if s.must(err); conn.Answer.Backend != "b" || retransmits > 0 {
				t.Errorf("%v reached %s after %d retransmissions", flow, conn.Answer.Backend, retransmits)
			}
		}
	})
}

// retransmitsOf counts the segments that a TCP connection has sent again, its SYN included.
func retransmitsOf(c *lab.Conn) (int, error) {
	tcp, ok := c.Socket.(*net.TCPConn)
	if !ok {
		return 0, errors.New("only TCP retransmits")
	}
	raw, err := tcp.SyscallConn()
	if err != nil {
		return 0, err
	}
	var info *unix.TCPInfo
	controlErr := raw.Control(func(fd uintptr) { info, err = unix.GetsockoptTCPInfo(int(fd), unix.SOL_TCP, unix.TCP_INFO) })
	if err := errors.Join(controlErr, err); err != nil {
		return 0, err
	}
	return int(info.Total_retrans), nil
}

func TestUDPDrainEndsAtItsDeadline(t *testing.T) {
	t.Parallel()
	s := newSite(t, lab.Options{})
	s.addBalancers("lb1")
	backends := s.addBackends("a", "b")
	s.start(streamService(adaptive()))

	vip := netip.AddrPortFrom(lab.VIP4, sparePort)
	flow := site.Flow{Client: netip.AddrPortFrom(s.Client.IPv4, 4000), VIP: vip, Protocol: site.UDP}
	if s.destination(flow).Current != backends[0].Name {
		slices.Reverse(backends)
	}
	client := s.listen(s.Client, "udp4", flow.Client.String())
	sending, stop := context.WithCancel(t.Context())
	defer stop()
	go func() {
		for tick := time.Tick(10 * time.Millisecond); sending.Err() == nil; <-tick {
			_, _ = client.WriteTo([]byte("."), net.UDPAddrFromAddrPort(vip)) // a failure shows as silence
		}
	}()
	// It is the connected socket that keeps the flow on its backend.
	session, err := backends[0].DialWith(s.ctx(), &net.Dialer{LocalAddr: net.UDPAddrFromAddrPort(vip)}, "udp4", flow.Client.String())
	s.must(err)
	defer session.Close()
	successor := s.listen(backends[1], "udp4", fmt.Sprint(":", sparePort))
	moved := make(chan time.Time, 1)
	go func() {
		if _, _, err := successor.ReadFrom(make([]byte, 1)); err == nil {
			moved <- time.Now()
		}
		close(moved)
	}()

	const deadline = 3 * time.Second
	began := time.Now()
	s.run(4, "drain", backends[0].Name, "--deadline", deadline.String(), "--wait")
	if took := (<-moved).Sub(began); took < deadline || took > deadline+slack {
		t.Errorf("the flow moved after %s; the deadline was %s", took, deadline)
	}
}

func TestDrainsOutlastTheConductor(t *testing.T) {
	t.Parallel()
	s := newSite(t, lab.Options{})
	balancers, backends := s.addBalancers("lb1", "lb2"), s.addBackends("a", "b")
	s.start(lab.Service{Name: "web", Keys: adaptive()})
	traffic := s.traffic(lab.Load{Busy: 10, Idle: 50, NewEvery: 10 * time.Millisecond})
	s.run(0, "drain", "a", "--reason", "new disk")
	s.run(0, "drain", "lb1", "--reason", "new kernel")
	s.awaitOut(backends[0])

	for _, loseState := range []bool{false, true} {
		s.Conductor.Kill()
		s.must(traffic.Check().Err())
		if loseState {
			s.must(os.RemoveAll(s.Conductor.StateDir()))
		}
		s.must(s.Conductor.Start(s.ctx()))
		s.ready()
		s.must(traffic.Check().Err(), contains("status", s.run(0, "status").Stdout, "new disk", "new kernel"))
		if served, hops := s.sample(50), s.nextHops(lab.VIP4); served["a"] > 0 || !slices.Equal(hops, balancers[1:]) {
			t.Errorf("state lost: %t; new connections go through %v to %v", loseState, hops, served)
		}
	}

	// An undrain lifts only the drain with its own reason.
	s.run(0, "drain", "a", "--reason", "new fan")
	s.run(0, "undrain", "a", "--reason", "new disk")
	s.run(0, "undrain", "lb1", "--reason", "new kernel")
	s.awaitRoute(lab.VIP4, balancers...)
	s.ready()
	if served := s.sample(50); served["a"] > 0 {
		t.Errorf("with one drain left, new connections go to %v", served)
	}
	s.run(0, "undrain", "a", "--reason", "new fan")
	s.awaitServing()
	s.must(traffic.Finish().Err())
}
