package ebpf

import (
	"bytes"
	"encoding/binary"
	"encoding/json"
	"fmt"
	"net"
	"net/netip"
	"os"
	"os/exec"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"
	"unsafe"

	cilium "github.com/cilium/ebpf"
	"github.com/cilium/ebpf/asm"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"fairlead/ebpf/internal/hook"
	"fairlead/internal/lab/labtest"
)

// timeOnce runs a TC program on one frame, and returns the time that the kernel measured around it. A repeated run
// would feed the program its own output, and the library's single run does not tell its time.
func timeOnce(program *cilium.Program, frame []byte, context *skbContext) (tcAction, time.Duration, error) {
	attr := struct {
		fd, action, sizeIn, sizeOut                     uint32
		in, out                                         *byte
		repeat, duration, contextSizeIn, contextSizeOut uint32
		contextIn                                       *skbContext
	}{
		fd: uint32(program.FD()), sizeIn: uint32(len(frame)), in: &frame[0], repeat: 1,
		contextSizeIn: uint32(binary.Size(context)), contextIn: context,
	}
	for {
		_, _, errno := unix.Syscall(unix.SYS_BPF, unix.BPF_PROG_TEST_RUN, uintptr(unsafe.Pointer(&attr)), unsafe.Sizeof(attr))
		if errno == 0 {
			return tcAction(attr.action), time.Duration(attr.duration), nil
		}
		if errno != unix.EINTR {
			return 0, 0, errno
		}
	}
}

// helpersAlone returns a program that only makes the calls that any redirector must, for IPv4 in that many bytes of headers.
func helpersAlone(b *testing.B, overhead int32, findSocket bool) *cilium.Program {
	const data, dataEnd, tupleSize = 76, 80, 12
	tuple := 14 + overhead + 12
	code := asm.Instructions{asm.Mov.Reg(asm.R6, asm.R1)}
	if findSocket {
		code = append(code,
			asm.LoadMem(asm.R2, asm.R6, data, asm.Word), asm.LoadMem(asm.R4, asm.R6, dataEnd, asm.Word),
			asm.Mov.Reg(asm.R3, asm.R2), asm.Add.Imm(asm.R3, tuple+tupleSize), asm.JGT.Reg(asm.R3, asm.R4, "drop"),
			asm.Add.Imm(asm.R2, tuple), asm.Mov.Imm(asm.R3, tupleSize), asm.Mov.Imm(asm.R4, unix.BPF_F_CURRENT_NETNS), asm.Mov.Imm(asm.R5, 0),
			asm.FnSkcLookupTcp.Call(), asm.JEq.Imm(asm.R0, 0, "drop"), asm.Mov.Reg(asm.R1, asm.R0), asm.FnSkRelease.Call())
	}
	code = append(code,
		asm.Mov.Reg(asm.R1, asm.R6), asm.Mov.Imm(asm.R2, -overhead), asm.Mov.Imm(asm.R3, unix.BPF_ADJ_ROOM_MAC),
		asm.Mov.Imm(asm.R4, unix.BPF_F_ADJ_ROOM_FIXED_GSO), asm.FnSkbAdjustRoom.Call(), asm.JNE.Imm(asm.R0, 0, "drop"),
		asm.Mov.Imm(asm.R0, int32(tcContinue)), asm.Return(),
		asm.Mov.Imm(asm.R0, int32(tcDrop)).WithSymbol("drop"), asm.Return())
	program, err := cilium.NewProgram(&cilium.ProgramSpec{Type: cilium.SchedCLS, Instructions: code})
	labtest.Must(b, err)
	b.Cleanup(func() { _ = program.Close() })
	return program
}

