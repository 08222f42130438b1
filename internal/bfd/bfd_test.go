package bfd

import (
	"errors"
	"net"
	"net/netip"
	"testing"
	"time"

	"golang.org/x/net/ipv4"

	"fairlead/internal/lab/labtest"
	"fairlead/internal/lab/netns"
)

func TestOneHopSessionTakesOnlyPacketsFromTheLinkAndOwnsItsPort(t *testing.T) {
	host, router := labtest.Namespace(t), labtest.Namespace(t)
	labtest.Must(t, netns.Veth(host, "eth0", router, "eth0", 0),
		host.AddAddress("eth0", netip.MustParsePrefix("198.51.100.2/24")), router.AddAddress("eth0", netip.MustParsePrefix("198.51.100.1/24")))
	socket, err := router.ListenPacket("udp4", ":3784")
	labtest.Must(t, err)
	defer socket.Close()
	far := ipv4.NewPacketConn(socket)
	labtest.Must(t, far.SetControlMessage(ipv4.FlagTTL, true), far.SetReadDeadline(time.Now().Add(labtest.Patience)))
	open := func(e *Endpoint) (s *Session, err error) {
		err = host.Do(func() error {
			s, err = e.Open(Config{Peer: netip.MustParseAddr("198.51.100.1"), Timers: quick})
			return err
		})
		return s, err
	}
	s, err := open(&Endpoint{})
	labtest.Must(t, err)

	data := make([]byte, 100)
	n, control, from, err := far.ReadFrom(data)
	labtest.Must(t, err)
	first, err := parse(data[:n])
	if port := from.(*net.UDPAddr).Port; err != nil || first.state != Down || control.TTL != 255 || port < 49152 {
		t.Fatalf("got %+v, %v with TTL %d from port %d", first, err, control.TTL, port)
	}
	answer := func(ttl int) {
		p := packet{state: Init, multiplier: 3, mine: 1, yours: first.mine, tx: time.Minute, rx: time.Second}
		labtest.Must(t, far.SetTTL(ttl))
		_, err := far.WriteTo(p.appendTo(nil), nil, &net.UDPAddr{IP: from.(*net.UDPAddr).IP, Port: singleHopPort})
		labtest.Must(t, err)
	}
	answer(254)
	labtest.Eventually(t, "the packet to be refused", func() bool { return errors.Is(s.Status().Problem, errFarAway) })
	answer(255)
	labtest.Eventually(t, "the session to come up", func() bool { return s.Status().State == Up })

	if _, err := open(&Endpoint{}); !errors.Is(err, ErrPortTaken) {
		t.Errorf("a second endpoint got %v", err)
	}
	s.Close(0)
	s, err = open(&Endpoint{})
	labtest.Must(t, err)
	s.Close(0)
}
