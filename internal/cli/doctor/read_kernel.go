package doctor

import (
	"bytes"
	"compress/gzip"
	"io"
	"os"
	"path"
	"runtime"
	"slices"
	"strings"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/features"
	"golang.org/x/sys/unix"

	"fairlead/internal/host/localvip"
	"fairlead/internal/host/sysctl"
)

// moduleOptions maps the modules that Fairlead uses to the options that build them.
var moduleOptions = map[string]string{
	"ip_vs": "CONFIG_IP_VS", "ip_vs_mh": "CONFIG_IP_VS_MH", "fou": "CONFIG_NET_FOU", "fou6": "CONFIG_IPV6_FOU",
	"ipip": "CONFIG_NET_IPIP", "sit": "CONFIG_IPV6_SIT", "ip6_tunnel": "CONFIG_IPV6_TUNNEL", "nf_tables": "CONFIG_NF_TABLES",
	"sch_ingress": "CONFIG_NET_SCH_INGRESS", "cls_bpf": "CONFIG_NET_CLS_BPF",
	"tcp_diag": "CONFIG_INET_TCP_DIAG", "udp_diag": "CONFIG_INET_UDP_DIAG",
}

type kernelFacts struct {
	release, arch string
	// privileged says that this process has the agent's main capabilities. Without them, xdp and tc are not tried.
	privileged bool
	// xdp and tc say why such a program does not load.
	xdp, tc error
	// options is the kernel's configuration, or nil where the host does not show it.
	options map[string]string
	// loaded modules are in the kernel now. installed ones are built in or on disk; it is nil if there is no list.
	loaded, installed map[string]bool
	btf               bool
	// blindToConntrack says that conntrack is a loaded module with no BTF.
	blindToConntrack bool
}

func readKernel() kernelFacts {
	var name unix.Utsname
	_ = unix.Uname(&name) // It fails only for a bad pointer.
	k := kernelFacts{
		release: unix.ByteSliceToString(name.Release[:]), arch: runtime.GOARCH, privileged: privileged(), loaded: map[string]bool{},
		btf:              exists("/sys/kernel/btf/vmlinux"),
		blindToConntrack: exists("/sys/module/nf_conntrack/initstate") && !exists("/sys/kernel/btf/nf_conntrack"),
	}
	if k.privileged {
		k.xdp, k.tc = features.HaveProgramType(ebpf.XDP), features.HaveProgramType(ebpf.SchedCLS)
	}
	for module := range moduleOptions {
		k.loaded[module] = exists("/sys/module/" + module)
	}
	modules := "/lib/modules/" + k.release
	k.options = parseOptions(readFirst("/proc/config.gz", "/boot/config-"+k.release, modules+"/config"))
	k.installed = parseModules(readFirst(modules+"/modules.builtin") + readFirst(modules+"/modules.dep"))
	return k
}

func privileged() bool {
	const needed = 1<<unix.CAP_NET_ADMIN | 1<<unix.CAP_SYS_ADMIN
	var sets [2]unix.CapUserData
	err := unix.Capget(&unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}, &sets[0])
	return err == nil && sets[0].Effective&needed == needed
}

func exists(path string) bool {
	_, err := os.Stat(path)
	return err == nil
}

// readFirst returns the text of the first of the files that can be read, unpacked if need be, or nothing.
func readFirst(paths ...string) string {
	for _, path := range paths {
		data, err := os.ReadFile(path)
		if packed, notPacked := gzip.NewReader(bytes.NewReader(data)); notPacked == nil {
			data, err = io.ReadAll(packed)
		}
		if err == nil {
			return string(data)
		}
	}
	return ""
}

func parseOptions(text string) map[string]string {
	if text == "" {
		return nil
	}
	options := map[string]string{}
	for line := range strings.Lines(text) {
		if name, value, set := strings.Cut(strings.TrimSpace(line), "="); set {
			options[name] = value
		}
	}
	return options
}

// parseModules reads lines such as "kernel/net/ipv4/fou.ko.xz: kernel/net/ipv4/udp_tunnel.ko.xz".
func parseModules(text string) map[string]bool {
	if text == "" {
		return nil
	}
	modules := map[string]bool{}
	for line := range strings.Lines(text) {
		file, _, _ := strings.Cut(line, ".ko")
		modules[path.Base(file)] = true
	}
	return modules
}

const (
	keyJIT         = "net/core/bpf_jit_enable"
	keyDisableIPv6 = "net/ipv6/conf/lo/disable_ipv6"
)

type sysctlFacts struct {
	// values lacks the keys that the kernel lacks.
	values   map[string]int
	readOnly bool
	// localPorts and reservedPorts are as the kernel prints them: "32768 60999" and "80,8000-8099".
	localPorts, reservedPorts string
}

func readSysctls() sysctlFacts {
	s := sysctlFacts{
		values:        map[string]int{},
		readOnly:      unix.Access("/proc/sys/net/ipv4/conf/all/arp_ignore", unix.W_OK) == unix.EROFS,
		localPorts:    readFirst("/proc/sys/net/ipv4/ip_local_port_range"),
		reservedPorts: readFirst("/proc/sys/net/ipv4/ip_local_reserved_ports"),
	}
	keys := []string{keyJIT, keyDisableIPv6}
	for _, setting := range slices.Concat(sysctl.IPVS(), localvip.ARPSettings()) {
		keys = append(keys, setting.Key)
	}
	for _, key := range keys {
		if value, err := sysctl.Get(key); err == nil {
			s.values[key] = value
		}
	}
	return s
}
