package lab

import (
	"context"
	"fmt"
	"log/slog"
	"maps"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"time"

	api "github.com/osrg/gobgp/v3/api"
	"github.com/osrg/gobgp/v3/pkg/apiutil"
	"github.com/osrg/gobgp/v3/pkg/log"
	"github.com/osrg/gobgp/v3/pkg/packet/bgp"
	"github.com/osrg/gobgp/v3/pkg/server"
	"go4.org/netipx"

	"fairlead/internal/bfd"
	"fairlead/internal/wait"
)

var families = []*api.Family{
	{Afi: api.Family_AFI_IP, Safi: api.Family_SAFI_UNICAST},
	{Afi: api.Family_AFI_IP6, Safi: api.Family_SAFI_UNICAST},
}

// embedded is GoBGP as the router's speaker, so that the demo needs no other
// program. GoBGP's main loop never returns, so the router's emptied namespace
// lasts until the process ends.
type embedded struct {
	router    *Router
	server    *server.BgpServer
	log       *slog.Logger
	installed map[netip.Prefix][]netip.Addr
	bfd       bfd.Endpoint
}

func startEmbedded(r *Router) (*embedded, error) {
	file, err := os.Create(filepath.Join(r.lab.Dir, "router.log"))
	if err != nil {
		return nil, err
	}
	e := &embedded{router: r, log: slog.New(slog.NewTextHandler(file, nil))}
	e.server = server.NewBgpServer(server.LoggerOption(bgpLog{e.log}))
	// The main loop is what opens the listener. Peers are passive, so nothing dials.
	entered := make(chan error)
	go func() {
		entered <- r.Do(func() error {
			entered <- nil
			e.server.Serve()
			return nil
		})
	}()
	ctx, cancel := context.WithCancel(context.Background())
	if err := <-entered; err != nil {
		cancel()
		return nil, err
	}
	changed, done := make(chan struct{}, 1), make(chan struct{})
	go func() {
		defer close(done)
		e.follow(ctx, changed)
	}()
	r.lab.OnClose(func() {
		cancel()
		<-done
		e.server.Stop()
		_ = file.Close() // the log is about to be removed
	})

	if err := e.server.StartBgp(ctx, &api.StartBgpRequest{Global: &api.Global{Asn: RouterASN, RouterId: RouterID}}); err != nil {
		return nil, fmt.Errorf("start BGP: %w", err)
	}
	events := &api.WatchEventRequest{
		Peer: &api.WatchEventRequest_Peer{},
		Table: &api.WatchEventRequest_Table{
			Filters: []*api.WatchEventRequest_Table_Filter{{Type: api.WatchEventRequest_Table_Filter_POST_POLICY}},
		},
	}
	return e, e.server.WatchEvent(ctx, events, func(*api.WatchEventResponse) { wait.Wake(changed) })
}

func (*embedded) Start(context.Context) error { return nil }

func (e *embedded) AddPeer(h *Host) error {
	hold := uint64(e.router.lab.Options.HoldTime / time.Second)
	peer := &api.Peer{
		Conf:      &api.PeerConf{NeighborAddress: h.IPv4.String(), PeerAsn: BalancerASN},
		Transport: &api.Transport{PassiveMode: true},
		Timers:    &api.Timers{Config: &api.TimersConfig{HoldTime: hold, KeepaliveInterval: hold / 3, IdleHoldTimeAfterReset: 1}},
	}
	for _, family := range families {
		peer.AfiSafis = append(peer.AfiSafis, &api.AfiSafi{Config: &api.AfiSafiConfig{Family: family, Enabled: true}})
	}
	if err := e.server.AddPeer(context.Background(), &api.AddPeerRequest{Peer: peer}); err != nil || e.router.lab.Options.BFD == 0 {
		return err
	}
	return e.watch(h)
}

