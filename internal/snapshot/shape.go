package snapshot

import (
	"cmp"
	"net/netip"

	"fairlead/internal/site"
	"fairlead/internal/table"
)

// Shape is all that decides which bucket a flow has.
type Shape struct {
	Table site.Table `json:"table"`
	Hash  site.Hash  `json:"hash"`
	// Buckets and Key are zero for maglev.
	Buckets int      `json:"buckets,omitempty"`
	Key     site.Key `json:"key,omitzero"`
}

// ShapeOf returns the shape of a service's table under a site's key.
func ShapeOf(f *site.Frontend, key site.Key) Shape {
	if f.Table != site.Adaptive {
		return Shape{Table: f.Table, Hash: f.Hash}
	}
	return Shape{f.Table, f.Hash, f.Buckets, key}
}

// StrayShape numbers the connections that no table leads to. It has so many buckets that few share one, and no key,
// so that the numbers mean the same whichever snapshot a host has.
var StrayShape = Shape{Table: site.Adaptive, Hash: site.HashFlow, Buckets: site.MaxBuckets}

// Size returns the number of buckets.
func (s Shape) Size() int { return cmp.Or(s.Buckets, table.MaglevSize) }

// Bucket returns the bucket of a client's packets. It does not hold for packets that the session and quic dissectors
// route by their payload.
func (s Shape) Bucket(client netip.AddrPort) int {
	if s.Table == site.Adaptive {
		return table.KeyedSlot(s.Key, client, s.Hash, s.Buckets)
	}
	return table.Slot(client, s.Hash)
}
