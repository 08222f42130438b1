package table

import (
	"crypto/sha256"
	"encoding/binary"
	"net/netip"
	"slices"
)

const (
	aliasBase = 0xf0000000 // 240.0.0.0
	aliasMask = 0x0fffffff
)

// Aliases gives each of a site's backends its alias. The order of the argument and repeats in it do not matter.
func Aliases(backends []netip.Addr) map[netip.Addr]netip.Addr {
	sorted := slices.Clone(backends)
	slices.SortFunc(sorted, netip.Addr.Compare)
	sorted = slices.Compact(sorted)

	aliases := make(map[netip.Addr]netip.Addr, len(sorted))
	taken := make(map[uint32]bool, len(sorted))
	for _, backend := range sorted {
		n := aliasSeed(backend) & aliasMask
		// 255.255.255.255 is the broadcast address, which no route can send into a tunnel.
		for taken[n] || n == aliasMask {
			n = (n + 1) & aliasMask
		}
		taken[n] = true
		var alias [4]byte
		binary.BigEndian.PutUint32(alias[:], aliasBase|n)
		aliases[backend] = netip.AddrFrom4(alias)
	}
	return aliases
}

func aliasSeed(backend netip.Addr) uint32 {
	if backend.Is4() {
		return fold(backend)
	}
	sum := sha256.Sum256(backend.AsSlice())
	return binary.BigEndian.Uint32(sum[:])
}

// Alias6 returns the form of an alias that an IPv6 service uses. Its first two words are equal, so it folds to
// the same key as the IPv4 form and both families share one table.
func Alias6(alias netip.Addr) netip.Addr {
	a := [16]byte{0xfd, 0x46, 0x4c, 0x42, 0xfd, 0x46, 0x4c, 0x42}
	copy(a[12:], alias.AsSlice())
	return netip.AddrFrom16(a)
}

// fold reduces an address to 32 bits as IPVS does.
func fold(addr netip.Addr) uint32 {
	var v uint32
	for word := range slices.Chunk(addr.AsSlice(), 4) {
		v ^= binary.BigEndian.Uint32(word)
	}
	return v
}

// NextAlias returns the alias to try when this one is taken.
func NextAlias(alias netip.Addr) netip.Addr {
	var next [4]byte
	binary.BigEndian.PutUint32(next[:], aliasBase|(fold(alias)&aliasMask+1)%aliasMask)
	return netip.AddrFrom4(next)
}
