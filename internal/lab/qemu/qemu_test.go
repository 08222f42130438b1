package qemu

import (
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"testing"
	"testing/iotest"
	"time"

	"golang.org/x/sys/unix"

	"fairlead/internal/lab/guest"
)

func TestRelayPassesOutputUnchangedAndReturnsStatus(t *testing.T) {
	m := newMarkers()
	output := "a\x00\r\n\x1e\x1e" + m.finished[:9] + strings.Repeat("x", 10_000) + m.finished[:len(m.finished)-1]
	stream := "noise" + m.started + output + m.finished + "130\n"
	for name, port := range map[string]io.Reader{
		"at once":      strings.NewReader(stream),
		"byte by byte": iotest.OneByteReader(strings.NewReader(stream)),
	} {
		var got strings.Builder
		starts := 0
		status, err := m.relay(&got, port, func() { starts++ })
		if err != nil || status != 130 || starts != 1 || got.String() != output {
			t.Errorf("%s: status %d, error %v, %d starts, output %q", name, status, err, starts, got.String())
		}
	}
}

func TestRelayFailsWithoutStatus(t *testing.T) {
	m := newMarkers()
	for _, stream := range []string{"", m.started + "PASS\n", m.started + m.finished} {
		if status, err := m.relay(io.Discard, strings.NewReader(stream), func() {}); err == nil {
			t.Errorf("%q gave status %d, want an error", stream, status)
		}
	}
}

func TestQuotedWordsSurviveTheShell(t *testing.T) {
	words := []string{"", "a b", "it's", `"$HOME" \n`, "`true`; *", "two\nlines"}
	out, err := exec.Command("sh", "-c", `printf '%s\0' `+Quote(words...)).Output()
	if want := strings.Join(words, "\x00") + "\x00"; err != nil || string(out) != want {
		t.Errorf("got %q, %v; want %q", out, err, want)
	}
}

func TestModulesLoadOnceInOrder(t *testing.T) {
	got := loadOrder("insmod /m/ring.ko \ninsmod /m/pci.ko \nbuiltin virtio\ninsmod /m/ring.ko \ninsmod /m/9p.ko.xz \n")
	if want := []string{"/m/ring.ko", "/m/pci.ko", "/m/9p.ko.xz"}; !slices.Equal(got, want) {
		t.Errorf("got %q, want %q", got, want)
	}
}

func TestUnknownKernelIsRefusedWithTheChoices(t *testing.T) {
	if _, err := Fetch(t.Context(), "5.4", io.Discard); err == nil || !strings.Contains(err.Error(), "6.1 or 6.12") {
		t.Errorf("got %v", err)
	}
}

func TestPayloadIsFoundByTheBootHeader(t *testing.T) {
	image := make([]byte, 3*512)
	image[0x1f1], image[0x248], image[0x24c] = 2, 3, 10
	image = append(image, "...kernelSIZE..."...)
	if got, err := payload(image); err != nil || string(got) != "kernel" {
		t.Errorf("got %q, %v", got, err)
	}
	for _, size := range []int{0, 600, len(image) - 4} {
		if got, err := payload(image[:size]); err == nil {
			t.Errorf("the first %d bytes gave %q, want an error", size, got)
		}
	}
}

func TestClockRateComesFromAnX86Host(t *testing.T) {
	for cpuinfo, want := range map[string]string{
		"cpu MHz\t\t: 800.000\nbogomips\t: 5192.19\n": " tsc_early_khz=2596095",
		"BogoMIPS\t: 48.00\n":                         "", // arm64
	} {
		if got := clockOption(cpuinfo); got != want {
			t.Errorf("%q gives %q, want %q", cpuinfo, got, want)
		}
	}
}

func TestGuestClockKeepsUpWithTheHosts(t *testing.T) {
	guest.Need(t)
	before := time.Now()
	text, err := os.ReadFile("/sys/class/rtc/rtc0/since_epoch")
	after := time.Now()
	seconds, parseErr := strconv.ParseInt(strings.TrimSpace(string(text)), 10, 64)
	if err != nil || parseErr != nil {
		t.Fatal(err, parseErr)
	}
	const slack = 20 * time.Second
	if host := time.Unix(seconds, 0); host.Before(before.Add(-slack)) || host.After(after.Add(slack)) {
		t.Errorf("it is %s on the host and %s in the guest", host, before)
	}
}

func TestGuestHasNoNetworkCardsButThoseOfItsCables(t *testing.T) {
	guest.Need(t)
	classes, _ := filepath.Glob("/sys/bus/pci/devices/*/class") // The pattern is valid.
	found := 0
	for _, path := range classes {
		if class, err := os.ReadFile(path); err != nil || strings.HasPrefix(string(class), "0x02") {
			found++
		}
	}
	if found != 2*len(cards) {
		t.Errorf("found %d cards, want %d", found, 2*len(cards))
	}
}

func TestCardsLeadOnlyToHubs(t *testing.T) {
	args := (&Kernel{}).qemuArgs(KVM, "job", "console", false)
	for i, arg := range args {
		if (arg == "-netdev" && !strings.HasPrefix(args[i+1], "hubport,")) || (arg == "-nic" && args[i+1] != "none") || arg == "-net" {
			t.Errorf("%s %s may lead out of the guest", arg, args[i+1])
		}
	}
}

func TestGuestWritesStayInMemory(t *testing.T) {
	guest.Need(t)
	var root unix.Statfs_t
	if err := unix.Statfs(".", &root); err != nil || root.Type != unix.OVERLAYFS_SUPER_MAGIC {
		t.Fatalf("the working directory is on a file system of type %#x: %v", root.Type, err)
	}
	if err := os.WriteFile("written-in-guest", nil, 0o600); err != nil {
		t.Error(err)
	}
}

func TestGuestLoadsModulesOnDemand(t *testing.T) {
	guest.Need(t)
	const script = `
		ip link add b0 type bond
		ip link add link b0 name v0 type vlan id 7
		ip link add d0 type dummy
		tc qdisc add dev d0 clsact
		iptables-nft -A INPUT -m conntrack --ctstate INVALID -m comment --comment x -j DROP
		ip6tables-legacy -t mangle -A PREROUTING -j MARK --set-mark 1`
	if out, err := exec.Command("unshare", "--net", "sh", "-exc", script).CombinedOutput(); err != nil {
		t.Errorf("%v:\n%s", err, out)
	}
}
