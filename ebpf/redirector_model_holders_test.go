package ebpf

import (
	"encoding/binary"
	"fmt"
	"math/rand/v2"
	"net/netip"
	"slices"

	"fairlead/internal/site"
	"fairlead/internal/table"
)

// modelRequest is what a sender wants done with a packet. The first four are numbered as in a GUE header.
type modelRequest byte

const (
	modelNone modelRequest = iota
	modelAsk
	modelNext
	modelKeep
	modelReturn
)

const modelSYN, modelRST, modelACK = 2, 4, 16

// modelShortcut is the count in the cursor of a packet that has taken one.
const modelShortcut = 63

// holderCases are those to which the random frames must lead.
var holderCases = []string{
	"answered without a service", "answered a known peer: true", "answered a known peer: false",
	"took a shortcut", "asked first", "asked next", "asked a ninth", "asked a doubtful one", "sent to a stock one",
	"error kept", "reset kept", "kept as sure", "kept as invisible", "dropped",
	"asked a stand-in", "relieved", "kept by a stand-in", "passed over the current backend",
	"new 6 kept", "new 17 kept", "new 6 moved", "new 17 moved", "held on the general path",
}

func (t *modelTunnel) readMarks(ip []byte) {
	switch {
	case len(t.gue) > 4:
		t.request, t.cursor = min(modelRequest(t.gue[6]), modelKeep), be16(t.gue[4:])%512
		if t.gue[7] > 0 {
			t.request = modelKeep
		}
	case t.sourcePort>>9 == 1:
		if t.outer.to.Is4() {
			t.cursor = be16(ip[4:]) >> 7
		} else if ip[1]&8 != 0 {
			t.cursor = be16(ip[2:]) % 512
		}
		switch returns := t.sourcePort >= 768; {
		case t.cursor >= 8 && returns:
			t.request = modelAsk
		case t.cursor >= 8:
			t.request = modelNext
		case returns && t.gue == nil:
			t.request = modelReturn
		default:
			t.request = modelKeep
		}
	}
	switch t.request {
	case modelAsk:
		t.hop, t.hopRequest, t.hopCursor = t.outer.from, modelNext, t.cursor
	case modelReturn:
		t.hop, t.hopRequest = t.outer.from, modelKeep
	}
}

// writeMarks changes the UDP and GUE headers, and returns the IPv4 ID and the IPv6 flow label.
func (t *modelTunnel) writeMarks(udp []byte) (id uint16, label uint32) {
	label = uint32(t.sourcePort)
	switch {
	case len(t.gue) > 4 && t.gue[7] > 0:
		udp[8+6] = t.gue[7]
	case len(t.gue) > 4:
		udp[8+6] = byte(t.hopRequest)
		binary.BigEndian.PutUint16(udp[8+4:], uint16(t.hopCursor))
	default:
		udp[0] = map[modelRequest]byte{modelKeep: 2, modelNext: 2, modelReturn: 3, modelAsk: 3}[t.hopRequest]
		if t.hopCursor != 0 {
			id, label = uint16(t.hopCursor<<7), uint32(1<<19|t.sourcePort%256<<9|t.hopCursor)
		}
	}
	return id, label
}

// modelHolder is a backend on a path, which is sorted by rank.
type modelHolder struct {
	Backend
	rank int
}

// modelPath is what a first hop knows of a flow.
type modelPath struct {
	current netip.Addr
	holders []modelHolder
	// standing is the host's place among the bucket's stand-ins, from 1, or 0.
	standing int
	// relief is where a SYN goes that the host would refuse, if anywhere.
	relief     netip.Addr
	sure       bool
	generation int
}

const modelStandIn, modelDoubtful, modelStock = 1, 2, 4

func (m *redirectorModel) bucket(t *HolderTable, client netip.AddrPort) int {
	hash := map[Hash]site.Hash{HashFlow: site.HashFlow, HashSource: site.HashSource}[t.Hash]
	if t.Table == Adaptive {
		return table.KeyedSlot(t.Key, client, hash, t.buckets())
	}
	return table.Slot(client, hash)
}

