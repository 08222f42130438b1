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
	"sync"
	"sync/atomic"
	"time"

	"fairlead/internal/bfd"
	"fairlead/internal/wait"
)

const (
	// recheck is how often a session looks for a change in the host's addresses.
	recheck = 2 * time.Second
	// restPerRoute puts off the next look at a session for each route that the router has sent, since GoBGP walks
	// them all. A change of state is looked at at once.
	restPerRoute = 100 * time.Microsecond
	// youth is for how long a new connection is checked for a router that ignores our packets.
	youth = 10 * time.Second
)

// session keeps one peer connected and supplied with routes.
type session struct {
	config  Config
	log     *slog.Logger
	journal *journal
	speaker *speaker
	cancel  context.CancelFunc
	done    chan struct{}
	// changed wakes the session's goroutine, and stale tells it that GoBGP's state has changed.
	changed chan struct{}
	stale   atomic.Bool

	mu        sync.Mutex
	peer      Peer
	finder    *finder // nil unless the peer is named by its interface
	detector  detector
	routes    routeSet
	addresses []netip.Prefix // of the interface towards the peer, when last there was one
	hops      nextHops
	ownHop    bool // the peer is a daemon on this host, and a next hop is an address of its own
	sent      map[netip.Prefix]announcement
	fault     error // why sent is not what routes and hops call for
	seen      observation
	seenAt    time.Time
	offer     offer // the router's last
	since     time.Time
	dialled   time.Time // when the present connection was first seen
	ignored   time.Time // when a connection was last found to go unacknowledged; zero after one that was not
	failure   string    // why the session is down
	logged    string
}

// startSession loads the routes before it connects, so that the End-of-RIB marker,
// on which a router drops what it kept of ours, comes after all of them.
func startSession(ctx context.Context, config Config, endpoint *bfd.Endpoint, peer Peer, routes routeSet) (*session, error) {
	ctx, cancel := context.WithCancel(context.WithoutCancel(ctx))
	log, changed := config.Logger.With("peer", peer.name()), make(chan struct{}, 1)
	s := &session{
		config: config, log: log, journal: &journal{log: log, changed: changed}, cancel: cancel, done: make(chan struct{}), changed: changed,
		detector: detector{endpoint: endpoint, log: log, changed: changed},
		sent:     map[netip.Prefix]announcement{}, seen: observation{state: Connecting}, since: time.Now(),
		// Routes that a router has kept must be loaded before it can say whether it takes their next hops.
		offer: offer{asn: peer.ASN, extended: config.GracefulRestart > 0},
	}
	if peer.Interface != "" {
		s.finder = &finder{device: peer.Interface, changed: changed}
	}
	var err error
	s.speaker, err = newSpeaker(ctx, config, peer, s.journal, func() {
		s.stale.Store(true)
		wait.Wake(changed)
	})
	if err == nil {
		if err = s.update(ctx, peer, routes); err != nil {
			s.speaker.stop(ctx)
		}
	}
	if err != nil {
		cancel()
		return nil, err
	}
	go s.supervise(ctx)
	return s, nil
}

// fits reports whether the session can become the peer's without a new connection.
func (s *session) fits(p Peer) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.peer.Password == p.Password && s.peer.Multihop == p.Multihop && s.peer.TTLSecurity == p.TTLSecurity
}

func (s *session) update(ctx context.Context, peer Peer, routes routeSet) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if peer.BFD != s.peer.BFD {
		wait.Wake(s.changed)
	}
	peer.NextHops = slices.Clone(peer.NextHops)
	s.peer, s.routes = peer, routes
	s.hops = s.findNextHops()
	s.fault = s.send(ctx)
	return s.fault
}

// misplaced reports whether a peer that should be external has turned out to be in our AS.
func (s *session) misplaced() bool { return s.peer.External && s.offer.asn == s.config.ASN }

func (s *session) findNextHops() nextHops {
	if s.misplaced() {
		return nil
	}
	// While the link is down the routes stay loaded, for the session that follows.
	if addresses, err := addressesTowards(s.peer); err == nil {
		s.addresses = addresses
	} else {
		s.log.Debug("cannot look for next hops", "error", err)
	}
	return chooseNextHops(s.peer, s.addresses, s.routes, s.offer.extended)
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

func (s *session) supervise(ctx context.Context) {
	defer close(s.done)
	ticker := time.NewTicker(recheck)
	defer ticker.Stop()
	for {
		s.tend(ctx)
		select {
		case <-ctx.Done():
			return
		case <-s.changed:
		case <-ticker.C:
		}
	}
}

func (s *session) tend(ctx context.Context) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.stale.Swap(false) || time.Since(s.seenAt) >= time.Duration(s.seen.received)*restPerRoute {
		s.observe(ctx)
	}
	if hops := s.findNextHops(); s.fault != nil || !maps.Equal(hops, s.hops) {
		s.hops = hops
		s.fault = s.send(ctx)
	}
	s.ownHop = s.offer.namesItself && isOwn(s.peer.Address) && slices.ContainsFunc(slices.Collect(maps.Values(s.hops)), isOwn)
	if err := s.keepConnected(ctx); err != nil {
		s.failure = err.Error()
	}
	s.detector.follow(s.speaker.peer, s.peer.BFD, s.multihop(), s.seen.state == Established)
	if problem := s.problem(); problem != s.logged {
		s.logged = problem
		if problem != "" {
			s.log.Warn("BGP peer has a problem", "problem", problem)
		}
	}
}

