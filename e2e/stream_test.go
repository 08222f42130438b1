package e2e

import (
	"context"
	"encoding/binary"
	"fmt"
	"net"
	"net/netip"
	"sync"
	"time"

	"fairlead/internal/lab"
)

// packetStream sends numbered datagrams to sparePort of both VIPs, over many flows, and counts them on the backends.
type packetStream struct {
	site   *testSite
	stop   context.CancelFunc
	sender sync.WaitGroup

	mu      sync.Mutex
	arrived []int // by number
	missing int
	err     error
}

// window keeps the stream from overflowing a queue while the machine is busy, which would be no fault of a balancer's.
const window = 128

func (s *testSite) packetStream() *packetStream {
	s.t.Helper()
	p := &packetStream{site: s}
	for _, h := range s.Backends() {
		socket := s.listen(h, "udp", fmt.Sprint("[::]:", sparePort))
		s.must(socket.SetReadDeadline(time.Time{}))
		go p.receive(socket)
	}
	var flows []net.Conn
	for i := range 32 {
		flow, err := s.Client.DialContext(s.ctx(), "udp", netip.AddrPortFrom(bothVIPs[i%2], sparePort).String())
		s.must(err)
		s.t.Cleanup(func() { _ = flow.Close() })
		flows = append(flows, flow)
	}
	var ctx context.Context
	ctx, p.stop = context.WithCancel(s.t.Context())
	p.sender.Go(func() {
		for tick := time.Tick(time.Millisecond); ctx.Err() == nil; <-tick {
			p.send(flows)
		}
	})
	return p
}

func (p *packetStream) send(flows []net.Conn) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if number := len(p.arrived); p.missing < window && p.err == nil {
		p.arrived, p.missing = append(p.arrived, 0), p.missing+1
		_, p.err = flows[number%len(flows)].Write(binary.BigEndian.AppendUint32(nil, uint32(number)))
	}
}

func (p *packetStream) receive(socket net.PacketConn) {
	for payload := make([]byte, 4); ; {
		if _, _, err := socket.ReadFrom(payload); err != nil {
			return
		}
		number := binary.BigEndian.Uint32(payload)
		p.mu.Lock()
		if p.arrived[number]++; p.arrived[number] == 1 {
			p.missing--
		} else {
			p.err = fmt.Errorf("packet %d arrived %d times", number, p.arrived[number])
		}
		p.mu.Unlock()
	}
}

func (p *packetStream) state() (sent, missing int, err error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	return len(p.arrived), p.missing, p.err
}

// flow waits until every flow has sent a few more packets.
func (p *packetStream) flow() {
	p.site.t.Helper()
	before, _, _ := p.state()
	p.site.await(func() error {
		sent, missing, err := p.state()
		if p.site.must(err); sent < before+window {
			return fmt.Errorf("the stream is stuck, with %d of %d packets missing", missing, sent)
		}
		return nil
	})
}

// finish fails the test unless every packet has arrived just once.
func (p *packetStream) finish() {
	p.site.t.Helper()
	p.stop()
	p.sender.Wait()
	p.site.await(func() error {
		sent, missing, err := p.state()
		if p.site.must(err); missing > 0 {
			return fmt.Errorf("%d of %d packets are lost", missing, sent)
		}
		p.site.t.Logf("all %d packets arrived", sent)
		return nil
	})
}

// streamService takes the packets of a packetStream.
func streamService(keys lab.Keys) lab.Service {
	return lab.Service{Name: "stream", Protocol: "udp", Ports: []uint16{sparePort}, Keys: keys}
}
