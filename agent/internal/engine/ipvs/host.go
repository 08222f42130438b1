package ipvs

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"slices"

	"github.com/vishvananda/netlink"

	"fairlead/internal/host/rtnl"
)

func ipvsLoaded() bool {
	_, err := os.Stat("/proc/sys/net/ipv4/vs")
	return err == nil
}

// checkHost looks for what the engine needs besides IPVS.
func checkHost() error {
	if _, err := netlink.GenlFamilyGet("fou"); err != nil {
		if err := rtnl.LoadFOU(context.Background()); err != nil {
			return fmt.Errorf("%w: the kernel has no FOU (%w); run \"modprobe fou\" on the host, or use a kernel with "+
				"CONFIG_NET_FOU_IP_TUNNELS", errors.ErrUnsupported, err)
		}
	}
	if !slices.ContainsFunc([]string{"iptables", "iptables-nft", "iptables-legacy"}, installed) {
		return fmt.Errorf("%w: IPVS services need iptables, which is not in PATH; install it", errors.ErrUnsupported)
	}
	return nil
}

func installed(program string) bool {
	_, err := exec.LookPath(program)
	return err == nil
}
