// Package snapshot defines the whole desired state of a site, as conductors publish it and agents store it.
package snapshot

import (
	"net/netip"
	"time"

	"fairlead/internal/site"
	"fairlead/internal/table"
)

// ID names a snapshot.
type ID struct {
	// Sequence rises with every snapshot of a site.
	Sequence uint64 `json:"sequence"`
	// Origin is chosen at random by each run of a conductor. It tells apart snapshots that got the same number
	// because a conductor lost its state.
	Origin string `json:"origin"`
}

// Snapshot is the desired state of a site. It is never changed once published.
type Snapshot struct {
	ID
	Created  time.Time   `json:"created"`
	Reason   string      `json:"reason"`
	Tunnel   site.Tunnel `json:"tunnel"`
	Services []Service   `json:"services"`
}

// Service is a service with its table.
type Service struct {
	site.Frontend
	// Backends are all that may hold a connection, in address order.
	Backends []Backend `json:"backends"`
	// Current is the list from which a maglev table is built, in ascending order of alias.
	Current []table.Member `json:"current"`
}

// Backend is a server of a service.
type Backend struct {
	Name    string     `json:"name"`
	Address netip.Addr `json:"address"`
	// Alias stands for the backend in maglev tables. It is IPv4 for either family.
	Alias netip.Addr `json:"alias"`
	// Weight is as configured; 0 takes no new connections.
	Weight uint32 `json:"weight"`
}
