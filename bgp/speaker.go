package bgp

import (
	"context"
	"fmt"
	"net/netip"
	"runtime"
	"slices"
	"sync/atomic"
	"time"

	api "github.com/osrg/gobgp/v3/api"
	"github.com/osrg/gobgp/v3/pkg/apiutil"
	packet "github.com/osrg/gobgp/v3/pkg/packet/bgp"
	"github.com/osrg/gobgp/v3/pkg/server"
)

// deferral is the longest that GoBGP holds our routes back to hear the router's
// first. We have no use for those, but it takes 0 to mean six minutes.
const deferral = time.Second

// speaker is a GoBGP server with a single peer.
//
// Peers do not share a server. In one that they did, the first session to come up
// would clear the forwarding bit for all, and slower routers would drop our routes.
// Apart, each also gets its own next hops, and none can be sent another's routes.
type speaker struct {
	config Config
	// peer has the address that the router was last found at.
	peer   Peer
	server *server.BgpServer
	exit   *exitHook
}

// exitHook ends the server's goroutine, for which GoBGP has no way of its own.
type exitHook struct{ due atomic.Bool }

// Observe is called on that goroutine, between requests.
func (h *exitHook) Observe(server.FSMOperation, time.Duration, time.Duration) {
	if h.due.Load() {
		runtime.Goexit()
	}
}

// newSpeaker does not connect yet. Until ctx ends, it calls changed when the
// session's state changes.
func newSpeaker(ctx context.Context, config Config, peer Peer, log *journal, changed func()) (*speaker, error) {
	s := &speaker{config: config, peer: peer, exit: &exitHook{}}
	s.server = server.NewBgpServer(server.LoggerOption(log), server.TimingHookOption(s.exit))
	go s.server.Serve()
	if err := s.start(ctx, changed); err != nil {
		s.stop(ctx)
		return nil, fmt.Errorf("start GoBGP: %w", err)
	}
	return s, nil
}

func (s *speaker) start(ctx context.Context, changed func()) error {
	global := &api.Global{Asn: s.config.ASN, RouterId: s.config.RouterID.String(), ListenPort: -1}
	if err := s.server.StartBgp(ctx, &api.StartBgpRequest{Global: global}); err != nil {
		return err
	}
	// A router's route to a VIP could otherwise beat ours, and so withdraw it.
	// Our own routes pass through the import policy too.
	own := &api.Policy{Name: "own", Statements: []*api.Statement{{
		Name:       "local",
		Conditions: &api.Conditions{RouteType: api.Conditions_ROUTE_TYPE_LOCAL},
		Actions:    &api.Actions{RouteAction: api.RouteAction_ACCEPT},
	}}}
	if err := s.server.AddPolicy(ctx, &api.AddPolicyRequest{Policy: own}); err != nil {
		return err
	}
	if err := s.server.SetPolicyAssignment(ctx, &api.SetPolicyAssignmentRequest{Assignment: &api.PolicyAssignment{
		Name: "global", Direction: api.PolicyDirection_IMPORT, Policies: []*api.Policy{own}, DefaultAction: api.RouteAction_REJECT,
	}}); err != nil {
		return err
	}
	watch := &api.WatchEventRequest{Peer: &api.WatchEventRequest_Peer{}}
	return s.server.WatchEvent(ctx, watch, func(*api.WatchEventResponse) { changed() })
}

// stop sends a Cease, if the connection is still there.
func (s *speaker) stop(ctx context.Context) {
	request := &api.StopBgpRequest{}
	_ = s.server.StopBgp(ctx, request) // it fails only for a nil request
	// GoBGP's timers and watchers would block for ever on a server that is gone.
	time.AfterFunc(5*deferral, func() {
		s.exit.due.Store(true)
		_, _ = s.server.GetBgp(ctx, &api.GetBgpRequest{}) // any request runs the hook
	})
}

func apiFamily(f Family) *api.Family {
	if f == IPv4 {
		return &api.Family{Afi: api.Family_AFI_IP, Safi: api.Family_SAFI_UNICAST}
	}
	return &api.Family{Afi: api.Family_AFI_IP6, Safi: api.Family_SAFI_UNICAST}
}