// releasedRedirector returns the last release's program, loaded on the backend by that release's own driver.
func releasedRedirector(b *testing.B, on *hopBackend, state State) *cilium.Program {
	attach, err := buildAgainstRelease(b, "testdata/redirector/main.go")
	if err != nil {
		b.Skipf("needs the released build: %v", err)
	}
	dir := b.TempDir()
	input, err := json.Marshal(state)
	labtest.Must(b, err)
	cmd := exec.Command(attach, "eth0", dir)
	cmd.Stdin, cmd.Stderr = bytes.NewReader(input), os.Stderr
	labtest.Must(b, on.Do(cmd.Run))

	eth0, err := on.Link("eth0")
	labtest.Must(b, err)
	filters, err := on.Netlink.FilterList(eth0, netlink.HANDLE_MIN_INGRESS)
	labtest.Must(b, err)
	for _, filter := range filters {
		if f, ok := filter.(*netlink.BpfFilter); ok && strings.HasPrefix(f.Name, hook.ProgramName("tc", dir)) {
			released, err := cilium.NewProgramFromID(cilium.ProgramID(f.Id))
			labtest.Must(b, err)
			b.Cleanup(func() { _ = released.Close() })
			return released
		}
	}
	b.Fatal("the release attached no filter")
	return nil
}

