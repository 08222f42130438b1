package hook

import (
	"errors"
	"fmt"
	"hash/crc32"
	"strings"

	cilium "github.com/cilium/ebpf"
	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"fairlead/internal/host/rtnl"
)

const (
	// madeQdisc ends the name of a filter for which we added the qdisc, so that we remove no qdisc of anyone else's.
	madeQdisc = "+qdisc"
	// lastPriority bounds the search for a priority that no filter of another kind has.
	lastPriority = 64
)

// Ingress attaches one owner's program to links as a TC filter. The link holds a filter, so unlike a TCX link it
// outlives the process without a BPF file system, and Linux 6.1 has it.
type Ingress struct {
	netlink *netlink.Handle
	name    string
	// ownQdisc holds the indexes of the links whose qdisc we added, since madeQdisc goes with a deleted filter.
	ownQdisc map[int]bool
}

// NewIngress returns the hooks of the handle's network namespace, for the owner of this state directory.
func NewIngress(handle *netlink.Handle, stateDir string) Ingress {
	return Ingress{handle, ProgramName("tc", stateDir), map[int]bool{}}
}

// handle marks the filter as ours, whatever program or name someone has put in it.
func (h Ingress) handle() uint32 { return crc32.ChecksumIEEE([]byte(h.name)) | 1<<30 }

// Find returns our filter on the link, or nil.
func (h Ingress) Find(link netlink.Link) (*netlink.BpfFilter, error) {
	filters, err := rtnl.Dump(func() ([]netlink.Filter, error) { return h.netlink.FilterList(link, netlink.HANDLE_MIN_INGRESS) })
	if err != nil {
		return nil, fmt.Errorf("list TC filters: %w", err)
	}
	for _, filter := range filters {
		if f, ok := filter.(*netlink.BpfFilter); ok && f.Handle == h.handle() {
			return f, nil
		}
	}
	return nil, nil
}

// Ensure makes the link run the program, in one step if it ran another of ours, and reports whether that took a change.
func (h Ingress) Ensure(link netlink.Link, program *cilium.Program, id cilium.ProgramID) (changed bool, err error) {
	index := link.Attrs().Index
	have, err := h.Find(link)
	if have != nil && strings.HasSuffix(have.Name, madeQdisc) {
		h.ownQdisc[index] = true
	}
	if err != nil || (have != nil && have.Id == int(id) && have.DirectAction) {
		return false, err
	}
	if have == nil {
		// A clsact or ingress qdisc that is there already will do.
		if err := h.netlink.QdiscAdd(clsact(link)); err == nil {
			h.ownQdisc[index] = true
		} else if !errors.Is(err, unix.EEXIST) {
			return false, fmt.Errorf("add a clsact qdisc, which needs CONFIG_NET_SCH_INGRESS: %w", err)
		}
	}
	want := &netlink.BpfFilter{
		FilterAttrs: netlink.FilterAttrs{
			LinkIndex: index, Parent: netlink.HANDLE_MIN_INGRESS, Handle: h.handle(), Protocol: unix.ETH_P_ALL,
		},
		Fd: program.FD(), Name: h.name, DirectAction: true,
	}
	if h.ownQdisc[index] {
		want.Name += madeQdisc
	}
	if have != nil {
		want.Priority, want.Protocol = have.Priority, have.Protocol
		if err := h.netlink.FilterReplace(want); err != nil {
			return false, fmt.Errorf("replace the TC filter: %w", err)
		}
		return true, nil
	}

	// Go as early as possible, since a filter that accepts a packet hides it from the rest. The kernel refuses a
	// priority that has filters of another kind, and among BPF filters puts the newest first.
	for want.Priority = 1; want.Priority <= lastPriority; want.Priority++ {
		err = h.netlink.FilterAdd(want)
		if !errors.Is(err, unix.EINVAL) {
			break
		}
	}
	if err != nil {
		return false, fmt.Errorf("add a TC filter, which needs CONFIG_NET_CLS_BPF: %w", err)
	}
	return true, nil
}

func clsact(link netlink.Link) netlink.Qdisc {
	return &netlink.Clsact{QdiscAttrs: netlink.QdiscAttrs{
		LinkIndex: link.Attrs().Index, Handle: netlink.MakeHandle(0xffff, 0), Parent: netlink.HANDLE_CLSACT,
	}}
}

// Detach removes our filter from all links but those to keep. It returns the links whose qdisc we had added.
func (h Ingress) Detach(keep []netlink.Link) (withQdisc []netlink.Link, err error) {
	links, err := otherLinks(h.netlink, keep)
	errs := []error{err}
	for _, link := range links {
		filter, err := h.Find(link)
		if filter != nil {
			err = h.netlink.FilterDel(&netlink.GenericFilter{FilterAttrs: filter.FilterAttrs, FilterType: filter.Type()})
			if err == nil && strings.HasSuffix(filter.Name, madeQdisc) {
				withQdisc = append(withQdisc, link)
			}
		}
		if err != nil && !errors.Is(err, unix.ENODEV) {
			errs = append(errs, fmt.Errorf("detach the redirector from %s: %w", link.Attrs().Name, err))
		}
	}
	return withQdisc, errors.Join(errs...)
}

// Remove detaches our filter from all links, with the qdiscs that we added and that nobody else has come to use.
func (h Ingress) Remove() error {
	links, err := h.Detach(nil)
	errs := []error{err}
	for _, link := range links {
		used, err := hasFilters(link)
		if err == nil && !used {
			err = h.netlink.QdiscDel(clsact(link))
		}
		if err != nil {
			errs = append(errs, fmt.Errorf("remove the clsact qdisc of %s: %w", link.Attrs().Name, err))
		}
	}
	return errors.Join(errs...)
}

// hasFilters asks the kernel itself, because the netlink library leaves out filters of kinds that it does not know.
func hasFilters(link netlink.Link) (bool, error) {
	for _, parent := range []uint32{netlink.HANDLE_MIN_INGRESS, netlink.HANDLE_MIN_EGRESS} {
		request := nl.NewNetlinkRequest(unix.RTM_GETTFILTER, unix.NLM_F_DUMP)
		request.AddData(&nl.TcMsg{Ifindex: int32(link.Attrs().Index), Parent: parent})
		filters, err := request.Execute(unix.NETLINK_ROUTE, unix.RTM_NEWTFILTER)
		if err != nil || len(filters) > 0 {
			return true, err
		}
	}
	return false, nil
}