func (s *speaker) connect(ctx context.Context) error {
	graceful := s.config.GracefulRestart > 0
	peer := &api.Peer{
		Conf:      &api.PeerConf{NeighborAddress: s.peer.Address.String(), PeerAsn: s.peer.ASN, AuthPassword: string(s.peer.Password)},
		Transport: &api.Transport{RemotePort: uint32(s.peer.remote().Port())},
		Timers: &api.Timers{Config: &api.TimersConfig{
			ConnectRetry:      1,
			HoldTime:          uint64(s.config.HoldTime.Seconds()),
			KeepaliveInterval: uint64(s.config.Keepalive.Seconds()),
		}},
		GracefulRestart: &api.GracefulRestart{
			Enabled:      graceful,
			RestartTime:  uint32(s.config.GracefulRestart.Seconds()),
			DeferralTime: uint32(deferral.Seconds()),
			// This sets the restart and forwarding bits. Forwarding never depends on
			// the session, and a router that holds nothing of ours ignores them.
			LocalRestarting: graceful,
		},
	}
	if s.peer.Source.IsValid() {
		peer.Transport.LocalAddress = s.peer.source().String()
	}
	switch hops := uint32(s.peer.Multihop); {
	case s.peer.TTLSecurity:
		peer.TtlSecurity = &api.TtlSecurity{Enabled: true, TtlMin: fullTTL + 1 - max(hops, 1)}
	case hops > 0 && s.peer.External:
		// GoBGP ignores multihop for a peer of unknown AS. This sends with a full TTL, and takes any.
		peer.TtlSecurity = &api.TtlSecurity{Enabled: true, TtlMin: 1}
	case hops > 0:
		peer.EbgpMultihop = &api.EbgpMultihop{Enabled: true, MultihopTtl: hops}
	}
	for _, family := range families {
		peer.AfiSafis = append(peer.AfiSafis, &api.AfiSafi{
			Config:            &api.AfiSafiConfig{Family: apiFamily(family), Enabled: true},
			MpGracefulRestart: &api.MpGracefulRestart{Config: &api.MpGracefulRestartConfig{Enabled: graceful}},
		})
	}
	return s.server.AddPeer(ctx, &api.AddPeerRequest{Peer: peer})
}

func (s *speaker) disconnect(ctx context.Context) error {
	return s.server.DeletePeer(ctx, &api.DeletePeerRequest{Address: s.peer.Address.String()})
}

// announcement is a route as one peer gets it.
type announcement struct {
	Route
	nextHop netip.Addr
}

func (s *speaker) announce(ctx context.Context, a announcement) error {
	path, err := s.path(a)
	if err == nil {
		_, err = s.server.AddPath(ctx, &api.AddPathRequest{Path: path})
	}
	return err
}

func (s *speaker) withdraw(ctx context.Context, a announcement) error {
	path, err := s.path(a)
	if err != nil {
		return err
	}
	return s.server.DeletePath(ctx, &api.DeletePathRequest{Path: path})
}

func (s *speaker) path(a announcement) (*api.Path, error) {
	attrs := append(communityAttributes(a.Communities), packet.NewPathAttributeOrigin(packet.BGP_ORIGIN_ATTR_TYPE_IGP))
	var nlri packet.AddrPrefixInterface
	bits, address := uint8(a.Prefix.Bits()), a.Prefix.Addr()
	if address.Is4() {
		nlri = packet.NewIPAddrPrefix(bits, address.String())
	} else {
		nlri = packet.NewIPv6AddrPrefix(bits, address.String())
	}
	if a.nextHop.Is4() {
		attrs = append(attrs, packet.NewPathAttributeNextHop(a.nextHop.String()))
	} else {
		attrs = append(attrs, packet.NewPathAttributeMpReachNLRI(a.nextHop.String(), []packet.AddrPrefixInterface{nlri}))
	}
	if a.MED > 0 {
		attrs = append(attrs, packet.NewPathAttributeMultiExitDisc(a.MED))
	}
	internal := s.peer.ASN == s.config.ASN
	if internal && a.LocalPref > 0 {
		attrs = append(attrs, packet.NewPathAttributeLocalPref(a.LocalPref))
	}
	// An internal peer would take its own ASN in the path for a loop.
	if !internal && a.Prepend > 0 {
		asns := slices.Repeat([]uint32{s.config.ASN}, int(a.Prepend))
		attrs = append(attrs, packet.NewPathAttributeAsPath([]packet.AsPathParamInterface{
			packet.NewAs4PathParam(packet.BGP_ASPATH_ATTR_TYPE_SEQ, asns),
		}))
	}
	return apiutil.NewPath(nlri, false, attrs, time.Now())
}

func communityAttributes(communities []Community) []packet.PathAttributeInterface {
	var (
		standard []uint32
		large    []*packet.LargeCommunity
		attrs    []packet.PathAttributeInterface
	)
	for _, c := range communities {
		if c.large {
			large = append(large, packet.NewLargeCommunity(c.parts[0], c.parts[1], c.parts[2]))
		} else {
			standard = append(standard, c.parts[0]<<16|c.parts[1])
		}
	}
	if standard != nil {
		attrs = append(attrs, packet.NewPathAttributeCommunities(standard))
	}
	if large != nil {
		attrs = append(attrs, packet.NewPathAttributeLargeCommunities(large))
	}
	return attrs
}
