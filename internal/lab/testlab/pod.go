package testlab

import (
	"errors"
	"fmt"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"slices"

	"fairlead/internal/lab"
	"fairlead/internal/lab/netns"
)

// PodNetworks hold the addresses of all pods.
const PodNetworks = "10.244.0.0/16,fd00:244::/32"

// Pod is a namespace that a host routes to, with a Server of the pod's name.
type Pod struct {
	Name       string
	Node       *lab.Host
	IPv4, IPv6 netip.Addr
}

// AddPod makes a pod that the whole site can reach. Its name has at most 15 bytes, since its device on the host has it too.
func AddPod(l *lab.Lab, h *lab.Host, name string) (*Pod, error) {
	n, err := l.NewNamespace()
	if err != nil {
		return nil, err
	}
	if err := netns.Veth(h.Namespace, name, n, lab.Device, l.Options.ClientMTU); err != nil {
		return nil, err
	}
	device, err := h.Link(name)
	if err != nil {
		return nil, err
	}
	// The device's index tells the pods of one node apart.
	node, index := slices.Index(l.Hosts, h), device.Attrs().Index
	v4 := netip.MustParsePrefix(fmt.Sprintf("10.244.%d.%d/30", node, 4*index))
	v6 := netip.MustParsePrefix(fmt.Sprintf("fd00:244:%x:%x::/64", node, index))
	gateway4, gateway6 := next(v4), next(v6)
	pod := &Pod{Name: name, Node: h, IPv4: next(gateway4).Addr(), IPv6: next(gateway6).Addr()}
	err = errors.Join(
		h.Sysctl("net/ipv4/ip_forward", "1"), h.Sysctl("net/ipv6/conf/all/forwarding", "1"),
		h.AddAddress(name, gateway4, gateway6), n.AddAddress(lab.Device, next(gateway4), next(gateway6)),
		n.SetDefaultRoute(gateway4.Addr(), gateway6.Addr()),
		l.Router.SetRoute(v4, h.IPv4), l.Router.SetRoute(v6, h.IPv6),
		l.NewServer(name, n).Start(),
	)
	if err != nil {
		return nil, fmt.Errorf("add pod %s: %w", name, err)
	}
	return pod, nil
}

// next returns the following address on the same link.
func next(p netip.Prefix) netip.Prefix { return netip.PrefixFrom(p.Addr().Next(), p.Bits()) }

// Spawn starts a program on the host, which lasts as long as the lab. Logs has its output.
func Spawn(h *lab.Host, path string, args ...string) error {
	cmd := exec.Command(path, args...)
	cmd.Env = []string{"PATH=" + os.Getenv("PATH"), "XTABLES_LOCKFILE=" + h.StateDir() + ".xtables.lock"}
	_, err := lab.StartLogged(h.Namespace, cmd, h.StateDir()+"."+filepath.Base(path)+".log")
	return err
}
