package ebpf

import (
	"errors"
	"fmt"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"fairlead/ebpf/internal/hook"
)

// Remove detaches, from every interface of the calling thread's network
// namespace, the programs that drivers with this StateDir attached.
func Remove(stateDir string) error {
	handle, err := netlink.NewHandle(unix.NETLINK_ROUTE)
	if err != nil {
		return fmt.Errorf("open netlink: %w", err)
	}
	defer handle.Close()
	xdp, err := hook.NewXDP(stateDir)
	if err == nil {
		defer xdp.Close()
		_, err = xdp.Detach(handle, nil)
	}
	return errors.Join(err, hook.NewIngress(handle, stateDir).Remove())
}
