// Package table builds bucket tables and hashes flows into them. It does no I/O.
package table

import "net/netip"

// Member is a backend's place in a maglev column.
type Member struct {
	// Alias is the backend's IPv4 alias, which is all that the table knows of it.
	Alias netip.Addr `json:"alias"`
	// Weight is normalised, as IPVS is given it.
	Weight uint32 `json:"weight"`
}
