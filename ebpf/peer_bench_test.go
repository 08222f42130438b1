package ebpf

import (
	"encoding/binary"
	"os"
	"slices"
	"testing"

	cilium "github.com/cilium/ebpf"

	"fairlead/ebpf/internal/image"
	"fairlead/internal/lab/labtest"
)

// Other balancers' programs are measured if these variables name their objects. Their maps are filled for the
// traffic of benchService: one VIP, and 100 backends in a table of the peer's usual size.
const (
	glbVariable    = "FAIRLEAD_GLB"
	katranVariable = "FAIRLEAD_KATRAN"
)

var peerNames = []string{"glb", "katran", "katran-flows"}

// peerCases has Katran with its table of flows too, if asked: that table holds the meter's flows.
func peerCases(b *testing.B, flowTable bool) (cases []costCase) {
	traffic := costTraffic{vip: rigVIP4, flows: 1 << 20}
	if path := os.Getenv(glbVariable); path != "" {
		cases = append(cases, glbCases(b, path, traffic)...)
	}
	if path := os.Getenv(katranVariable); path != "" {
		cases = append(cases, katranCase(b, path, traffic, false))
		if flowTable {
			cases = append(cases, katranCase(b, path, traffic, true))
		}
	}
	return cases
}

type peer struct {
	*cilium.Collection
	b *testing.B
}

// loadPeer loads an object, after adjust has had the specs of the maps that it must have.
func loadPeer(b *testing.B, path string, maps []string, adjust func(map[string]*cilium.MapSpec)) (peer, *cilium.Program) {
	spec, err := cilium.LoadCollectionSpec(path)
	labtest.Must(b, err)
	for _, name := range maps {
		if spec.Maps[name] == nil || len(spec.Programs) != 1 {
			b.Fatalf("%s should have one program and the map %s", path, name)
		}
	}
	adjust(spec.Maps)
	var name string
	for name = range spec.Programs {
		spec.Programs[name].Type, spec.Programs[name].AttachType = cilium.XDP, cilium.AttachXDP
	}
	loaded, err := cilium.NewCollection(spec)
	labtest.Must(b, err)
	b.Cleanup(loaded.Close)
	return peer{loaded, b}, loaded.Programs[name]
}

// put pads a key and a value with zeros to the map's sizes.
func (p peer) put(m *cilium.Map, key []byte, value ...[]byte) {
	pad := func(data []byte, size uint32) []byte { return append(data, make([]byte, int(size)-len(data))...) }
	labtest.Must(p.b, m.Put(pad(key, m.KeySize()), pad(slices.Concat(value...), m.ValueSize())))
}

func (p peer) newMap(spec *cilium.MapSpec) *cilium.Map {
	m, err := cilium.NewMap(spec)
	labtest.Must(p.b, err)
	p.b.Cleanup(func() { _ = m.Close() })
	return m
}

// count sums, over the CPUs, one 64-bit word of an entry of a per-CPU array.
func (p peer) count(name string, key uint32, word int) (sum uint64) {
	var perCPU [][]byte
	labtest.Must(p.b, p.Maps[name].Lookup(key, &perCPU))
	for _, value := range perCPU {
		sum += binary.LittleEndian.Uint64(value[8*word:])
	}
	return sum
}

// checkSpread makes sure that a program tunnels to every backend and to no other address.
func (p peer) checkSpread(program *cilium.Program) {
	backends, reached := rigBackends(100), map[int]bool{}
	for port := range uint16(3000) {
		packet := flowPacket(TCP, atPort(rigClient4, 1024+port), rigVIP4, nil)
		action, out := runXDP(p.b, program, fromRouter(packet))
		backend := slices.IndexFunc(backends, func(b Backend) bool { return b.Address == frameDestination(out) })
		if action != actionTX || backend < 0 || !slices.Equal(out[len(out)-len(packet):], packet) {
			p.b.Fatalf("%v: %v of %x", program, action, out)
		}
		reached[backend] = true
	}
	if len(reached) != len(backends) {
		p.b.Fatalf("%v sends to %d of %d backends", program, len(reached), len(backends))
	}
}

func word(n int) []byte { return image.Encode(uint32(n)) }

