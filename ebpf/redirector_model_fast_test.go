package ebpf

import (
	"encoding/binary"
	"fmt"
	"maps"
	"math/rand/v2"
	"net/netip"
	"slices"
	"testing"

	cilium "github.com/cilium/ebpf"
	"github.com/cilium/ebpf/asm"
	"github.com/cilium/ebpf/btf"
	"golang.org/x/sys/unix"

	"fairlead/ebpf/internal/abi"
	"fairlead/ebpf/internal/image"
	"fairlead/internal/lab/labtest"
)

// modelConnection is an established TCP socket, or a connected UDP one.
type modelConnection struct {
	protocol    Protocol
	client, vip netip.AddrPort
	// next is the sequence number that a TCP socket would send next.
	next uint32
}

// modelSlack is how far from that number a segment of the socket's own connection may acknowledge.
const modelSlack = 1 << 20

func (m *redirectorModel) hasSocket(flow modelFlow) bool {
	return flow.client.IsValid() && m.connection == modelConnection{flow.protocol, flow.client, flow.vip, m.connection.next}
}

func (m *redirectorModel) holds(flow modelFlow) bool {
	if !m.hasSocket(flow) {
		return false
	}
	if ack, ok := flow.acknowledges(); ok && ack-m.connection.next+modelSlack > 2*modelSlack {
		m.met["a socket of another connection"] = true
		return false
	}
	return true
}

// acknowledges returns the number that a segment acknowledges, or that would acknowledge the one that an error quotes.
func (f modelFlow) acknowledges() (uint32, bool) {
	switch {
	case f.protocol != TCP || len(f.header) < 8:
		return 0, false
	case f.isError:
		return binary.BigEndian.Uint32(f.header[4:]) + 1, true
	}
	return binary.BigEndian.Uint32(f.header[8:]), f.header[13]&(modelSYN|modelACK) == modelACK
}

func fastCase(reason string, outer6, inner6 bool) string {
	family := map[bool]string{false: "IPv4", true: "IPv6"}
	return fmt.Sprintf("fast, %s in %s: %s", family[inner6], family[outer6], reason)
}

// fastCases are those to which the random frames must lead. The program has a copy of each for either inner family.
func fastCases() (cases []string) {
	for _, reason := range []string{"datagram", "told to keep", "sole holder", "no other slot", "socket of 6", "socket of 17"} {
		cases = append(cases, fastCase(reason, false, false), fastCase(reason, false, true), fastCase(reason, true, false), fastCase(reason, true, true))
	}
	return append(cases, "a socket of another connection")
}

// fastReason says why the fast path keeps a packet of a service, if it does.
func (m *redirectorModel) fastReason(s *Service, t *modelTunnel, ip modelIP, flow modelFlow, flags byte) string {
	plain := ip.size == map[bool]int{false: 20, true: 40}[t.inner6] && !ip.fragment && !flow.isError
	switch {
	case !plain || flags&modelSYN != 0 || t.request == modelNext || ip.length != t.payload || ip.length < ip.size+20:
		return ""
	case s.Datagram:
		return "datagram"
	case t.request != modelNone && !t.hop.IsValid():
		return "told to keep"
	case t.request == modelNone && s.Holders != nil && m.isSoleHolder(s, flow.client):
		return "sole holder"
	case t.request == modelNone && s.Holders == nil && (t.gue != nil || !m.other(s, flow.client).IsValid()):
		return "no other slot"
	case m.holds(flow):
		return fmt.Sprint("socket of ", int(flow.protocol))
	}
	return ""
}

func (m *redirectorModel) isSoleHolder(s *Service, client netip.AddrPort) bool {
	if len(s.Holders.Tables) > 1 || !m.path(s, client).sure {
		return false
	}
	table := &s.Holders.Tables[0]
	bucket := m.bucket(table, client)
	return !slices.ContainsFunc(table.Columns, func(column []uint16) bool {
		return column[bucket] != NoBackend && column[bucket] != table.Columns[0][bucket]
	})
}

// routeClients lets sockets connect to addresses near the rig's clients.
func routeClients(t *testing.T, r *xdpRig) {
	labtest.Must(t, r.host.SetRoute(netip.PrefixFrom(rigClient4.Addr(), 24).Masked(), rigRouter4),
		r.host.SetRoute(netip.PrefixFrom(rigClient6.Addr(), 64).Masked(), rigRouter6))
}

