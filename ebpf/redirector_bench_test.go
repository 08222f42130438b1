package ebpf

import (
	"encoding/binary"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"testing"
	"time"
	"unsafe"

	cilium "github.com/cilium/ebpf"
	"github.com/cilium/ebpf/asm"
	"golang.org/x/sys/unix"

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

// BenchmarkRedirector reports the cost of a packet, as docs/redirector.md describes.
func BenchmarkRedirector(b *testing.B) {
	const rounds, gueOffset = 100_000, 14 + 20 + 8
	s := newHopSite(b)
	serveWeb(b, s.b)
	s.steer(b, tunnelKind{}, s.b, s.a)
	held4 := s.connect(b, false, s.b).LocalAddr().(*net.TCPAddr).AddrPort()
	held6 := s.connect(b, true, s.b).LocalAddr().(*net.TCPAddr).AddrPort()
	s.setBalancer(func([]byte) {})
	stray := netip.AddrPortFrom(hopClient.v4, 1111)
	frame := func(encap Encap, client netip.AddrPort, hops ...netip.Addr) []byte {
		client = netip.AddrPortFrom(client.Addr().Unmap(), client.Port())
		packet := flowPacket(TCP, client, netip.AddrPortFrom(hopVIP.in(client.Addr().Is6()), 80), make([]byte, 10))
		return tunnelFrame(encap, netip.AddrPortFrom(hopNear.v4, 50000), packet, append([]netip.Addr{s.b.address.v4}, hops...)...)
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

	program, other := s.b.redirector.running.program, s.a.address.v4
	cases := []struct {
		name    string
		program *cilium.Program
		frame   []byte
		action  tcAction
		times   []time.Duration
	}{
		{"empty", empty, frame(GUE, held4), tcContinue, nil},
		{"one-backend", program, frame(GUE, held4), tcContinue, nil},
		{"not-a-tunnel", program, fromRouter(flowPacket(TCP, stray, netip.AddrPortFrom(s.b.address.v4, 22), nil)), tcContinue, nil},
		{"one-backend-6in4", program, frame(GUE, held6), tcContinue, nil},
		{"socket-gue", program, frame(GUE, held4, other), tcContinue, nil},
		{"socket-fou", program, frame(FOU, held4), tcContinue, nil},
		{"second-hop-gue", program, frame(GUE, stray, other), tcRedirect, nil},
		{"second-hop-fou", program, frame(FOU, stray), tcRedirect, nil},
		{"list-no-holder", alone, frame(GUE, held4), tcContinue, nil},
		{"list-socket", two, frame(GUE, held4), tcContinue, nil},
		{"list-passed-on", two, frame(GUE, stray), tcRedirect, nil},
		{"list-passed-on-fou", two, frame(FOU, stray), tcRedirect, nil},
		{"list-sent-back", two, asked, tcRedirect, nil},
		{"long-list-socket", long, frame(GUE, held4), tcContinue, nil},
		{"long-list-passed-on", long, frame(GUE, stray), tcRedirect, nil},
	}
	eth0, err := s.b.Link("eth0")
	labtest.Must(b, err)
	context, before := &skbContext{Ifindex: uint32(eth0.Attrs().Index)}, s.b.stats(b)
	labtest.Must(b, s.b.Do(func() error {
		// The cases take turns in blocks, so that the machine's drift affects all alike.
		for i := range rounds * len(cases) {
			c := &cases[i/1000%len(cases)]
			action, took, err := timeOnce(c.program, c.frame, context)
			if err != nil {
				return err
			}
			if action != c.action {
				return fmt.Errorf("%s: action %d, want %d", c.name, action, c.action)
			}
			c.times = append(c.times, took)
		}
		return nil
	}))
	if after := s.b.stats(b); after.Services["web"].Packets-before.Services["web"].Packets < 4*rounds || after.SecondHops["web"] != 2*rounds {
		b.Fatalf("the program did not count every packet: %+v", after)
	}

	percentile := func(times []time.Duration) time.Duration { return slices.Sorted(slices.Values(times))[rounds/20] }
	cost := func(i int) float64 { return float64(percentile(cases[i].times) - percentile(cases[0].times)) }
	for i := 1; i < len(cases); i++ {
		b.Run(cases[i].name, func(b *testing.B) {
			b.ReportMetric(0, "ns/op")
			b.ReportMetric(cost(i), "ns/packet")
			b.ReportMetric(cost(i)/cost(1), "x-"+cases[1].name)
		})
	}
}
