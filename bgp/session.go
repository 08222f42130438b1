package bgp

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"time"

	"fairlead/internal/wait"
)

// recheck is how often a session looks for a change in the host's addresses.
const recheck = 2 * time.Second

// session keeps one peer connected and supplied with routes.
type session struct {
	log     *slog.Logger
	journal *journal
	speaker *speaker
	cancel  context.CancelFunc
	done    chan struct{}

	mu        sync.Mutex
	peer      Peer
	routes    routeSet
	addresses []netip.Prefix // of the interface towards the peer, when last there was one
	hops      nextHops
	sent      map[netip.Prefix]announcement
	fault     error // why sent is not what routes and hops call for
	seen      observation
	since     time.Time
	failure   string // why the session is down
	logged    string
}

// startSession loads the routes before it connects, so that the End-of-RIB marker,
// on which a router drops what it kept of ours, comes after all of them.
func startSession(ctx context.Context, config Config, peer Peer, routes routeSet) (*session, error) {
	ctx, cancel := context.WithCancel(context.WithoutCancel(ctx))
	log := config.Logger.With("peer", peer.Address)
	s := &session{
		log: log, journal: &journal{log: log}, cancel: cancel, done: make(chan struct{}),
		sent: map[netip.Prefix]announcement{}, seen: observation{state: Connecting}, since: time.Now(),
	}
	changed := make(chan struct{}, 1)
	var err error
	s.speaker, err = newSpeaker(ctx, config, peer, s.journal, func() { wait.Wake(changed) })
	if err == nil {
		if err = s.update(ctx, peer, routes); err != nil {
			s.speaker.stop(ctx)
		}
	}
	if err != nil {
		cancel()
		return nil, err
	}
	go s.supervise(ctx, changed)
	return s, nil
}

// fits reports whether the session can become the peer's without a new connection.
func (s *session) fits(p Peer) bool {
	return s.speaker.peer.Password == p.Password && s.speaker.peer.Multihop == p.Multihop
}

func (s *session) update(ctx context.Context, peer Peer, routes routeSet) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	peer.NextHops = slices.Clone(peer.NextHops)
	s.peer, s.routes = peer, routes
	s.hops = s.findNextHops()
	s.fault = s.send(ctx)
	return s.fault
}

func (s *session) findNextHops() nextHops {
	// While the link is down the routes stay loaded, for the session that follows.
	if addresses, err := addressesTowards(s.peer); err == nil {
		s.addresses = addresses
	} else {
		s.log.Debug("cannot look for next hops", "error", err)
	}
	return chooseNextHops(s.peer, s.addresses, s.routes)
}

// send gives GoBGP the difference between what it has and what it should.
func (s *session) send(ctx context.Context) error {
	var errs []error
	// Additions go first, so that a VIP that moves to another prefix is never without a route.
	for prefix, route := range s.routes {
		hop, ok := s.hops[familyOf(prefix.Addr())]
		if old := s.sent[prefix]; !ok || (old.nextHop == hop && old.equal(route)) {
			continue
		}
		a := announcement{route, hop}
		if err := s.speaker.announce(ctx, a); err != nil {
			errs = append(errs, fmt.Errorf("announce %v: %w", prefix, err))
			continue
		}
		s.sent[prefix] = a
	}
	for prefix, old := range s.sent {
		if _, wanted := s.routes[prefix]; wanted && s.hops[familyOf(prefix.Addr())].IsValid() {
			continue
		}
		if err := s.speaker.withdraw(ctx, old); err != nil {
			errs = append(errs, fmt.Errorf("withdraw %v: %w", prefix, err))
			continue
		}
		delete(s.sent, prefix)
	}
	return errors.Join(errs...)
}

func (s *session) supervise(ctx context.Context, changed <-chan struct{}) {
	defer close(s.done)
	ticker := time.NewTicker(recheck)
	defer ticker.Stop()
	for {
		s.tend(ctx)
		select {
		case <-ctx.Done():
			return
		case <-changed:
		case <-ticker.C:
		}
	}
}

func (s *session) tend(ctx context.Context) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if hops := s.findNextHops(); s.fault != nil || !maps.Equal(hops, s.hops) {
		s.hops = hops
		s.fault = s.send(ctx)
	}
	var err error
	present := s.observe(ctx)
	if s.seen.spent {
		// Left alone, GoBGP would idle for 5 s and come back without the forwarding
		// bit, on which the router drops the routes that it kept.
		err, present = s.speaker.disconnect(ctx), false
	}
	if err == nil && !present {
		err = s.speaker.connect(ctx)
	}
	if err != nil {
		s.failure = fmt.Sprintf("cannot connect: %v", err)
	}
	if problem := s.problem(); problem != s.logged {
		s.logged = problem
		if problem != "" {
			s.log.Warn("BGP peer has a problem", "problem", problem)
		}
	}
}

// observe brings seen up to date, and reports whether GoBGP has the peer at all.
func (s *session) observe(ctx context.Context) bool {
	now, present := s.speaker.observe(ctx)
	switch told := s.journal.lastFailure(); {
	case now.state == Established:
		s.failure = ""
	case s.seen.state == Established:
		s.failure = cmp.Or(told, "the connection to the router was lost")
	case now.spent && !s.seen.spent:
		s.failure = cmp.Or(told, "the router hung up during the handshake; check that it expects this host's address and AS number")
	case told != "":
		s.failure = told
	}
	if now.state != s.seen.state {
		s.since = time.Now()
		s.log.Info("BGP session changed state", "state", now.state)
	}
	s.seen = now
	return present
}

func (s *session) problem() string {
	var problems []string
	if s.failure != "" {
		problems = append(problems, s.failure)
	}
	wanted := map[Family]bool{}
	for prefix := range s.routes {
		wanted[familyOf(prefix.Addr())] = true
	}
	for _, f := range families {
		switch {
		case !wanted[f] || s.seen.state != Established:
		case !slices.Contains(s.seen.families, f):
			problems = append(problems, fmt.Sprintf("the router does not accept %v routes on this session", f))
		case !s.hops[f].IsValid():
			problems = append(problems, fmt.Sprintf(
				"no %[1]v next hop, so %[1]v routes are not announced; give the interface towards the router an %[1]v address, or set the peer's next hop", f))
		}
	}
	if s.fault != nil {
		problems = append(problems, s.fault.Error())
	}
	return strings.Join(problems, ". ")
}

func (s *session) stats(ctx context.Context) PeerStats {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.observe(ctx)
	stats := PeerStats{
		Address: s.peer.Address, ASN: s.peer.ASN, State: s.seen.state, Since: s.since,
		Families: slices.Clone(s.seen.families), GracefulRestart: s.seen.gracefulRestart, HoldTime: s.seen.holdTime,
		Problem: s.problem(),
	}
	for prefix := range s.sent {
		if s.seen.updated && slices.Contains(s.seen.families, familyOf(prefix.Addr())) {
			stats.Advertised++
		}
	}
	return stats
}

// stop ends the session. Done quietly, it looks to the router like a crash.
func (s *session) stop(ctx context.Context, quietly bool) error {
	s.cancel()
	<-s.done
	var err error
	if now, _ := s.speaker.observe(ctx); quietly && now.state == Established {
		err = hangUp(now.local, s.speaker.peer.remote())
	}
	s.speaker.stop(ctx)
	return err
}