// watch runs BFD with a balancer, and ends its BGP session whenever that fails.
func (e *embedded) watch(h *Host) error {
	changed := make(chan struct{}, 1)
	var session *bfd.Session
	err := e.router.Do(func() (err error) {
		session, err = e.bfd.Open(bfd.Config{Peer: h.IPv4, Timers: bfd.Timers{Interval: e.router.lab.Options.BFD, Multiplier: 3}, Changed: changed})
		return err
	})
	if err != nil {
		return fmt.Errorf("start BFD: %w", err)
	}
	done := make(chan struct{})
	go func() {
		defer close(done)
		var failures uint64
		for range changed {
			if now := session.Status().Failures; now > failures {
				failures = now
				if err := e.server.ResetPeer(context.Background(), &api.ResetPeerRequest{Address: h.IPv4.String(), Communication: "BFD is down"}); err != nil {
					e.log.Error("drop a balancer", "error", err)
				}
			}
		}
	}()
	e.router.lab.OnClose(func() {
		session.Close(0)
		close(changed)
		<-done
	})
	return nil
}

func (e *embedded) follow(ctx context.Context, changed <-chan struct{}) {
	for {
		select {
		case <-ctx.Done():
			return
		case <-changed:
			if err := e.install(ctx); err != nil {
				e.log.Error("install routes", "error", err)
			}
		}
	}
}

// install makes every learned path a next hop of its prefix in the kernel.
func (e *embedded) install(ctx context.Context) error {
	want := map[netip.Prefix][]netip.Addr{}
	for prefix := range e.installed {
		want[prefix] = nil
	}
	for _, family := range families {
		err := e.server.ListPath(ctx, &api.ListPathRequest{TableType: api.TableType_GLOBAL, Family: family}, func(d *api.Destination) {
			prefix := netip.MustParsePrefix(d.GetPrefix())
			for _, path := range d.GetPaths() {
				if hop, ok := nextHop(path); ok {
					want[prefix] = append(want[prefix], hop)
				}
			}
		})
		if err != nil {
			return err
		}
	}
	for prefix, hops := range want {
		slices.SortFunc(hops, netip.Addr.Compare)
		if slices.Equal(hops, e.installed[prefix]) {
			continue
		}
		if err := e.router.SetRouteMetric(prefix, BGPMetric, hops...); err != nil {
			e.log.Error("install a route", "error", err)
			want[prefix] = e.installed[prefix]
		}
	}
	maps.DeleteFunc(want, func(_ netip.Prefix, hops []netip.Addr) bool { return len(hops) == 0 })
	e.installed = want
	return nil
}

func nextHop(path *api.Path) (netip.Addr, bool) {
	attributes, _ := apiutil.GetNativePathAttributes(path) // GoBGP has just encoded them
	for _, attribute := range attributes {
		switch a := attribute.(type) {
		case *bgp.PathAttributeNextHop:
			return netipx.FromStdIP(a.Value)
		case *bgp.PathAttributeMpReachNLRI:
			return netipx.FromStdIP(a.Nexthop)
		}
	}
	return netip.Addr{}, false
}

// bgpLog keeps GoBGP's log off the terminal.
type bgpLog struct{ to *slog.Logger }

func (l bgpLog) Panic(msg string, fields log.Fields) { panic(fmt.Sprint(msg, fields)) }
func (l bgpLog) Fatal(msg string, fields log.Fields) { l.Panic(msg, fields) }
func (l bgpLog) Error(msg string, fields log.Fields) { l.to.Error(msg, "fields", fields) }
func (l bgpLog) Warn(msg string, fields log.Fields)  { l.to.Warn(msg, "fields", fields) }
func (l bgpLog) Info(msg string, fields log.Fields)  { l.to.Info(msg, "fields", fields) }
func (bgpLog) Debug(string, log.Fields)              {}
func (bgpLog) SetLevel(log.LogLevel)                 {}
func (bgpLog) GetLevel() log.LogLevel                { return log.InfoLevel }