// connectAtRandom may open a socket for the packet's flow, in the calling thread's namespace. A TCP socket in repair
// mode is established, and closed, without a packet.
func connectAtRandom(t *testing.T, random *rand.Rand, packet []byte) (_ modelConnection, hangUp func()) {
	v6 := len(packet) > 0 && packet[0]>>4 == 6
	ip, ok := readModelIP(packet, v6, 4)
	if !ok || ip.isLater || random.IntN(3) > 0 {
		return modelConnection{}, func() {}
	}
	flow, reason := readModelFlow(packet, ip)
	if reason != "" || flow.vip.Port() == 0 || flow.client.Port() == 0 {
		return modelConnection{}, func() {}
	}
	family := map[bool]int{false: unix.AF_INET, true: unix.AF_INET6}[v6]
	fd, err := unix.Socket(family, map[Protocol]int{TCP: unix.SOCK_STREAM, UDP: unix.SOCK_DGRAM}[flow.protocol]|unix.SOCK_CLOEXEC, 0)
	labtest.Must(t, err, unix.SetsockoptInt(fd, unix.SOL_IP, unix.IP_TRANSPARENT, 1))
	next, _ := flow.acknowledges()
	next += uint32(pickFrom[int32](random, 1, 1, 1, 1, 1, modelSlack, -modelSlack, modelSlack+1, -modelSlack-1))
	if flow.protocol == TCP {
		const sendQueue = 2
		labtest.Must(t, unix.SetsockoptInt(fd, unix.SOL_TCP, unix.TCP_REPAIR, 1),
			unix.SetsockoptInt(fd, unix.SOL_TCP, unix.TCP_REPAIR_QUEUE, sendQueue), unix.SetsockoptInt(fd, unix.SOL_TCP, unix.TCP_QUEUE_SEQ, int(next)))
	}
	address := func(a netip.AddrPort) unix.Sockaddr {
		if v6 {
			return &unix.SockaddrInet6{Addr: a.Addr().As16(), Port: int(a.Port())}
		}
		return &unix.SockaddrInet4{Addr: a.Addr().As4(), Port: int(a.Port())}
	}
	hangUp = func() { _ = unix.Close(fd) }
	// A random address may have no route, or be one that no socket can have.
	if flow.vip.Addr().IsMulticast() || unix.Bind(fd, address(flow.vip)) != nil || unix.Connect(fd, address(flow.client)) != nil {
		return modelConnection{}, hangUp
	}
	return modelConnection{flow.protocol, flow.client, flow.vip, next}, hangUp
}

const tookGeneralPath = 99

func keepsFast(t *testing.T, twin *cilium.Program, frame []byte, in skbContext) bool {
	action, err := twin.Run(&cilium.RunOptions{Data: frame, Context: in})
	labtest.Must(t, err)
	return action != tookGeneralPath
}

// withoutGeneralPath returns a twin of the program that ends with tookGeneralPath at that path's first step. Nothing else
// tells the paths apart. It has the program's image and trust, and counters of its own.
func withoutGeneralPath(t *testing.T, p *redirectorProgram, unsure *cilium.Map) *cilium.Program {
	const step, stub = "read_sender", "read_sender_and_end"
	spec, err := abi.LoadRedirector()
	labtest.Must(t, err)
	code := spec.Programs["redirector"].Instructions
	var start asm.Instruction
	for i, ins := range code {
		if ins.Symbol() == step {
			start = ins
		} else if ins.IsFunctionCall() && ins.Reference() == step {
			code[i] = ins.WithReference(stub)
			code[i].Constant = -1
		}
	}
	// The kernel refuses a program with a function that nothing calls.
	call := btf.WithFuncMetadata(asm.Call.Label(step).WithSymbol(stub).WithSource(start.Source()), btf.FuncMetadata(&start))
	spec.Programs["redirector"].Instructions = slices.Concat(code, asm.Instructions{call, asm.Mov.Imm(asm.R0, tookGeneralPath), asm.Return()})

	counters, err := image.NewCounters(slices.Collect(maps.Keys(p.counters.Slots)))
	labtest.Must(t, err)
	defer counters.Close()
	options := image.Bind(spec, p.slot, counters)
	options.MapReplacements["trusted_until"], options.MapReplacements["unsure_until"] = p.notices["trusted_until"], unsure
	var programs abi.RedirectorPrograms
	labtest.Must(t, spec.LoadAndAssign(&programs, options))
	t.Cleanup(func() { _ = programs.Close() })
	return programs.Redirector
}
