package e2e

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"syscall"

	"golang.org/x/sync/errgroup"

	"fairlead/internal/lab"
	"fairlead/internal/site"
	"fairlead/internal/snapshot"
)

// perBucket is how many long-lived connections share a bucket in a dense site.
const perBucket = 16

// dense is long-lived connections whose source ports are chosen so that they fill some buckets of the service "web".
// Filling all of a maglev table's would take more descriptors than a process gets.
type dense struct {
	s     *testSite
	conns []*lab.Conn
	// turn says which connections are renewed next.
	turn int
}

func (s *testSite) fillBuckets(buckets int) *dense {
	s.t.Helper()
	published := s.snapshot()
	shape, flows := snapshot.ShapeOf(&published.Service("web").Frontend, published.Key), map[int][]site.Flow{}
	// These ports are below the range that other connections take theirs from.
	for port := uint16(1024); port < 32768; port++ {
		for _, vip := range bothVIPs {
			flow := site.Flow{Client: netip.AddrPortFrom(s.Client.AddressFor(vip), port), VIP: netip.AddrPortFrom(vip, lab.EchoPort)}
			flows[shape.Bucket(flow.Client)] = append(flows[shape.Bucket(flow.Client)], flow)
		}
	}
	d := &dense{s: s}
	s.t.Cleanup(func() {
		for _, conn := range d.conns {
			conn.Close()
		}
	})
	ctx := s.ctx()
	for bucket := 0; len(d.conns) < buckets*perBucket; bucket++ {
		for _, flow := range flows[bucket][:perBucket*min(1, len(flows[bucket])/perBucket)] {
			conn, err := s.Client.Dial(ctx, site.TCP, flow.VIP.Addr(), flow.Client.Port())
			s.must(err)
			d.conns = append(d.conns, conn)
		}
	}
	return d
}

// check makes an exchange on every connection, and returns the errors of those that broke.
func (d *dense) check() (broken []error) {
	ctx, errs := d.s.ctx(), make([]error, len(d.conns))
	var exchanges errgroup.Group
	exchanges.SetLimit(32)
	for i, conn := range d.conns {
		exchanges.Go(func() error {
			if err := conn.Exchange(ctx, 64); err != nil {
				errs[i] = fmt.Errorf("%v on %s: %w", conn.Flow, conn.Answer.Backend, err)
			}
			return nil
		})
	}
	_ = exchanges.Wait()
	return slices.DeleteFunc(errs, func(err error) bool { return err == nil })
}

func (d *dense) mustWork(when string) {
	d.s.t.Helper()
	if broken := d.check(); len(broken) > 0 {
		d.s.t.Fatalf("%s, %d of %d connections broke, such as %v", when, len(broken), len(d.conns), broken[0])
	}
}

// renew opens one connection of each bucket anew from the same port, so that buckets gather many holders.
func (d *dense) renew() {
	d.s.t.Helper()
	for i := d.turn % perBucket; i < len(d.conns); i += perBucket {
		old := d.conns[i]
		d.s.must(old.Socket.(*net.TCPConn).SetLinger(0))
		old.Close()
		d.conns[i] = d.s.redial(old.Flow)
	}
	d.turn++
}

// displaced counts the connections that are not on their bucket's current backend.
func (d *dense) displaced() (n int) {
	finder := snapshot.NewFinder(d.s.snapshot())
	for _, conn := range d.conns {
		to, err := finder.Find(conn.Flow)
		d.s.must(err)
		if to.Current != conn.Answer.Backend {
			n++
		}
	}
	return n
}

// redial opens a flow that has just been closed. Its port may be taken a little longer, by a child that another test has
// forked and that has not yet closed what it inherited.
func (s *testSite) redial(flow site.Flow) (conn *lab.Conn) {
	s.t.Helper()
	ctx := s.ctx()
	var err error
	s.await(func() error {
		if conn, err = s.Client.Dial(ctx, site.TCP, flow.VIP.Addr(), flow.Client.Port()); errors.Is(err, syscall.EADDRNOTAVAIL) {
			return err
		}
		return nil
	})
	s.must(err)
	return conn
}
