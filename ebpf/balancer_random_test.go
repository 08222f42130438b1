package ebpf

import (
	"bytes"
	"encoding/binary"
	"math/rand/v2"
	"net/netip"
	"slices"
	"testing"

	"github.com/google/go-cmp/cmp"
)

func pickFrom[T any](random *rand.Rand, options ...T) T { return options[random.IntN(len(options))] }

func randomBytes(random *rand.Rand, n int) []byte {
	b := make([]byte, n)
	for i := range b {
		b[i] = byte(random.Uint32())
	}
	return b
}

// nearAddress returns base with its last bits changed at random, more often few than many.
func nearAddress(random *rand.Rand, base netip.Addr) netip.Addr {
	b := base.AsSlice()
	for bit := range random.IntN(1 + random.IntN(base.BitLen()-8)) {
		b[len(b)-1-bit/8] ^= byte(random.IntN(2)) << (bit % 8)
	}
	address, _ := netip.AddrFromSlice(b)
	return address
}

func randomPrefixes(random *rand.Rand, n int, bases ...netip.Addr) []netip.Prefix {
	prefixes := make([]netip.Prefix, n)
	for i := range prefixes {
		address := nearAddress(random, pickFrom(random, bases...))
		prefixes[i] = netip.PrefixFrom(address, address.BitLen()-random.IntN(1+random.IntN(20))).Masked()
	}
	return prefixes
}

// randomBalancerState returns services with every feature, on VIPs that nest, each with ports of its own.
func randomBalancerState(random *rand.Rand) State {
	state := rigState()
	state.Key, state.Self = [16]byte(randomBytes(random, 16)), netip.MustParseAddr("172.16.0.1")
	for i := range uint16(60) {
		s := Service{
			Name: string(rune('A' + i)), Addresses: randomPrefixes(random, 1+random.IntN(4), rigVIP4.Addr(), rigVIP6.Addr()),
			Protocol: pickFrom(random, TCP, UDP), Ports: []PortRange{{10 * i, 10*i + 3}, {65535 - i, 65535 - i}},
			Table: pickFrom(random, Maglev, Adaptive, Adaptive), Encap: pickFrom(random, FOU, GUE, GUE),
			Hash: pickFrom(random, HashFlow, HashSource), Pass: random.IntN(12) == 0,
		}
		buckets := MaglevBuckets
		if s.Table == Adaptive {
			buckets = 1 << random.IntN(12)
		}
		if s.Protocol == UDP {
			if s.Datagram = random.IntN(4) == 0; s.Table == Adaptive {
				s.Hash = pickFrom(random, s.Hash, HashSession, HashQUIC)
				s.Session = Session{uint16(random.IntN(10)), pickFrom[uint8](random, 1, 3, 7, 8, 9, 15, 16)}
			}
		}
		if random.IntN(6) == 0 {
			s.Clients = append(randomPrefixes(random, 8, rigClient4.Addr(), rigClient6.Addr()), netip.PrefixFrom(rigClient4.Addr(), 24))
		}
		for _, address := range []netip.Addr{rigA4, rigB4, rigA6, rigB6, rigHost4, rigHost6, state.Self, netip.MustParseAddr("172.31.0.1")} {
			s.Backends = append(s.Backends, Backend{Address: address, ServerID: [4]byte(randomBytes(random, 4))})
		}
		random.Shuffle(len(s.Backends), func(i, j int) { s.Backends[i], s.Backends[j] = s.Backends[j], s.Backends[i] })
		s.Backends[0].ServerID = [4]byte{}
		for _, column := range []*[]uint16{&s.Current, &s.Previous} {
			if random.IntN(10) == 0 {
				continue
			}
			// Few kinds of bucket make a packed table.
			slots := []uint16{0, 1, NoBackend, 2, 3, 4, 5, 6, 7}[:1+random.IntN(9)]
			for range buckets {
				*column = append(*column, pickFrom(random, slots...))
			}
		}
		state.Services = append(state.Services, s)
	}
	return state
}

// withOptions puts IPv4 options or an IPv6 extension header into a packet.
func withOptions(random *rand.Rand, packet []byte) []byte {
	size := 8 * (1 + random.IntN(4))
	if packet[0] == 0x45 {
		packet = slices.Insert(packet, 20, make([]byte, size)...)
		packet[0] += byte(size / 4)
		binary.BigEndian.PutUint16(packet[2:], uint16(len(packet)))
	} else if packet[0]>>4 == 6 {
		packet = slices.Insert(packet, 40, make([]byte, size)...)
		packet[40], packet[41], packet[6] = packet[6], byte(size/8-1), pickFrom[byte](random, 0, 43, 60)
		binary.BigEndian.PutUint16(packet[4:], uint16(len(packet)-40))
	}
	return packet
}

