package netns_test

import (
	"net"
	"net/netip"
	"os"
	"os/exec"
	"strings"
	"testing"

	"fairlead/internal/lab/labtest"
	"fairlead/internal/lab/netns"
)

func TestVethCarriesBothFamiliesAtOnce(t *testing.T) {
	a, b := labtest.Namespace(t), labtest.Namespace(t)
	prefix := netip.MustParsePrefix
	labtest.Must(t,
		netns.Veth(a, "eth0", b, "eth0", 0),
		a.AddAddress("eth0", prefix("10.0.0.1/24"), prefix("fd00::1/64")),
		b.AddAddress("eth0", prefix("10.0.0.2/24"), prefix("fd00::2/64")),
		a.SetDefaultRoute(netip.MustParseAddr("10.0.0.2"), netip.MustParseAddr("fd00::2")),
		b.AddAddress("lo", prefix("10.9.0.1/32"), prefix("fd09::1/128")),
	)
	for _, address := range []string{"10.9.0.1:80", "[fd09::1]:80"} {
		listener, err := b.Listen("tcp", address)
		labtest.Must(t, err)
		conn, err := a.DialContext(t.Context(), "tcp", address)
		labtest.Must(t, err)
		labtest.Must(t, conn.Close(), listener.Close())
	}
}

func TestProcessesShareMountsAndEndOnClose(t *testing.T) {
	n := labtest.Namespace(t)
	const dir = "/sys/fs/bpf/netns-test"
	_, err := n.Run(t.Context(), "mkdir", dir)
	labtest.Must(t, err)
	if out, err := n.Run(t.Context(), "ls", "/sys/fs/bpf"); !strings.Contains(out, "netns-test") {
		t.Errorf("a second process sees %q, %v", out, err)
	}
	if _, err := os.Stat(dir); err == nil {
		t.Errorf("%s shows outside the namespace", dir)
	}
	sleeper, err := n.Start(exec.CommandContext(t.Context(), "sleep", "600"))
	labtest.Must(t, err)
	n.Close()
	if err := sleeper.Wait(); err == nil || !strings.Contains(err.Error(), "killed") {
		t.Errorf("the process ended with %v, want it killed", err)
	}
}

func TestIsolatedTestHasNoNetwork(t *testing.T) {
	labtest.Isolate(t, func(t *testing.T) {
		devices, err := net.Interfaces()
		labtest.Must(t, err)
		for _, device := range devices {
			if up := device.Flags&net.FlagUp != 0; up != (device.Name == "lo") {
				t.Errorf("device %s: up is %t", device.Name, up)
			}
		}
	})
}
