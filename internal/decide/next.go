// Package decide holds every decision of the conductor, as a pure function from one snapshot to the next.
package decide

import (
	"net/netip"
	"reflect"
	"slices"
	"strings"
	"time"

	"fairlead/internal/config"
	"fairlead/internal/snapshot"
	"fairlead/internal/table"
)

// Inputs is all that a decision depends on besides the previous snapshot and the time.
type Inputs struct {
	Config *config.Services
	// Origin goes into the next snapshot's ID.
	Origin string
}

// Next returns the snapshot that follows prev, which is nil for a new site, or prev itself if nothing changes.
func Next(prev *snapshot.Snapshot, in Inputs, now time.Time) *snapshot.Snapshot {
	first := prev == nil
	if first {
		prev = &snapshot.Snapshot{}
	}
	next := &snapshot.Snapshot{
		ID:      snapshot.ID{Sequence: prev.Sequence + 1, Origin: in.Origin},
		Created: now,
		Tunnel:  in.Config.Tunnel,
	}
	aliases := siteAliases(in.Config)
	for _, svc := range in.Config.Services {
		next.Services = append(next.Services, maglevService(svc, aliases))
	}
	slices.SortFunc(next.Services, func(a, b snapshot.Service) int { return strings.Compare(a.Name, b.Name) })

	changes := describe(prev, next)
	if len(changes) == 0 && !first {
		return prev
	}
	next.Reason = summarize(changes)
	return next
}

func siteAliases(cfg *config.Services) map[netip.Addr]netip.Addr {
	var addresses []netip.Addr
	for _, svc := range cfg.Services {
		for _, b := range svc.Backends {
			addresses = append(addresses, b.Address)
		}
	}
	return table.Aliases(addresses)
}

func maglevService(cfg config.Service, aliases map[netip.Addr]netip.Addr) snapshot.Service {
	svc := snapshot.Service{Frontend: cfg.Frontend}
	var members []table.Member
	for _, b := range cfg.Backends {
		svc.Backends = append(svc.Backends, snapshot.Backend{Name: b.Name, Address: b.Address, Alias: aliases[b.Address], Weight: b.Weight})
		members = append(members, table.Member{Alias: aliases[b.Address], Weight: b.Weight})
	}
	slices.SortFunc(svc.Backends, func(a, b snapshot.Backend) int { return a.Address.Compare(b.Address) })
	svc.Current = table.Normalize(members)
	return svc
}

// describe lists in words how two snapshots differ.
func describe(prev, next *snapshot.Snapshot) []string {
	var changes []string
	if prev.Tunnel.Ports != next.Tunnel.Ports || !slices.Equal(prev.Tunnel.Sources, next.Tunnel.Sources) {
		changes = append(changes, "tunnel settings set")
	}
	old := map[string]snapshot.Service{}
	for _, svc := range prev.Services {
		old[svc.Name] = svc
	}
	for _, svc := range next.Services {
		if before, ok := old[svc.Name]; !ok {
			changes = append(changes, svc.Name+" added")
		} else if !reflect.DeepEqual(before, svc) {
			changes = append(changes, svc.Name+" changed")
		}
		delete(old, svc.Name)
	}
	for _, svc := range prev.Services {
		if _, gone := old[svc.Name]; gone {
			changes = append(changes, svc.Name+" removed")
		}
	}
	return changes
}

func summarize(changes []string) string {
	const most = 4
	if len(changes) > most {
		changes = append(changes[:most:most], "and more")
	}
	return strings.Join(changes, ", ")
}
