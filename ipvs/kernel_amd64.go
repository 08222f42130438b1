package ipvs

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"math"
	"net/netip"
	"os"
	"os/exec"
	"runtime"
	"slices"
	"time"

	"github.com/mqliang/libipvs"
	"github.com/vishvananda/netns"
	"golang.org/x/sys/unix"
)

const (
	scheduler = "mh"
	// flagHashPort is what ipvsadm calls mh-port.
	flagHashPort = libipvs.IP_VS_SVC_F_SCHED2
	knownFlags   = flagHashPort | libipvs.IP_VS_SVC_F_ONEPACKET | libipvs.IP_VS_SVC_F_HASHED

	modprobeTimeout = 30 * time.Second
)

type netlinkKernel struct {
	namespace netns.NsHandle
	// handle is nil after it has stopped answering. Every change follows a list, which replaces it.
	handle libipvs.IPVSHandle
}

func openKernel() (kernel, error) {
	if err := loadScheduler(); err != nil {
		return nil, fmt.Errorf("%w: the kernel has no IPVS with the mh scheduler (%w); run \"modprobe ip_vs_mh\" on the host, "+
			"or use a kernel with CONFIG_IP_VS_MH", errors.ErrUnsupported, err)
	}
	namespace, err := netns.Get()
	if err != nil {
		return nil, fmt.Errorf("open IPVS: %w", err)
	}
	k := &netlinkKernel{namespace: namespace}
	if err := persist(k.open); err != nil {
		return nil, errors.Join(fmt.Errorf("open IPVS, which needs CAP_NET_ADMIN: %w", err), namespace.Close())
	}
	return k, nil
}

func (k *netlinkKernel) open() error {
	if k.handle != nil {
		return nil
	}
	handle, err := openHandle(k.namespace)
	if err == nil {
		k.handle = handle
	}
	return err
}

func loadScheduler() error {
	if _, err := os.Stat("/sys/module/ip_vs_mh"); err == nil {
		return nil
	}
	ctx, cancel := context.WithTimeout(context.Background(), modprobeTimeout)
	defer cancel()
	out, err := exec.CommandContext(ctx, "modprobe", "ip_vs_mh").CombinedOutput()
	if err == nil {
		return nil
	}
	// A built-in scheduler is not in /sys/module, and a container may have no modprobe to vouch for it.
	if symbols, _ := os.ReadFile("/proc/kallsyms"); bytes.Contains(symbols, []byte(" ip_vs_mh_schedule")) {
		return nil
	}
	if len(out) > 0 {
		return errors.New(string(bytes.TrimSpace(out)))
	}
	return err
}

func (k *netlinkKernel) list(ctx context.Context) (own []ServiceStats, foreign []Foreign, err error) {
	err = persist(func() error {
		if err := k.open(); err != nil {
			return err
		}
		own, foreign, err = dump(ctx, k.handle)
		if errors.Is(err, errNoAnswer) {
			k.handle = nil
		}
		return err
	})
	return own, foreign, err
}

func dump(ctx context.Context, handle libipvs.IPVSHandle) (own []ServiceStats, foreign []Foreign, err error) {
	services, err := bounded(handle.ListServices)
	if err != nil {
		return nil, nil, err
	}
	for _, s := range services {
		if !owned(s.FWMark) {
			foreign = append(foreign, decodeForeign(s))
			continue
		}
		if err := ctx.Err(); err != nil {
			return nil, nil, err
		}
		destinations, err := bounded(func() ([]*libipvs.Destination, error) { return handle.ListDestinations(s) })
		if err != nil {
			return nil, nil, err
		}
		own = append(own, decodeService(s, destinations))
	}
	if _, err := bounded(handle.GetInfo); err != nil {
		return nil, nil, err
	}
	slices.SortFunc(own, func(a, b ServiceStats) int { return cmp.Compare(a.Mark, b.Mark) })
	return own, foreign, nil
}

func decodeForeign(s *libipvs.Service) Foreign {
	if s.FWMark != 0 {
		return Foreign{Mark: s.FWMark}
	}
	address, _ := netip.AddrFromSlice(s.Address)
	return Foreign{Address: netip.AddrPortFrom(address, s.Port), Protocol: s.Protocol.String()}
}

