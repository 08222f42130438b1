package ebpf

import (
	"cmp"
	"errors"
	"fmt"
	"slices"

	cilium "github.com/cilium/ebpf"
	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
	"github.com/vishvananda/netns"
	"golang.org/x/sys/unix"
)

// hook is what an interface's XDP hook holds. It is zero when that is nothing.
type hook struct {
	mode    Mode
	program cilium.ProgramID
}

func hookOf(link netlink.Link) hook {
	xdp := link.Attrs().Xdp
	if xdp == nil || !xdp.Attached {
		return hook{}
	}
	if xdp.AttachMode == nl.XDP_ATTACHED_SKB {
		return hook{ModeGeneric, cilium.ProgramID(xdp.ProgId)}
	}
	return hook{ModeNative, cilium.ProgramID(xdp.ProgId)}
}

// attacher puts one owner's programs on XDP hooks. It does so by netlink, where the interface holds the program; a
// BPF link would end with the process unless it was pinned.
type attacher struct {
	name   string
	socket *nl.SocketHandle
}

func newAttacher(stateDir string) (*attacher, error) {
	socket, err := nl.GetNetlinkSocketAt(netns.None(), netns.None(), unix.NETLINK_ROUTE)
	if err != nil {
		return nil, fmt.Errorf("open netlink: %w", err)
	}
	// Drivers say in words why they refuse a program.
	if err := socket.SetExtAck(true); err != nil {
		socket.Close()
		return nil, fmt.Errorf("open netlink: %w", err)
	}
	return &attacher{ownedName("xdp", stateDir), &nl.SocketHandle{Socket: socket}}, nil
}

func (a *attacher) close() { a.socket.Close() }

type foreignError struct {
	link, program string
}

func (e *foreignError) Error() string {
	return fmt.Sprintf("interface %s runs XDP program %s, which is not ours; remove it, or chain it", e.link, e.program)
}

// occupant returns our program on an interface, nil if there is none, or a *foreignError.
func (a *attacher) occupant(link netlink.Link) (*cilium.Program, error) {
	h, name := hookOf(link), link.Attrs().Name
	if h.mode == "" {
		return nil, nil
	}
	if h.program == 0 {
		return nil, &foreignError{name, "in several modes"}
	}
	program, err := cilium.NewProgramFromID(h.program)
	if err != nil {
		return nil, fmt.Errorf("interface %s: open XDP program %d: %w", name, h.program, err)
	}
	info, err := program.Info()
	if err == nil && info.Name != a.name {
		err = &foreignError{name, fmt.Sprintf("%q (id %d)", info.Name, h.program)}
	}
	if err != nil {
		return nil, errors.Join(err, program.Close())
	}
	return program, nil
}

// checkFree returns a *foreignError if another's program is on one of the interfaces.
func (a *attacher) checkFree(interfaces []netlink.Link) error {
	for _, link := range interfaces {
		program, err := a.occupant(link)
		if err = errors.Join(err, program.Close()); err != nil {
			return err
		}
	}
	return nil
}

// swap replaces old with program in one step, and fails if the hook holds something else. Either may be nil.
func (a *attacher) swap(link netlink.Link, mode Mode, old, program *cilium.Program) error {
	fd := func(p *cilium.Program) []byte {
		if p == nil {
			return encode(int32(-1))
		}
		return encode(int32(p.FD()))
	}
	flags := uint32(unix.XDP_FLAGS_REPLACE | unix.XDP_FLAGS_DRV_MODE)
	if mode == ModeGeneric {
		flags = unix.XDP_FLAGS_REPLACE | unix.XDP_FLAGS_SKB_MODE
	}
	request := nl.NewNetlinkRequest(unix.RTM_SETLINK, unix.NLM_F_ACK)
	request.Sockets = map[int]*nl.SocketHandle{unix.NETLINK_ROUTE: a.socket}
	message := nl.NewIfInfomsg(unix.AF_UNSPEC)
	message.Index = int32(link.Attrs().Index)
	xdp := nl.NewRtAttr(unix.IFLA_XDP|unix.NLA_F_NESTED, nil)
	xdp.AddRtAttr(unix.IFLA_XDP_FD, fd(program))
	xdp.AddRtAttr(unix.IFLA_XDP_EXPECTED_FD, fd(old))
	xdp.AddRtAttr(unix.IFLA_XDP_FLAGS, encode(flags))
	request.AddData(message)
	request.AddData(xdp)
	if _, err := request.Execute(unix.NETLINK_ROUTE, 0); err != nil {
		return fmt.Errorf("interface %s: set %s XDP: %w", link.Attrs().Name, mode, err)
	}
	return nil
}

// attach puts program on all the interfaces, or leaves them all as they were. They share a mode, since a native
// program cannot send frames by an interface that has none. fallback says why ModeAuto came to ModeGeneric.
func (a *attacher) attach(interfaces []netlink.Link, mode Mode, program *cilium.Program) (fallback string, err error) {
	olds := make([]*cilium.Program, len(interfaces))
	for i, link := range interfaces {
		if olds[i], err = a.occupant(link); err != nil {
			return "", err
		}
		defer olds[i].Close()
	}
	if mode != ModeAuto {
		return "", a.attachAll(interfaces, olds, mode, program)
	}
	// The kernel changes modes only by way of an empty hook, so one that works is kept.
	if i := slices.IndexFunc(interfaces, func(l netlink.Link) bool { return hookOf(l).mode == ModeGeneric }); i >= 0 {
		fallback = fmt.Sprintf("interface %s already ran it so; set the mode to native to try that again", interfaces[i].Attrs().Name)
		return fallback, a.attachAll(interfaces, olds, ModeGeneric, program)
	}
	err = a.attachAll(interfaces, olds, ModeNative, program)
	if err == nil || !slices.Contains(olds, nil) {
		return "", err
	}
	return err.Error(), a.attachAll(interfaces, olds, ModeGeneric, program)
}

func (a *attacher) attachAll(interfaces []netlink.Link, olds []*cilium.Program, mode Mode, program *cilium.Program) error {
	for i, link := range interfaces {
		if err := a.move(link, cmp.Or(hookOf(link).mode, mode), olds[i], mode, program); err != nil {
			for j, link := range interfaces[:i] {
				err = errors.Join(err, a.move(link, mode, program, cmp.Or(hookOf(link).mode, mode), olds[j]))
			}
			return err
		}
	}
	return nil
}

// move is swap between modes that may differ.
func (a *attacher) move(link netlink.Link, from Mode, old *cilium.Program, to Mode, program *cilium.Program) error {
	if from == to {
		return a.swap(link, to, old, program)
	}
	if err := a.swap(link, from, old, nil); err != nil {
		return err
	}
	if err := a.swap(link, to, nil, program); err != nil {
		return errors.Join(err, a.swap(link, from, nil, old))
	}
	return nil
}

// detach removes our program from every interface but those in keep, and returns how many had it.
func (a *attacher) detach(l *links, keep []netlink.Link) (removed int, err error) {
	for _, link := range l.all {
		if slices.Contains(keep, link) {
			continue
		}
		program, problem := a.occupant(link)
		if program != nil {
			if problem = errors.Join(a.swap(link, hookOf(link).mode, program, nil), program.Close()); problem == nil {
				removed++
			}
		}
		if _, foreign := errors.AsType[*foreignError](problem); !foreign {
			err = errors.Join(err, problem)
		}
	}
	return removed, err
}
