package ebpf

import (
	"encoding/binary"
	"errors"
	"slices"
	"testing"
	"time"
	"unsafe"

	cilium "github.com/cilium/ebpf"
	"github.com/cilium/ebpf/asm"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"fairlead/internal/lab/labtest"
)

const (
	vethRounds = 2000
	// A batch fits the ring of a veth device. A round is short enough that most are not interrupted.
	vethBatch, vethBatches = 64, 4
)

// vethPath sends frames from a router's packet socket through a veth pair into a program, and counts those that come
// back longer. The sending CPU does all of it.
type vethPath struct {
	name    string
	socket  int
	arrived *cilium.Map
	flow    uint32
	// rates are in packets a second, one for each round.
	rates []float64
}

func newVethPath(b *testing.B, c costCase, frameSize int) *vethPath {
	p, r := &vethPath{name: c.name}, newBareRig(b, 1500)
	var err error
	p.arrived, err = cilium.NewMap(&cilium.MapSpec{Type: cilium.Array, KeySize: 4, ValueSize: 8, MaxEntries: 1})
	labtest.Must(b, err)
	b.Cleanup(func() { _ = p.arrived.Close() })
	sink := newXDPProgram(b,
		asm.LoadMem(asm.R2, asm.R1, 0, asm.Word),
		asm.LoadMem(asm.R3, asm.R1, 4, asm.Word),
		asm.Add.Imm(asm.R2, int32(frameSize)),
		asm.JGE.Reg(asm.R2, asm.R3, "drop"),
		asm.LoadMapValue(asm.R1, p.arrived.FD(), 0),
		asm.LoadMem(asm.R2, asm.R1, 0, asm.DWord),
		asm.Add.Imm(asm.R2, 1),
		asm.StoreMem(asm.R1, 0, asm.R2, asm.DWord),
		asm.Mov.Imm(asm.R0, int32(actionDrop)).WithSymbol("drop"),
		asm.Return(),
	)
	labtest.Must(b,
		// The two ends' own packets would be counted.
		r.host.Sysctl("net/ipv6/conf/eth0/disable_ipv6", "1"), r.router.Sysctl("net/ipv6/conf/eth0/disable_ipv6", "1"),
		r.host.Do(func() error { return netlink.LinkSetXdpFd(r.link(r.host, "eth0"), c.program.FD()) }),
		r.router.Do(func() (err error) {
			link := r.link(r.router, "eth0")
			if p.socket, err = unix.Socket(unix.AF_PACKET, unix.SOCK_RAW|unix.SOCK_CLOEXEC, 0); err != nil {
				return err
			}
			b.Cleanup(func() { _ = unix.Close(p.socket) })
			return errors.Join(netlink.LinkSetXdpFd(link, sink.FD()), unix.Bind(p.socket, &unix.SockaddrLinklayer{Ifindex: link.Attrs().Index}),
				unix.SetsockoptInt(p.socket, unix.SOL_PACKET, unix.PACKET_QDISC_BYPASS, 1))
		}),
	)
	return p
}

func (p *vethPath) count(b *testing.B) (n uint64) {
	labtest.Must(b, p.arrived.Lookup(uint32(0), &n))
	return n
}

// round sends each packet from another of a million clients, and fails unless all come back.
func (p *vethPath) round(b *testing.B, frame []byte) {
	var messages [vethBatch]struct {
		unix.Msghdr
		sent uint32
	}
	frames := make([][]byte, vethBatch)
	for i := range frames {
		frames[i] = slices.Clone(frame)
		messages[i].Iov, messages[i].Iovlen = &unix.Iovec{Base: &frames[i][0], Len: uint64(len(frame))}, 1
	}
	want, start := p.count(b)+vethBatch*vethBatches, time.Now()
	for range vethBatches {
		for _, frame := range frames {
			p.flow++
			binary.BigEndian.PutUint32(frame[26:], 64<<24|p.flow*2654435761%(1<<20))
		}
		if n, _, errno := unix.Syscall6(unix.SYS_SENDMMSG, uintptr(p.socket), uintptr(unsafe.Pointer(&messages)), vethBatch, 0, 0, 0); n != vethBatch {
			b.Fatalf("%s: sent %d of a batch: %v", p.name, int(n), errno)
		}
	}
	labtest.Eventually(b, p.name+" to return every packet", func() bool { return p.count(b) == want })
	p.rates = append(p.rates, vethBatch*vethBatches/time.Since(start).Seconds())
}

// rate is the 95th percentile, for the reason that a costMeter takes the fifth.
func (p *vethPath) rate() float64 {
	slices.Sort(p.rates)
	return p.rates[len(p.rates)*19/20]
}

// BenchmarkVeth reports how many packets a second one CPU can make, send through a veth pair, balance and take back.
func BenchmarkVeth(b *testing.B) {
	labtest.NeedRoot(b)
	traffic := costTraffic{vip: rigVIP4, flows: 1 << 20}
	_, frame := traffic.plan()
	var paths []*vethPath
	for _, c := range append([]costCase{
		{name: "floor", program: newCostMeter(b, costCase{traffic: traffic}).program},
		balancerCase(b, "maglev", rigState(benchService(Maglev)), traffic),
		balancerCase(b, "adaptive", rigState(benchService(Adaptive)), traffic),
	}, peerCases(b, false)...) {
		if c.action != actionPass {
			paths = append(paths, newVethPath(b, c, len(frame)))
		}
	}
	for range vethRounds {
		for _, p := range paths {
			p.round(b, frame)
		}
	}
	for _, p := range paths {
		b.Run(p.name, func(b *testing.B) {
			b.ReportMetric(0, "ns/op")
			b.ReportMetric(p.rate()/1e6, "Mpps")
			b.ReportMetric(p.rate()/paths[0].rate(), "x-floor")
		})
	}
}
