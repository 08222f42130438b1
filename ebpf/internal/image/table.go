package image

import (
	"bytes"
	"encoding/binary"
	"hash/maphash"
	"math/bits"
	"slices"

	"fairlead/ebpf/internal/abi"
)

const noBackend = uint16(abi.BalancerImageLimitNO_BACKEND)

// AddTable adds a service's columns as service_slots reads them, with index[i] in place of backend i. codeBits is 0
// for a table that is not packed.
func (m *Builder) AddTable(current, previous, index []uint16) (offset uint32, codeBits int) {
	m.pairs = appendPairs(m.pairs[:0], current, previous, index)
	m.table, codeBits = appendPacked(m.table[:0], m.pairs)
	if codeBits == 0 {
		m.table = appendPlain(m.table[:0], m.pairs, len(previous) > 0)
	}
	return m.AddShared(m.table), codeBits
}

// AddShared is like Add, but stores equal data once.
func (m *Builder) AddShared(data []byte) uint32 {
	sum := maphash.Bytes(m.seed, data)
	if offset, ok := m.tables[sum]; !ok || !bytes.HasPrefix(m.bytes[offset:], data) {
		m.tables[sum] = m.Add(data)
	}
	return m.tables[sum]
}

// appendPairs appends each bucket's slots. A previous backend that is also the current one is left out.
func appendPairs(pairs []uint32, current, previous, index []uint16) []uint32 {
	translate := func(backend uint16) uint32 {
		if backend == noBackend {
			return uint32(noBackend)
		}
		return uint32(index[backend])
	}
	for bucket, backend := range current {
		first, second := translate(backend), uint32(noBackend)
		if len(previous) > 0 && translate(previous[bucket]) != first {
			second = translate(previous[bucket])
		}
		pairs = append(pairs, second<<16|first)
	}
	return pairs
}

func appendPlain(table []byte, pairs []uint32, twoSlots bool) []byte {
	for _, pair := range pairs {
		if twoSlots {
			table = binary.LittleEndian.AppendUint32(table, pair)
		} else {
			table = binary.LittleEndian.AppendUint16(table, uint16(pair))
		}
	}
	return table
}

// appendPacked appends nothing, and returns 0 bits, if there are more kinds of pair than a palette holds.
func appendPacked(table []byte, pairs []uint32) (_ []byte, codeBits int) {
	var palette [abi.BalancerImageLimitPALETTE_SIZE]uint32
	palette[0] = pairs[0]
	kinds := 1
	// A search for every bucket would double the time that a change to a large site takes.
	var guesses [256]uint8
	codeOf := func(pair uint32) int {
		guess := &guesses[pair*2654435761>>24]
		if palette[*guess] != pair {
			code := slices.Index(palette[:kinds], pair)
			if code < 0 {
				return code
			}
			*guess = uint8(code)
		}
		return int(*guess)
	}
	for _, pair := range pairs {
		if codeOf(pair) < 0 {
			if kinds == len(palette) {
				return table, 0
			}
			palette[kinds] = pair
			kinds++
		}
	}

	codeBits = max(1, bits.Len(uint(kinds-1)))
	table = append(table, Encode(palette)...)
	for group := range slices.Chunk(pairs, 8) {
		var codes uint32
		for i, pair := range group {
			codes |= uint32(codeOf(pair)) << (i * codeBits)
		}
		table = binary.LittleEndian.AppendUint32(table, codes)[:len(table)+codeBits]
	}
	return table, codeBits
}