func glbCases(b *testing.B, path string, traffic costTraffic) []costCase {
	const (
		gatewayMAC, sourceAddress, hashedFields = 0, 1, 3
		unmatched, encapsulated                 = 2, 4
		counters                                = "glb_global_packet_counters"
	)
	tableSpec := &cilium.MapSpec{Type: cilium.Array, KeySize: 4, ValueSize: 8, MaxEntries: 1 << 16}
	p, program := loadPeer(b, path, []string{"config_bits", "glb_binds", "glb_tables", "glb_table_secrets", counters},
		func(maps map[string]*cilium.MapSpec) { maps["glb_tables"].InnerMap = tableSpec })
	p.put(p.Maps["config_bits"], word(gatewayMAC), rigRouterMAC)
	p.put(p.Maps["config_bits"], word(sourceAddress), rigHost4.AsSlice())
	p.put(p.Maps["config_bits"], word(hashedFields), []byte{1, 0, 1, 0}) // the client's address and port
	p.put(p.Maps["glb_table_secrets"], word(0), rigKey[:])
	p.put(p.Maps["glb_binds"], slices.Concat(rigVIP4.Addr().AsSlice(), make([]byte, 16), image.Encode([]uint16{uint16(TCP), image.BigEndian(rigVIP4.Port())})))
	table, service := p.newMap(tableSpec), benchService(Adaptive)
	for row, current := range service.Current {
		p.put(table, word(row), service.Backends[current].Address.AsSlice(), service.Backends[service.Previous[row]].Address.AsSlice())
	}
	labtest.Must(b, p.Maps["glb_tables"].Put(uint32(0), table))
	p.checkSpread(program)
	return []costCase{
		{name: "glb", program: program, traffic: traffic, action: actionTX, handled: func() uint64 { return p.count(counters, 0, encapsulated) }},
		{name: "glb-non-vip", program: program, traffic: nonVIPTraffic, action: actionPass, handled: func() uint64 { return p.count(counters, 0, unmatched) }},
	}
}

// katranCase expects Katran's default build, which sends IPIP. It is fastest without its table of flows.
func katranCase(b *testing.B, path string, traffic costTraffic, flowTable bool) costCase {
	const (
		ringSize, bypassFlowTable = 65537, 2
		// Entries of its statistics, counted from after those of the VIPs.
		lookups, newFlows, transmitted = 0, 2, 17
	)
	var flowSpec *cilium.MapSpec
	p, program := loadPeer(b, path, []string{"vip_map", "ch_rings", "reals", "ctl_array", "stats", "lru_mapping", "server_id_map"},
		func(maps map[string]*cilium.MapSpec) {
			// These two would take 400 MB that no packet touches.
			maps["ch_rings"].MaxEntries, maps["server_id_map"].MaxEntries = ringSize, 1
			flowSpec = maps["lru_mapping"].InnerMap.Copy()
		})
	c, flags, vips := costCase{name: "katran", program: program, traffic: traffic, action: actionTX}, bypassFlowTable, p.Maps["vip_map"].MaxEntries()
	if flowTable {
		c.name, flags, flowSpec.MaxEntries = "katran-flows", 0, uint32(2*traffic.flows)
	}
	c.handled = func() uint64 { return p.count("stats", vips+transmitted, 0) }
	// The CPUs share a table, as only one runs at a time.
	flows := p.newMap(flowSpec)
	for cpu := range uint32(cilium.MustPossibleCPU()) {
		labtest.Must(b, p.Maps["lru_mapping"].Put(cpu, flows))
	}
	p.put(p.Maps["ctl_array"], word(0), rigRouterMAC)
	p.put(p.Maps["vip_map"], slices.Concat(rigVIP4.Addr().AsSlice(), make([]byte, 12), image.Encode(image.BigEndian(rigVIP4.Port())), []byte{byte(TCP)}), word(flags))
	for i, backend := range rigBackends(100) {
		p.put(p.Maps["reals"], word(i+1), backend.Address.AsSlice())
	}
	for position, backend := range randomColumn(0, ringSize, 100) {
		p.put(p.Maps["ch_rings"], word(position), word(int(backend)+1))
	}
	p.checkSpread(program)

	// It learns only so many flows in a second, so its count of them is reset until it knows all.
	meter := newCostMeter(b, c)
	for known, rounds := 0, 0; flowTable && known < traffic.flows; rounds++ {
		missed := p.count("stats", vips+lookups, 1)
		labtest.Must(b, p.Maps["stats"].Put(vips+newFlows, make([][2]uint64, cilium.MustPossibleCPU())))
		if meter.round(b); p.count("stats", vips+lookups, 1) == missed {
			known += meterPackets
		} else if known = 0; rounds > 100 {
			b.Fatal("Katran's table does not come to hold every flow")
		}
	}
	return c
}
