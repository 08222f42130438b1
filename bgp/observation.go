package bgp

import (
	"context"
	"net/netip"
	"slices"
	"time"

	api "github.com/osrg/gobgp/v3/api"
	"github.com/osrg/gobgp/v3/pkg/apiutil"
	packet "github.com/osrg/gobgp/v3/pkg/packet/bgp"
)

// observation is what GoBGP knows of the session.
type observation struct {
	state     SessionState
	present   bool // GoBGP has the peer at all
	connected bool // there is a TCP connection
	spent     bool // a connection was made, and has ended
	local     netip.Addr
	holdTime  time.Duration
	received  int
	// offer is nil until the router's OPEN has come.
	offer *offer
}

// offer is what a router says of itself in its OPEN.
type offer struct {
	asn             uint32
	families        []Family
	gracefulRestart bool
	// extended says that it takes IPv4 routes with IPv6 next hops.
	extended bool
	// namesItself is so of FRR, and not of BIRD unless it is told to.
	namesItself bool
}

// observe walks every route that the router has sent.
func (s *speaker) observe(ctx context.Context) observation {
	var peer *api.Peer
	// With a context that has ended, GoBGP lists nothing and reports no error.
	err := s.server.ListPeer(context.WithoutCancel(ctx), &api.ListPeerRequest{}, func(p *api.Peer) { peer = p })
	if err != nil || peer == nil {
		return observation{state: Connecting}
	}
	state := peer.GetState()
	o := observation{state: Connecting, present: true}
	switch state.GetSessionState() {
	case api.PeerState_IDLE:
		o.spent = state.GetMessages().GetSent().GetOpen() > 0
	case api.PeerState_OPENSENT, api.PeerState_OPENCONFIRM:
		o.connected = true
	case api.PeerState_ESTABLISHED:
		o.state, o.connected = Established, true
		o.local, _ = netip.ParseAddr(peer.GetTransport().GetLocalAddress())
		o.holdTime = time.Duration(peer.GetTimers().GetState().GetNegotiatedHoldTime()) * time.Second
		for _, family := range peer.GetAfiSafis() {
			o.received += int(family.GetState().GetReceived())
		}
	default:
	}
	// GoBGP has just marshalled them. Once it has an OPEN, it lists at least one.
	if capabilities, _ := apiutil.UnmarshalCapabilities(state.GetRemoteCap()); len(capabilities) > 0 {
		o.offer = readOffer(state.GetPeerAsn(), capabilities)
	}
	return o
}

func readOffer(asn uint32, capabilities []packet.ParameterCapabilityInterface) *offer {
	o := &offer{asn: asn}
	named := map[packet.RouteFamily]bool{}
	for _, capability := range capabilities {
		switch c := capability.(type) {
		case *packet.CapMultiProtocol:
			named[c.CapValue] = true
		case *packet.CapGracefulRestart:
			o.gracefulRestart = true
		case *packet.CapFQDN:
			o.namesItself = true
		case *packet.CapExtendedNexthop:
			o.extended = o.extended || slices.ContainsFunc(c.Tuples, func(t *packet.CapExtendedNexthopTuple) bool {
				return t.NLRIAFI == packet.AFI_IP && t.NLRISAFI == packet.SAFI_UNICAST && t.NexthopAFI == packet.AFI_IP6
			})
		}
	}
	// A router that names no family speaks plain BGP-4.
	if named[packet.RF_IPv4_UC] || len(named) == 0 {
		o.families = append(o.families, IPv4)
	}
	if named[packet.RF_IPv6_UC] {
		o.families = append(o.families, IPv6)
	}
	return o
}