func (m *redirectorModel) path(s *Service, client netip.AddrPort) (p modelPath) {
	h, current, standIns := s.Holders, uint16(NoBackend), []uint16(nil)
	add := func(index uint16, rank int) {
		b := s.Backends[index]
		rank |= map[bool]int{true: modelStock}[b.Stock] | map[bool]int{true: modelDoubtful}[b.Doubtful || !m.reaches(b.Address)]
		known := slices.ContainsFunc(p.holders, func(h modelHolder) bool { return h.Address == b.Address })
		if !m.isLocal(b.Address) && !known && (!b.Stock || s.Protocol == TCP) {
			p.holders = append(p.holders, modelHolder{Backend{Address: b.Address, Stock: b.Stock}, rank})
		}
	}
	if own := &h.Tables[0]; own.buckets() > 0 {
		current = own.Columns[0][m.bucket(own, client)]
	}
	if current != NoBackend {
		p.current = s.Backends[current].Address
	}
	p.sure, p.generation = m.trusted && !h.Learning && m.isLocal(p.current), m.generation%8
	if classes := len(h.StandIns) / len(s.Backends); classes > 0 && current != NoBackend && !p.sure {
		standIns = h.StandIns[int(current)*classes+m.bucket(&h.Tables[0], client)%classes][:]
	}
	for i, index := range standIns {
		if index != NoBackend && m.isLocal(s.Backends[index].Address) {
			p.standing = i + 1
		}
	}
	listed := false
	for _, t := range h.Tables {
		for _, column := range t.Columns {
			if index := column[m.bucket(&t, client)]; index != NoBackend {
				listed = listed || m.isLocal(s.Backends[index].Address)
				if p.standing == 0 || s.Backends[index].Address != p.current {
					add(index, 0)
				}
			}
		}
	}
	if p.standing > 0 && (listed || s.Protocol == TCP) {
		add(current, modelDoubtful)
	} else if p.standing > 0 {
		m.met["passed over the current backend"] = true
	}
	if standIns != nil && h.AskStandIns && s.Protocol == TCP {
		p.generation, p.relief = (p.generation+4)%8, p.current
		if p.standing < len(standIns) && standIns[p.standing] != NoBackend {
			p.relief = s.Backends[standIns[p.standing]].Address
		}
		for i, index := range standIns {
			if index != NoBackend {
				add(index, map[bool]int{true: modelDoubtful, false: modelStandIn}[i < p.standing])
			}
		}
	}
	slices.SortStableFunc(p.holders, func(a, b modelHolder) int { return a.rank - b.rank })
	return p
}

type modelFlowKey struct {
	client   netip.AddrPort
	port     uint16
	protocol Protocol
}

type modelGuess struct {
	modelHolder
	place int
}

// shortcut learns from a packet that has come back, and returns where any other goes ahead of its path, if anywhere.
func (m *redirectorModel) shortcut(s *Service, t *modelTunnel, flow modelFlow, path []modelHolder, asked int) netip.Addr {
	key := modelFlowKey{flow.client, flow.vip.Port(), s.Protocol}
	guess, known := m.shortcuts[key]
	switch {
	case t.request != modelNext && slices.Index(path, guess.modelHolder) > 0:
		return guess.Address
	case t.request != modelNext:
	case asked >= len(path) || path[asked].Stock:
		delete(m.shortcuts, key)
	case !known || asked > guess.place:
		m.shortcuts[key] = modelGuess{path[asked], asked}
	}
	return netip.Addr{}
}

// relieve sets the hop of a SYN that the host would refuse, and reports whether it has one.
func (m *redirectorModel) relieve(s *Service, t *modelTunnel, flow modelFlow) bool {
	trusted := m.trusted
	m.trusted = false
	t.hop, t.hopRequest = m.path(s, flow.client).relief, modelKeep
	if t.request != modelNone || !t.hop.IsValid() || m.isLocal(t.hop) {
		m.trusted = trusted
		return false
	}
	m.met["relieved"] = true
	return true
}

// walk sets the hop of a packet at its first hop, if it has one, or says why the packet is dropped.
func (m *redirectorModel) walk(s *Service, t *modelTunnel, flow modelFlow, flags byte) (reason string) {
	p := m.path(s, flow.client)
	current, path, asked := p.current, p.holders, 0
	if t.request == modelNext {
		if t.cursor%8 != p.generation {
			return "hop_stale"
		}
		asked = t.cursor / 8 % modelShortcut
	}
	var shortcut netip.Addr
	if flags&modelSYN == 0 && len(path) > 0 {
		shortcut = m.shortcut(s, t, flow, path, asked)
	}
	name := "dropped"
	switch {
	case shortcut.IsValid():
		name, t.hop, t.hopRequest, t.hopCursor = "took a shortcut", shortcut, modelAsk, modelShortcut*8+p.generation
	case flags&modelSYN == 0 && asked < len(path) && path[asked].Stock:
		name, t.hop, t.hopRequest, t.toStock = "sent to a stock one", path[asked].Address, modelKeep, true
	case flags&modelSYN == 0 && asked < len(path):
		t.hop, t.hopRequest, t.hopCursor = path[asked].Address, modelAsk, (asked+1)*8+p.generation
		name = map[int]string{0: "asked first", 1: "asked next", 8: "asked a ninth"}[min(asked, 8)]
		m.met["asked a doubtful one"] = m.met["asked a doubtful one"] || path[asked].rank == modelDoubtful
		m.met["asked a stand-in"] = m.met["asked a stand-in"] || path[asked].rank == modelStandIn
	case flow.isError:
		name = "error kept"
	case flags&modelSYN != 0 || s.Protocol == UDP:
		name = fmt.Sprintf("new %d kept", s.Protocol)
		if p.standing > 0 {
			name = "kept by a stand-in"
		} else if current.IsValid() && !m.isLocal(current) && (m.trusted || s.Holders.Retired) {
			name, t.hop, t.hopRequest = fmt.Sprintf("new %d moved", s.Protocol), current, modelKeep
		}
	case flags&modelRST != 0:
		name = "reset kept"
	case p.sure:
		name = "kept as sure"
	case !m.listens[flow.vip.Port()] && !m.hasSocket(flow) && (!s.Holders.Translated || !m.conntrack):
		name = "kept as invisible"
	}
	m.met[name] = true
	return map[string]string{"dropped": "unclaimed"}[name]
}

