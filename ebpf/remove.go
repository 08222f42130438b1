package ebpf

import (
	"errors"
	"fmt"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

// Remove detaches, from every interface of the calling thread's network
// namespace, the programs that drivers with this StateDir attached.
func Remove(stateDir string) error {
	return errors.Join(removeBalancer(stateDir), removeRedirector(stateDir))
}

func removeBalancer(stateDir string) error {
	handle, err := netlink.NewHandle(unix.NETLINK_ROUTE)
	if err != nil {
		return fmt.Errorf("open netlink: %w", err)
	}
	defer handle.Close()
	links, err := readLinks(handle, nil)
	if err != nil {
		return err
	}
	attacher, err := newAttacher(stateDir)
	if err != nil {
		return err
	}
	defer attacher.close()
	_, err = attacher.detach(links, nil)
	return err
}