func randomFrame(random *rand.Rand, state *State) []byte {
	s := &state.Services[random.IntN(len(state.Services))]
	address, ports := pickFrom(random, s.Addresses...).Addr(), pickFrom(random, s.Ports...)
	if random.IntN(4) == 0 {
		address = nearAddress(random, address)
	}
	vip, client := netip.AddrPortFrom(address, pickFrom(random, ports.First, ports.First, ports.Last, ports.Last, ports.Last+1)), rigClient4
	if address.Is6() {
		client = rigClient6
	}
	client = netip.AddrPortFrom(nearAddress(random, client.Addr()), uint16(random.Uint32()))

	payload := randomBytes(random, pickFrom(random, random.IntN(30), random.IntN(30), random.IntN(30), 1360+random.IntN(100)))
	if s.Hash == HashQUIC {
		id := append([]byte{byte(random.Uint32())}, s.Backends[random.IntN(len(s.Backends))].ServerID[:]...)
		copy(payload, append(pickFrom(random, []byte{0x40}, []byte{0xc0, 0, 0, 0, 1, byte(3 + random.IntN(8))}), id...))
	}
	packet := flowPacket(s.Protocol, client, vip, payload)
	switch random.IntN(10) {
	case 0, 1:
		quote := flowPacket(s.Protocol, vip, client, payload)
		if random.IntN(4) == 0 {
			quote = pickFrom(random, withOptions(random, slices.Clone(quote)), fragmentPacket(quote, 8*random.IntN(2), 16))
		}
		packet = tooBigPacket(client.Addr(), address, 1400, quote[:len(quote)-random.IntN(1+min(len(quote), 40))])
	case 2:
		packet = fragmentPacket(packet, 8*random.IntN(2), 24)
	}
	for random.IntN(5) == 0 {
		packet = withOptions(random, packet)
	}
	frame := fromRouter(packet)
	frame[15] ^= byte(random.Uint32())
	switch random.IntN(10) {
	case 0:
		frame = frame[:14+random.IntN(min(len(packet), 110))]
	case 1, 2:
		frame[12+random.IntN(min(len(frame)-12, 100))] = pickFrom(random, byte(random.Uint32()), 0, 1, 6, 17, 44, 58, 255)
	case 3:
		frame = append(frame, randomBytes(random, random.IntN(20))...)
	}
	return frame
}

// blankEntropy zeroes a tunnel packet's source port and flow label.
func blankEntropy(frame []byte) {
	if ip := frame[14:]; ip[0]>>4 == 4 {
		ip[20], ip[21] = 0, 0
	} else {
		ip[1], ip[2], ip[3], ip[40], ip[41] = ip[1]&0xf0, 0, 0, 0, 0
	}
}

func checkAgainstModel(t *testing.T, seeds, frames int) {
	r := newXDPRig(t, 1500)
	reasons := map[string]bool{}
	for seed := range uint64(seeds) {
		random := rand.New(rand.NewPCG(seed, 0))
		model := balancerModel{randomBalancerState(random), 1500}
		r.restart()
		r.apply(model.state)
		program, want := r.attached(), r.stats()
		for i := range frames {
			frame := randomFrame(random, &model.state)
			v := model.judge(frame)
			action, out := runXDP(t, program, frame)
			if v.service != "" && action == v.action {
				blankEntropy(out)
			}
			if action != v.action || (action != actionDrop && !bytes.Equal(out, v.frame)) {
				t.Fatalf("seed %d, frame %d: got %v, want %v %s\n  in %x\n got %x\nwant %x", seed, i, action, v.action, v.reason, frame, out, v.frame)
			}
			if v.reason != "" {
				want.Drops[v.reason]++
				reasons[v.reason] = true
			} else if v.service != "" {
				service, backend := want.Services[v.service], want.Backends[v.backend]
				want.Services[v.service] = Traffic{service.Packets + 1, service.Bytes + uint64(v.length)}
				backend.Traffic = Traffic{backend.Packets + 1, backend.Bytes + uint64(v.length)}
				want.Backends[v.backend] = backend
			}
		}
		if diff := cmp.Diff(want, r.stats()); diff != "" {
			t.Errorf("seed %d: counters (-model +program):\n%s", seed, diff)
		}
	}
	for _, reason := range dropReasons {
		if !reasons[reason] && reason != "no_headroom" && reason != "filter" {
			t.Errorf("no frame was dropped as %s", reason)
		}
	}
}

func TestBalancerAgreesWithModelOnRandomFrames(t *testing.T) {
	t.Parallel()
	checkAgainstModel(t, 3, 15000)
}
