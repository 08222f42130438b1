package ebpf

import (
	"encoding/binary"
	"hash/maphash"
	"net/netip"
	"slices"
)

// The records and limits of bpf/image.h are generated with the balancer, and serve both programs.
//go:generate bpf/compile balancer -type drop -type feature -type limit -type image_limit -type maglev -type service_flag -type backend_flag -type header -type backend -type detail -type prefix -type service -type filter_fields -type capture -type capture_record

const cacheLine = 64

// image is a program's whole configuration, laid out as bpf/image.h describes.
type image struct {
	bytes []byte
	// tables holds offsets by the hash of their content, so that services with the same backends share cache lines.
	tables map[uint64]uint32
	seed   maphash.Seed
	// pairs and table are addTable's scratch space.
	pairs []uint32
	table []byte
}

// newImage returns an image that starts with room for the program's header, so that offset 0 can mean "none".
func newImage(headerSize int) *image {
	return &image{bytes: make([]byte, max(headerSize, 1)), tables: map[uint64]uint32{}, seed: maphash.MakeSeed()}
}

// encode returns the bytes of a generated record, a number or a slice of them.
func encode[T any](record T) []byte {
	encoded, err := binary.Append(nil, binary.LittleEndian, record)
	if err != nil {
		panic(err) // only a type without a fixed size fails
	}
	return encoded
}

// add appends data so that it spans as few cache lines as it can, and returns its offset.
func (m *image) add(data []byte) uint32 {
	align := cacheLine
	if len(data) <= cacheLine/2 {
		align = cacheLine / 2
	}
	if len(m.bytes)+align+len(data) > cap(m.bytes) {
		// append grows a large slice by a quarter, which would copy an image five times over.
		m.bytes = slices.Grow(m.bytes, len(m.bytes)+align+len(data))
	}
	m.bytes = append(m.bytes, make([]byte, -len(m.bytes)&(align-1))...)
	offset := len(m.bytes)
	m.bytes = append(m.bytes, data...)
	return uint32(offset)
}

// put overwrites what is at offset.
func (m *image) put(offset uint32, data []byte) { copy(m.bytes[offset:], data) }

// leaf is a prefix and the value, of up to 96 bytes, that trie_find returns for it.
type leaf struct {
	prefix netip.Prefix
	value  []byte
}

// addTries adds a trie for each family, and returns their roots. The prefixes must be masked and disjoint.
func (m *image) addTries(leaves []leaf) (root4, root6 uint32) {
	slices.SortFunc(leaves, func(a, b leaf) int { return a.prefix.Addr().Compare(b.prefix.Addr()) })
	first6 := slices.IndexFunc(leaves, func(l leaf) bool { return l.prefix.Addr().Is6() })
	if first6 < 0 {
		first6 = len(leaves)
	}
	return m.addTrie(leaves[:first6]), m.addTrie(leaves[first6:])
}

// addSet adds tries that find the addresses in any of the prefixes, which may overlap.
func (m *image) addSet(prefixes []netip.Prefix) (root4, root6 uint32) {
	var leaves []leaf
	for _, c := range disjointClaims([][]netip.Prefix{prefixes}) {
		leaves = append(leaves, leaf{prefix: c.prefix})
	}
	return m.addTries(leaves)
}

func (m *image) addTrie(sorted []leaf) uint32 {
	switch len(sorted) {
	case 0:
		return 0
	case 1:
		return m.add(append(encodePrefix(sorted[0].prefix), sorted[0].value...))
	}
	first, last := addressBytes(sorted[0].prefix.Addr()), addressBytes(sorted[len(sorted)-1].prefix.Addr())
	at := 0
	for first[at] == last[at] {
		at++
	}
	var node [256 * 4]byte
	for len(sorted) > 0 {
		key, same := addressBytes(sorted[0].prefix.Addr())[at], 1
		for same < len(sorted) && addressBytes(sorted[same].prefix.Addr())[at] == key {
			same++
		}
		child := m.addTrie(sorted[:same])
		// A prefix that ends within this byte has all the values of its remaining bits.
		for i := range 1 << max(0, 8*(at+1)-sorted[0].prefix.Bits()) {
			binary.LittleEndian.PutUint32(node[4*(int(key)+i):], child)
		}
		sorted = sorted[same:]
	}
	return m.add(node[:]) | uint32(balancerImageLimitTRIE_NODE) | uint32(at)
}

func encodePrefix(p netip.Prefix) []byte {
	var mask [16]byte
	for bit := range p.Bits() {
		mask[bit/8] |= 0x80 >> (bit % 8)
	}
	return encode(balancerPrefix{Address: addressWords(p.Addr()), Mask: words(mask)})
}

// addressBytes returns an address as union address holds it.
func addressBytes(a netip.Addr) (b [16]byte) {
	if a.Is4() {
		*(*[4]byte)(b[:]) = a.As4()
		return b
	}
	return a.As16()
}

func addressWords(a netip.Addr) [2]uint64 { return words(addressBytes(a)) }

func words(b [16]byte) [2]uint64 {
	return [2]uint64{binary.LittleEndian.Uint64(b[:8]), binary.LittleEndian.Uint64(b[8:])}
}

// bigEndian returns the number that, stored by this machine, is v in network order.
func bigEndian(v uint16) uint16 { return v<<8 | v>>8 }
