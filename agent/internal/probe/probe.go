// Package probe sends a balancer's probes through the tunnel, and gathers the answers.
package probe

import (
	"context"
	"crypto/rand"
	"log/slog"
	"maps"
	"net/netip"
	"sync/atomic"
	"time"

	"golang.org/x/time/rate"

	"fairlead/internal/failover"
	"fairlead/internal/host/rtnl"
	"fairlead/internal/snapshot"
	"fairlead/internal/tunnelprobe"
)

// Config describes the host.
type Config struct {
	// Sources are the tunnels' source addresses. The routes choose for a family with none.
	Sources []netip.Addr
	// Backend is the host's name if it is a backend too, and OwnAnswer then returns what it would answer.
	Backend   string
	OwnAnswer func() failover.Answer
	// Changed is called when Findings has a new value.
	Changed func()
	Logger  *slog.Logger
}

// Prober probes the backends of a snapshot. Follow and Findings may be called from any goroutine.
type Prober struct {
	config   Config
	snapshot atomic.Pointer[snapshot.Snapshot]
	findings atomic.Pointer[failover.Findings]

	tracker  failover.Tracker
	followed *snapshot.Snapshot
	nonce    tunnelprobe.Nonce
	// links has the sockets of each family that is in use, by whether that is IPv6.
	links    map[bool]*link
	echoes   map[failover.Target][]byte
	complain rate.Sometimes
}

// New returns a Prober that has found nothing yet.
func New(config Config) *Prober {
	p := &Prober{config: config, links: map[bool]*link{}, echoes: map[failover.Target][]byte{}, complain: rate.Sometimes{Interval: time.Hour}}
	_, _ = rand.Read(p.nonce[:]) // it never fails
	p.findings.Store(&failover.Findings{})
	return p
}

// Follow has the backends of this snapshot probed.
func (p *Prober) Follow(s *snapshot.Snapshot) { p.snapshot.Store(s) }

// Findings returns what the probes show.
func (p *Prober) Findings() *failover.Findings { return p.findings.Load() }

// Run probes until ctx ends.
func (p *Prober) Run(ctx context.Context) {
	// After a stall a ticker would fire twice in a row, and leave a probe no time for its answer.
	tick := time.NewTimer(failover.Tick)
	defer tick.Stop()
	for {
		select {
		case <-tick.C:
			p.step()
			tick.Reset(failover.Tick)
		case <-ctx.Done():
			for _, l := range p.links {
				l.close()
			}
			return
		}
	}
}

func (p *Prober) step() {
	if s := p.snapshot.Load(); s != p.followed {
		p.followed = s
		p.tracker.Follow(s)
		maps.DeleteFunc(p.echoes, func(target failover.Target, _ []byte) bool { return !p.tracker.Has(target) })
	}
	for _, l := range p.links {
		l.receive(p.read)
	}
	p.tracker.Next(p.probe)
	if findings := p.tracker.Findings(); p.findings.Swap(findings) != findings {
		p.config.Changed()
	}
}

func (p *Prober) read(from netip.Addr, reply []byte) {
	switch answer, ok := tunnelprobe.ReadEcho(reply, p.nonce); {
	case answer != nil:
		p.tracker.Heard(from, failover.Redirector, *answer)
	case ok:
		p.tracker.Heard(from, failover.Kernel, failover.Answer{})
	}
}

func (p *Prober) probe(target failover.Target) {
	if target.Name == p.config.Backend {
		p.tracker.Heard(target.Address, failover.ThisHost, p.config.OwnAnswer())
		return
	}
	v6 := target.Address.Is6()
	if p.links[v6] == nil {
		l, err := openLink(v6, rtnl.SourceFor(p.config.Sources, target.Address))
		if err != nil {
			p.complain.Do(func() { p.config.Logger.Warn("cannot probe backends", "cause", err) })
			return
		}
		p.links[v6] = l
	}
	// A probe that cannot be sent, as for want of a route, is one that gets no answer.
	if echo, err := p.echo(target); err == nil {
		port := tunnelprobe.EntranceOf(target.Encap, p.followed.Tunnel.Ports, target.Address).Port
		_ = p.links[v6].send(netip.AddrPortFrom(target.Address, port), echo)
	}
}

func (p *Prober) echo(target failover.Target) (echo []byte, err error) {
	if echo = p.echoes[target]; echo != nil {
		return echo, nil
	}
	source := rtnl.SourceFor(p.config.Sources, target.Address)
	if !source.IsValid() {
		if source, err = tunnelprobe.SourceFor(target.Address); err != nil {
			return nil, err
		}
	}
	p.echoes[target], err = tunnelprobe.Echo(source, target.Address, target.Encap, p.nonce)
	return p.echoes[target], err
}
