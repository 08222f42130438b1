package bgp

import (
	"errors"
	"fmt"
	"log/slog"
	"time"

	"fairlead/internal/bfd"
)

// detector keeps a peer's BFD session.
//
// That stays quiet for a while unless BGP is up, because FRR 8.4 makes its own end anew when BGP first comes up, and takes
// that for a failure. It does not wait for good, because some routers take no BGP session until BFD is up.
type detector struct {
	endpoint *bfd.Endpoint
	log      *slog.Logger
	changed  chan<- struct{}

	// session is nil where BFD is off, the router is not found yet, or err says why.
	session *bfd.Session
	config  bfd.Config
	err     error
	last    bfd.Status
}

// follow makes the session one with this router and these timers.
func (d *detector) follow(router Peer, timers BFD, multihop, established bool) {
	want := bfd.Config{
		Peer: router.Address, Source: router.source(), Multihop: multihop, Timers: bfd.Timers(timers), Quiet: true, Changed: d.changed,
	}
	wanted := timers != BFD{} && want.Peer.IsValid()
	if !wanted || want.Peer != d.config.Peer || want.Multihop != d.config.Multihop {
		d.close(0)
	}
	switch {
	case !wanted:
	case d.session == nil:
		d.session, d.err = d.endpoint.Open(want)
	case want.Timers != d.config.Timers:
		d.session.Retime(want.Timers)
	}
	d.config = want
	if d.session != nil && established {
		d.session.Answer()
	}

	now := d.status()
	if now.Failures > d.last.Failures {
		d.log.Warn("BFD went down", "cause", now.Problem)
	}
	switch {
	case now.State == bfd.Up && d.last.State != bfd.Up:
		d.log.Info("BFD is up")
	case now.State != bfd.Up && now.Failures > d.last.Failures && !multihop:
		if err := markUnreachable(router); err != nil {
			d.log.Warn("the kernel may go on sending packets to the router", "cause", err)
		}
	}
	d.last = now
}

func (d *detector) status() bfd.Status {
	if d.session == nil {
		return bfd.Status{State: bfd.Down}
	}
	return d.session.Status()
}

// problem says why there is no session, and if it is overdue, why it is not up.
func (d *detector) problem(overdue bool) error {
	switch {
	case errors.Is(d.err, bfd.ErrPortTaken):
		return fmt.Errorf("%w; stop that daemon, or turn BFD off here and announce through it", d.err)
	case d.err == nil && overdue:
		return d.status().Problem
	}
	return d.err
}

// close takes the time within which another process is expected to take the session over, or 0.
func (d *detector) close(restart time.Duration) {
	if d.session != nil {
		d.session.Close(restart)
	}
	d.session, d.err = nil, nil
}
