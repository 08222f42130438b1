// Package netns makes throw-away hosts out of Linux namespaces.
//
// A namespace here has no name and no mount point: only this process holds
// it, so the kernel frees it, with its devices, rules, pinned programs and
// processes, however this process ends.
package netns

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"runtime"
	"strings"
	"sync"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

const threadNamespace = "/proc/thread-self/ns/net"

// Namespace is a network namespace with its loopback device up. Processes
// started in it also share a mount namespace, in which /sys shows its devices
// and /sys/fs/bpf is a BPF file system of their own.
type Namespace struct {
	// Netlink acts on this namespace from any goroutine.
	Netlink *netlink.Handle

	fresh     int // the kinds of namespace that it does not share with this process
	file      *os.File
	onKeeper  chan func()
	closed    chan struct{}
	closeOnce sync.Once
	processes sync.WaitGroup
}

// New makes a namespace. It needs root.
func New() (*Namespace, error) {
	n, err := start(unix.CLONE_NEWNET | unix.CLONE_NEWNS)
	if err != nil {
		return nil, err
	}
	// Without duplicate address detection, link-local addresses work at once too.
	err = errors.Join(
		n.Sysctl("net/ipv6/conf/all/accept_dad", "0"),
		n.Sysctl("net/ipv6/conf/default/accept_dad", "0"),
		// A new namespace inherits these from the machine, and machines differ.
		n.Sysctl("net/ipv4/conf/all/rp_filter", "0"),
		n.Sysctl("net/ipv4/conf/default/rp_filter", "0"),
		n.Sysctl("net/ipv4/ip_forward", "0"),
		n.SetUp("lo", true),
	)
	if err != nil {
		n.Close()
		return nil, err
	}
	return n, nil
}

// Current returns this process's own network namespace, for a test that labtest.Isolate has given one.
func Current() (*Namespace, error) { return start(unix.CLONE_NEWNS) }

func start(fresh int) (*Namespace, error) {
	n := &Namespace{fresh: fresh, onKeeper: make(chan func()), closed: make(chan struct{})}
	ready := make(chan error)
	go n.keep(ready)
	if err := <-ready; err != nil {
		return nil, fmt.Errorf("make a network namespace: %w", err)
	}
	return n, nil
}

// keep owns the one thread that lives in both namespaces. A child's
// parent-death signal fires when the thread that forked it ends, so all
// children are forked here, and the thread ends on Close.
func (n *Namespace) keep(ready chan<- error) {
	runtime.LockOSThread()
	if unix.Gettid() == unix.Getpid() {
		// The main thread never ends, and /proc/self speaks for it. Holding
		// it makes the runtime give the next goroutine another.
		defer runtime.UnlockOSThread()
		other := make(chan error)
		go n.keep(other)
		ready <- <-other
		return
	}
	err := n.unshare()
	ready <- err
	if err != nil {
		return
	}
	for {
		select {
		case f := <-n.onKeeper:
			f()
		case <-n.closed:
			return
		}
	}
}

func (n *Namespace) unshare() error {
	if err := unix.Unshare(n.fresh); err != nil {
		return fmt.Errorf("unshare: %w", err)
	}
	if err := unix.Mount("", "/", "", unix.MS_REC|unix.MS_PRIVATE, ""); err != nil {
		return fmt.Errorf("make mounts private: %w", err)
	}
	if n.fresh&unix.CLONE_NEWNET == 0 {
		return n.open()
	}
	if err := unix.Mount("sysfs", "/sys", "sysfs", 0, ""); err != nil {
		return fmt.Errorf("mount /sys: %w", err)
	}
	if err := unix.Mount("bpf", "/sys/fs/bpf", "bpf", 0, ""); err != nil {
		return fmt.Errorf("mount /sys/fs/bpf: %w", err)
	}
	return n.open()
}

func (n *Namespace) open() (err error) {
	if n.file, err = os.Open(threadNamespace); err != nil {
		return err
	}
	if n.Netlink, err = netlink.NewHandle(unix.NETLINK_ROUTE); err != nil {
		return errors.Join(err, n.file.Close())
	}
	return nil
}

// Close kills the namespace's processes, waits for them and lets go of it.
// The kernel frees it once the sockets made in it are closed too.
func (n *Namespace) Close() {
	n.closeOnce.Do(func() {
		close(n.closed)
		n.processes.Wait()
		n.Netlink.Close()
		_ = n.file.Close() // nothing was written
	})
}

// Fd is the network namespace's descriptor, valid until Close.
func (n *Namespace) Fd() int { return int(n.file.Fd()) }

// Do calls f on this goroutine, inside the network namespace. Sockets that f
// opens stay there. Goroutines that f starts are outside, and so are mounts.
func (n *Namespace) Do(f func() error) error {
	runtime.LockOSThread()
	home, err := os.Open(threadNamespace)
	if err != nil {
		runtime.UnlockOSThread()
		return err
	}
	defer func() {
		// A thread that cannot go home stays locked, and ends with its goroutine.
		if unix.Setns(int(home.Fd()), unix.CLONE_NEWNET) == nil {
			runtime.UnlockOSThread()
		}
		_ = home.Close() // nothing was written
	}()
	if err := unix.Setns(n.Fd(), unix.CLONE_NEWNET); err != nil {
		return fmt.Errorf("enter network namespace: %w", err)
	}
	return f()
}

func inside[T any](n *Namespace, f func() (T, error)) (result T, err error) {
	err = n.Do(func() error {
		result, err = f()
		return err
	})
	return result, err
}

// DialContext connects from inside, and fits http.Transport. The address must
// be numeric, because names are resolved and raced on other goroutines.
func (n *Namespace) DialContext(ctx context.Context, network, address string) (net.Conn, error) {
	return n.DialWith(ctx, &net.Dialer{}, network, address)
}

// DialWith is DialContext with a choice of source address and socket options.
func (n *Namespace) DialWith(ctx context.Context, d *net.Dialer, network, address string) (net.Conn, error) {
	return inside(n, func() (net.Conn, error) { return d.DialContext(ctx, network, address) })
}

// Listen opens a plain TCP listener inside.
func (n *Namespace) Listen(network, address string) (net.Listener, error) {
	var config net.ListenConfig
	config.SetMultipathTCP(false)
	return inside(n, func() (net.Listener, error) { return config.Listen(context.Background(), network, address) })
}

// ListenPacket opens a UDP or raw socket inside.
func (n *Namespace) ListenPacket(network, address string) (net.PacketConn, error) {
	var config net.ListenConfig
	return inside(n, func() (net.PacketConn, error) { return config.ListenPacket(context.Background(), network, address) })
}

// Sysctl writes a setting named by its path, such as "net/ipv4/ip_forward".
func (n *Namespace) Sysctl(name, value string) error {
	if !strings.HasPrefix(name, "net/") {
		return fmt.Errorf("sysctl %s: only settings under net/ belong to a namespace", name)
	}
	return n.Do(func() error { return os.WriteFile("/proc/sys/"+name, []byte(value), 0) })
}
