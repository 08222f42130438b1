package ipvsengine

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"slices"

	"github.com/vishvananda/netlink"

	"fairlead/internal/rtnl"
	"fairlead/internal/sysctl"
)

// ipvsSettings hold for the whole network namespace.
func ipvsSettings() []sysctl.Setting {
	return []sysctl.Setting{
		// Take over a connection whose SYN went to another balancer.
		sysctl.Exactly("net/ipv4/vs/sloppy_tcp", 1),
		// Likewise for an ICMP error, which ECMP hashes by the router that sent it.
		sysctl.Exactly("net/ipv4/vs/schedule_icmp", 1),
		// Move the flows of a deleted backend, instead of dropping them until their entries time out.
		sysctl.Exactly("net/ipv4/vs/expire_nodest_conn", 1),
		// Replies bypass IPVS, so entries end in FIN_WAIT. A SYN from the same port must not follow such an entry.
		sysctl.AtLeast("net/ipv4/vs/conn_reuse_mode", 2),
		// Answer a packet that is too big for the tunnel, instead of fragmenting it in spite of DF.
		sysctl.Exactly("net/ipv4/vs/pmtu_disc", 1),
	}
}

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