// multihop reports whether there are routers on the way to the peer. An internal peer may be anywhere unasked.
func (s *session) multihop() bool {
	onLink := s.peer.device() != "" || slices.ContainsFunc(s.addresses, func(p netip.Prefix) bool { return p.Contains(s.peer.Address) })
	return s.peer.Multihop > 1 || s.peer.ASN == s.config.ASN && !onLink
}

// locate returns the router's address, or says why there is none.
func (s *session) locate() (netip.Addr, error) {
	switch {
	case s.finder != nil && s.seen.connected:
		return s.speaker.peer.Address, nil
	case s.finder != nil:
		return s.finder.find(s.speaker.peer.Address)
	case linkLocal6(s.peer.Address) && s.peer.Address.Zone() == "":
		return netip.Addr{}, fmt.Errorf("a link-local address needs its interface, as in %v%%eth0", s.peer.Address)
	}
	return s.peer.Address, nil
}

// keepConnected gives GoBGP the peer, anew if the last connection is over or the router has another address.
func (s *session) keepConnected(ctx context.Context) error {
	silent := s.seen.state == Established && s.detector.status().Lost.After(s.since)
	router, missing := s.locate()
	// Left alone after a connection, GoBGP would idle for 5 s and come back without
	// the forwarding bit, on which the router drops the routes that it kept.
	if s.seen.present && (s.seen.spent || silent || router != s.speaker.peer.Address) {
		if err := s.speaker.disconnect(ctx); err != nil {
			return fmt.Errorf("cannot disconnect: %w", err)
		}
		if silent {
			s.journal.setFailure("BFD no longer hears the router")
		}
		s.observe(ctx)
	}
	if s.seen.present {
		return nil
	}
	if router != s.speaker.peer.Address {
		s.failure = ""
	}
	s.speaker.peer.Address = router
	if missing != nil {
		return missing
	}
	if err := s.speaker.connect(ctx); err != nil {
		return fmt.Errorf("cannot connect: %w", err)
	}
	s.seen.present = true
	return nil
}

// observe brings seen up to date.
func (s *session) observe(ctx context.Context) {
	now := s.speaker.observe(ctx)
	s.checkTTL(now)
	switch told := s.journal.lastFailure(); {
	case now.state == Established:
		s.failure = ""
	case s.seen.state == Established:
		s.failure = cmp.Or(told, "the connection to the router was lost")
	case now.spent && !s.seen.spent:
		s.failure = cmp.Or(told, "the router hung up during the handshake; check that it expects this host's address and AS number, and takes its hold time")
	case told != "":
		s.failure = told
	}
	if now.state != s.seen.state {
		s.since = time.Now()
		s.log.Info("BGP session changed state", "state", now.state)
	}
	if now.offer != nil {
		s.offer = *now.offer
	}
	s.seen, s.seenAt = now, time.Now()
}

func (s *session) checkTTL(now observation) {
	if now.connected && !s.seen.connected {
		s.dialled = time.Now()
	}
	switch {
	case !now.connected || s.ignored.After(s.dialled):
	case time.Since(s.dialled) < youth && raiseTTLIfIgnored(cmp.Or(now.local, s.peer.Source), s.speaker.peer.remote(), s.peer.TTLSecurity):
		s.ignored = time.Now()
	case now.state == Established:
		s.ignored = time.Time{}
	}
}

// stop ends the session. Done quietly, it looks to the router like a restart.
func (s *session) stop(ctx context.Context, quietly bool) error {
	s.cancel()
	<-s.done
	if s.finder != nil {
		s.finder.close()
	}
	var err error
	if now := s.speaker.observe(ctx); now.state == Established {
		err = withSocket(now.local, s.speaker.peer.remote(), func(fd int) {
			if quietly {
				hangUp(fd)
			} else {
				_ = s.speaker.disconnect(ctx) // if this sends no Cease, stop does
			}
			awaitClose(fd)
		})
	}
	s.speaker.stop(ctx)
	// BFD goes last. While their session is up, BIRD 2.0 and FRR 8.4 take even AdminDown for a failure.
	var restart time.Duration
	if quietly {
		restart = s.config.GracefulRestart
	}
	s.detector.close(restart)
	return err
}