// BenchmarkRedirector reports the cost of a packet, as docs/performance.md describes.
func BenchmarkRedirector(b *testing.B) {
	const rounds, gueOffset = 100_000, 14 + 20 + 8
	s := newHopSite(b)
	serveWeb(b, s.b)
	var acks sync.Map // by client
	balance := s.configure(b, tunnelKind{}, s.b, s.a)
	s.setBalancer(func(packet []byte) {
		if tcp := tcpOf(packet); tcp != nil {
			acks.Store(uint16(tcp.SrcPort), tcp.Ack)
		}
		balance(packet)
	})
	held4 := s.connect(b, false, s.b).LocalAddr().(*net.TCPAddr).AddrPort()
	held6 := s.connect(b, true, s.b).LocalAddr().(*net.TCPAddr).AddrPort()
	s.setBalancer(func([]byte) {})
	stray := netip.AddrPortFrom(hopClient.v4, 1111)
	summed := func(encap Encap, client netip.AddrPort, hops ...netip.Addr) []byte {
		client = netip.AddrPortFrom(client.Addr().Unmap(), client.Port())
		packet := flowPacket(TCP, client, netip.AddrPortFrom(hopVIP.in(client.Addr().Is6()), 80), make([]byte, 10))
		if ack, held := acks.Load(client.Port()); held {
			binary.BigEndian.PutUint32(packet[len(packet)-22:], ack.(uint32))
		}
		return tunnelFrame(encap, netip.AddrPortFrom(hopNear.v4, 50000), packet, append([]netip.Addr{s.b.address.v4}, hops...)...)
	}
	// frame has no outer checksum, as balancers send it.
	frame := func(encap Encap, client netip.AddrPort, hops ...netip.Addr) []byte {
		f := summed(encap, client, hops...)
		clear(f[gueOffset-2 : gueOffset])
		return f
	}
	empty, err := cilium.NewProgram(&cilium.ProgramSpec{Type: cilium.SchedCLS, Instructions: asm.Instructions{asm.Mov.Imm(asm.R0, -1), asm.Return()}})
	labtest.Must(b, err)
	defer empty.Close()

	// Each further driver runs in b's namespace, and so sees its sockets.
	listed := func(tables ...bucket) *cilium.Program {
		driver := &hopBackend{Namespace: s.b.Namespace, cfg: RedirectorConfig{Interfaces: s.b.cfg.Interfaces, StateDir: b.TempDir()}}
		driver.restart(b)
		b.Cleanup(func() { labtest.Must(b, driver.redirector.Close()) })
		labtest.Must(b, driver.redirector.Apply(b.Context(), listState(tunnelKind{}, s.b, tables...)), driver.redirector.Trust(time.Hour))
		return driver.redirector.running.program
	}
	eight := bucket{s.b, s.a, s.c}
	for i := range 5 {
		eight = append(eight, absentBackend(i))
	}
	alone, two, long := listed(bucket{s.b}), listed(bucket{s.b, s.a}), listed(eight, eight[2:5], eight[4:])
	asked := frame(GUE, stray)
	asked[gueOffset+6] = byte(modelAsk)

	slots, other := s.b.redirector.running.program, s.a.address.v4
	released := releasedRedirector(b, s.b, hopState(FOU, s.b.address.v4, s.b.address.v4, other))
	type timed struct {
		name    string
		program *cilium.Program
		frame   []byte
		action  tcAction
		// peer names the case of two slots that is the release's way to do the same.
		peer string
	}
	cases := []timed{
		{"not-a-tunnel", slots, fromRouter(flowPacket(TCP, stray, netip.AddrPortFrom(s.b.address.v4, 22), nil)), tcContinue, "not-a-tunnel"},
		{"one-backend", slots, frame(GUE, held4), tcContinue, "one-backend"},
		{"one-backend-6in4", slots, frame(GUE, held6), tcContinue, "one-backend-6in4"},
		{"socket-gue", slots, frame(GUE, held4, other), tcContinue, "socket-gue"},
		{"socket-fou", slots, frame(FOU, held4), tcContinue, "socket-fou"},
		{"socket-outer-checksum", slots, summed(GUE, held4, other), tcContinue, "socket-outer-checksum"},
		{"socket-6in4", slots, frame(GUE, held6, other), tcContinue, "socket-6in4"},
		{"floor-one-backend", helpersAlone(b, 36, false), frame(GUE, held4), tcContinue, "one-backend"},
		{"floor-socket-gue", helpersAlone(b, 40, true), frame(GUE, held4, other), tcContinue, "socket-gue"},
		{"second-hop-gue", slots, frame(GUE, stray, other), tcRedirect, "second-hop-gue"},
		{"second-hop-fou", slots, frame(FOU, stray), tcRedirect, "second-hop-fou"},
		{"list-no-holder", alone, frame(GUE, held4), tcContinue, "one-backend"},
		{"list-socket", two, frame(GUE, held4), tcContinue, "socket-gue"},
		{"list-socket-fou", two, frame(FOU, held4), tcContinue, "socket-fou"},
		{"list-passed-on", two, frame(GUE, stray), tcRedirect, "second-hop-gue"},
		{"list-passed-on-fou", two, frame(FOU, stray), tcRedirect, "second-hop-fou"},
		{"list-sent-back", two, asked, tcRedirect, "second-hop-gue"},
		{"long-list-socket", long, frame(GUE, held4), tcContinue, "socket-gue"},
		{"long-list-passed-on", long, frame(GUE, stray), tcRedirect, "second-hop-gue"},
	}
	all := append(slices.Clone(cases), timed{"empty", empty, frame(GUE, held4), tcContinue, ""})
	for _, c := range cases {
		if c.program == slots {
			all = append(all, timed{"released/" + c.name, released, c.frame, c.action, ""})
		}
	}
	times := map[string][]time.Duration{}
	eth0, err := s.b.Link("eth0")
	labtest.Must(b, err)
	context, before := &skbContext{Ifindex: uint32(eth0.Attrs().Index)}, s.b.stats(b)
	labtest.Must(b, s.b.Do(func() error {
		// The cases take turns in blocks, so that the machine's drift affects all alike.
		for i := range rounds * len(all) {
			c := &all[i/1000%len(all)]
			action, took, err := timeOnce(c.program, c.frame, context)
			if err != nil {
				return err
			}
			if action != c.action {
				return fmt.Errorf("%s: action %d, want %d", c.name, action, c.action)
			}
			times[c.name] = append(times[c.name], took)
		}
		return nil
	}))
	if after := s.b.stats(b); after.Services["web"].Packets-before.Services["web"].Packets < 5*rounds || after.SecondHops["web"] != 2*rounds {
		b.Fatalf("the program did not count every packet: %+v", after)
	}

	// The clock may tick only every 10 ns, which a mean gets round and a percentile does not.
	fastest := func(name string) float64 {
		var sum time.Duration
		for _, took := range slices.Sorted(slices.Values(times[name]))[:rounds/10] {
			sum += took
		}
		return float64(sum) / (rounds / 10)
	}
	cost := func(name string) float64 { return fastest(name) - fastest("empty") }
	for _, c := range cases {
		b.Run(c.name, func(b *testing.B) {
			b.ReportMetric(0, "ns/op")
			b.ReportMetric(cost(c.name), "ns/packet")
			b.ReportMetric(cost("released/"+c.peer), "released-ns/packet")
			b.ReportMetric(cost(c.name)/cost("released/"+c.peer), "x-released")
		})
	}
}
