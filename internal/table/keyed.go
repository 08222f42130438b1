package table

import (
	"crypto/sha256"
	"encoding/binary"
	"net/netip"

	"fairlead/internal/site"
)

// None marks an empty slot in a column.
const None = 0xffff

// Keyed returns the SipHash-1-3 of a message, which chooses the bucket of an adaptive table by its low bits.
func Keyed(key site.Key, message []byte) uint64 {
	s := newSip(binary.LittleEndian.Uint64(key[:8]), binary.LittleEndian.Uint64(key[8:]))
	length := len(message)
	for ; len(message) >= 8; message = message[8:] {
		s.absorb(binary.LittleEndian.Uint64(message))
	}
	var last [8]byte
	copy(last[:], message)
	last[7] = byte(length)
	return s.finish(binary.LittleEndian.Uint64(last[:]))
}

// KeyedSlot returns the bucket of a client's packets in an adaptive table. The message is the client's address and
// port as they are on the wire, with port 0 for HashSource.
func KeyedSlot(key site.Key, client netip.AddrPort, hash site.Hash, buckets int) int {
	port := client.Port()
	if hash == site.HashSource {
		port = 0
	}
	return int(Keyed(key, binary.BigEndian.AppendUint16(client.Addr().AsSlice(), port)) & uint64(buckets-1))
}

// ServerID returns the bytes that name a backend in QUIC connection IDs.
func ServerID(backend string) [4]byte {
	sum := sha256.Sum256([]byte(backend))
	return [4]byte(sum[:4])
}