func decodeService(s *libipvs.Service, destinations []*libipvs.Destination) ServiceStats {
	stats := ServiceStats{
		Service: Service{
			Mark:      s.FWMark,
			IPv6:      s.AddressFamily == unix.AF_INET6,
			HashPort:  s.Flags.Flags&flagHashPort != 0,
			OnePacket: s.Flags.Flags&libipvs.IP_VS_SVC_F_ONEPACKET != 0,
			Altered:   s.SchedName != scheduler || s.Flags.Flags&^knownFlags != 0,
		},
		Counters: make(map[netip.Addr]Counters, len(destinations)),
	}
	// A dump lists the newest first.
	for _, d := range slices.Backward(destinations) {
		if d.Port != 0 || d.FwdMethod != libipvs.IP_VS_CONN_F_DROUTE || d.UThresh != 0 {
			stats.Altered = true
		}
		if d.Port != 0 {
			continue
		}
		address, _ := netip.AddrFromSlice(d.Address)
		stats.Destinations = append(stats.Destinations, Destination{address, d.Weight})
		stats.Counters[address] = Counters{
			Packets: uint64(d.Stats.PacketsIn), Bytes: d.Stats.BytesIn, Active: d.ActiveConns, Inactive: d.InactConns,
		}
	}
	return stats
}

func (k *netlinkKernel) do(c change) error {
	s := encodeService(c.service)
	d := &libipvs.Destination{
		AddressFamily: family(c.destination.Address.Is6()),
		Address:       c.destination.Address.AsSlice(),
		FwdMethod:     libipvs.IP_VS_CONN_F_DROUTE,
		Weight:        c.destination.Weight,
	}
	switch c.verb {
	case addService:
		s.SchedName = "none"
		return k.handle.NewService(s)
	case startService:
		return k.handle.UpdateService(s)
	case deleteService:
		return k.handle.DelService(s)
	case addDestination:
		return k.handle.NewDestination(s, d)
	default:
		return k.handle.DelDestination(s, d)
	}
}

func encodeService(s *Service) *libipvs.Service {
	out := &libipvs.Service{
		FWMark:        s.Mark,
		AddressFamily: family(s.IPv6),
		SchedName:     scheduler,
		// The kernel ignores flags outside the mask.
		Flags:   libipvs.Flags{Mask: math.MaxUint32},
		Netmask: math.MaxUint32,
	}
	if s.IPv6 {
		out.Netmask = 128
	}
	if s.HashPort {
		out.Flags.Flags |= flagHashPort
	}
	if s.OnePacket {
		out.Flags.Flags |= libipvs.IP_VS_SVC_F_ONEPACKET
	}
	return out
}

func family(ipv6 bool) libipvs.AddressFamily {
	if ipv6 {
		return unix.AF_INET6
	}
	return unix.AF_INET
}

// libipvs reads its socket on a goroutine of its own, and has no time-outs. When that goroutine takes the end of a dump
// while the sender is still in the kernel, its next read fails, it exits, and every later request waits for ever. So
// whatever dumps is bounded, ends with a plain request that shows the handle alive, and is repeated on a new handle.
const (
	answerTimeout = 10 * time.Second
	attempts      = 4
)

var errNoAnswer = errors.New("IPVS does not answer")

// bounded abandons a request that takes too long.
func bounded[T any](request func() (T, error)) (value T, err error) {
	type answer struct {
		value T
		err   error
	}
	answered := make(chan answer, 1)
	go func() {
		value, err := request()
		answered <- answer{value, err}
	}()
	select {
	case a := <-answered:
		return a.value, a.err
	case <-time.After(answerTimeout):
		return value, errNoAnswer
	}
}

// persist repeats work for as long as it gets no answer, up to a limit.
func persist(work func() error) (err error) {
	for range attempts {
		err = work()
		if !errors.Is(err, errNoAnswer) {
			break
		}
	}
	return err
}

// openHandle returns a handle in a network namespace, once it has answered.
func openHandle(namespace netns.NsHandle) (libipvs.IPVSHandle, error) {
	return bounded(func() (libipvs.IPVSHandle, error) {
		runtime.LockOSThread()
		here, err := netns.Get()
		if err != nil {
			return nil, err
		}
		defer here.Close()
		// A thread that has changed namespace stays locked, and so ends with the goroutine.
		if here.Equal(namespace) {
			runtime.UnlockOSThread()
		} else if err := netns.Set(namespace); err != nil {
			return nil, err
		}
		handle, err := libipvs.NewIPVSHandle(libipvs.IPVSHandleParams{})
		if err == nil {
			_, err = handle.GetInfo()
		}
		return handle, err
	})
}
