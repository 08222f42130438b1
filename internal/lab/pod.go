package lab

import (
	"errors"
	"fmt"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"slices"

	"fairlead/internal/lab/netns"
)

// PodNetworks hold the addresses of all pods.
const PodNetworks = "10.244.0.0/16,fd00:244::/32"

// Pod is a namespace that a host routes to, with a Server of the pod's name.
type Pod struct {
	Name       string
	Node       *Host
	IPv4, IPv6 netip.Addr
}

// AddPod makes a pod that the whole site can reach. Its name has at most 15 bytes, since its device on the host has it too.
func (h *Host) AddPod(name string) (*Pod, error) {
	l := h.lab
	h.pods++
	node := slices.Index(l.Hosts, h)
	link := newSubnet("", fmt.Sprintf("10.244.%d.%d/30", node, 4*h.pods), fmt.Sprintf("fd00:244:%x:%x::/64", node, h.pods))
	pod := &Pod{Name: name, Node: h}
	pod.IPv4, pod.IPv6 = link.host(2)
	n, err := l.newNamespace()
	if err != nil {
		return nil, err
	}
	server := &Server{name: name, namespace: n}
	l.undo = append(l.undo, server.Stop)
	err = errors.Join(
		h.Sysctl("net/ipv4/ip_forward", "1"), h.Sysctl("net/ipv6/conf/all/forwarding", "1"),
		netns.Veth(h.Namespace, name, n, Device, l.options.ClientMTU),
		link.assign(h.Namespace, name, 1), link.assign(n, Device, 2), n.SetDefaultRoute(link.host(1)),
		l.Router.SetRoute(link.v4, h.IPv4), l.Router.SetRoute(link.v6, h.IPv6),
		server.Start(),
	)
	if err != nil {
		return nil, fmt.Errorf("add pod %s: %w", name, err)
	}
	return pod, nil
}

// Spawn starts a program on the host, which lasts as long as the lab. Logs has its output.
func (h *Host) Spawn(path string, args ...string) error {
	cmd := exec.Command(path, args...)
	cmd.Env = []string{"PATH=" + os.Getenv("PATH"), "XTABLES_LOCKFILE=" + h.StateDir() + ".xtables.lock"}
	_, err := startLogged(h.Namespace, cmd, h.StateDir()+"."+filepath.Base(path)+".log")
	return err
}