// addRandomHolders gives two services in three lists of holders.
func addRandomHolders(random *rand.Rand, state *State) {
	for i := range state.Services {
		s := &state.Services[i]
		if i%3 == 0 {
			continue
		}
		s.Backends = append(s.Backends, rigBackends(pickFrom(random, 0, 0, 60))...)
		for j := range s.Backends {
			s.Backends[j].Doubtful, s.Backends[j].Stock = random.IntN(5) == 0, random.IntN(8) == 0
		}
		s.Holders = &Holders{Learning: random.IntN(4) == 0, Translated: random.IntN(4) == 0, Retired: random.IntN(4) == 0}
		for range 1 + random.IntN(maxHolderTables) {
			s.Holders.Tables = append(s.Holders.Tables, randomHolderTable(random, len(s.Backends)))
		}
		// Chance alone seldom makes the shortest lists or the longest.
		column := func() []uint16 { return randomColumn(random.Uint64(), MaglevBuckets, len(s.Backends)) }
		switch i % 6 {
		case 1:
			s.Backends = s.Backends[:8]
			s.Holders.Tables, s.Holders.Learning = []HolderTable{{Columns: [][]uint16{column()}}}, false
		case 2:
			s.Backends, s.Holders.Tables[0] = append(s.Backends[:8], rigBackends(60)...), HolderTable{}
			for range maxHolderColumns {
				s.Holders.Tables[0].Columns = append(s.Holders.Tables[0].Columns, column())
			}
		}
		s.Holders.AskStandIns = random.IntN(4) > 0
		for range len(s.Backends) * pickFrom(random, 0, 1, 1, 4) {
			row := [3]uint16{NoBackend, NoBackend, NoBackend}
			for j := range random.IntN(4) {
				row[j] = uint16(random.IntN(len(s.Backends)))
			}
			s.Holders.StandIns = append(s.Holders.StandIns, row)
		}
		for _, ports := range s.Ports {
			s.Holders.Guarded = append(s.Holders.Guarded, Listener{ports.First, false}, Listener{ports.First, true}, Listener{ports.Last, true})
		}
	}
}

func randomHolderTable(random *rand.Rand, backends int) HolderTable {
	t := HolderTable{Table: pickFrom(random, Maglev, Adaptive), Hash: pickFrom(random, HashFlow, HashSource), Key: [16]byte(randomBytes(random, 16))}
	buckets, empty := MaglevBuckets, pickFrom(random, 0, 0.3, 0.9)
	if t.Table == Adaptive {
		buckets = 1 << random.IntN(13)
	}
	for range pickFrom(random, 0, 1, 1, 1, 2, 3, 8, maxHolderColumns) {
		column := randomColumn(random.Uint64(), buckets, backends)
		for bucket := range column {
			if random.Float64() < empty {
				column[bucket] = NoBackend
			}
		}
		t.Columns = append(t.Columns, column)
	}
	return t
}

// addRandomMarks puts a cursor, most often of the right generation, wherever a tunnel frame has room for one. From a
// few GUE headers it takes the private word.
func addRandomMarks(random *rand.Rand, frame []byte, generation int) []byte {
	cursor := 8*pickFrom(random, 0, 1, 1, 2, 3, 8, random.IntN(64)) + pickFrom(random, generation, generation, generation+4, random.Int())%8
	ip, size, lengthAt := frame[14:], 20, 2
	if ip[0]>>4 == 6 {
		size, lengthAt = 40, 4
		ip[1] |= byte(random.IntN(16))
		binary.BigEndian.PutUint16(ip[2:], uint16(random.Int()<<9|cursor))
	} else {
		binary.BigEndian.PutUint16(ip[4:], uint16(cursor<<7|random.IntN(128)))
	}
	udp, gue := ip[size:], ip[size+8:]
	if be16(udp[2:]) != int(rigPorts.GUE) || gue[7] > 0 {
		return frame
	}
	if random.IntN(5) == 0 {
		gue[0] = 0
		binary.BigEndian.PutUint16(ip[lengthAt:], uint16(be16(ip[lengthAt:])-4))
		binary.BigEndian.PutUint16(udp[4:], uint16(be16(udp[4:])-4))
		return slices.Delete(frame, 14+size+12, 14+size+16)
	}
	binary.BigEndian.PutUint16(gue[4:], uint16(cursor))
	gue[6] = byte(pickFrom(random, modelNone, modelNone, modelNone, modelAsk, modelNext, modelNext, modelKeep))
	return frame
}
