package ebpf

import (
	"encoding/binary"
	"fmt"
	"net"
	"sync"
	"time"

	cilium "github.com/cilium/ebpf"
	"golang.org/x/sys/unix"
)

// notice is a map by which a driver tells its programs something between images. Its one value starts with a time, so
// that it runs out by itself when the agent hangs or dies.
type notice struct {
	name string
	kind cilium.MapType
	// size is that of what follows the time.
	size int

	mu     sync.Mutex
	value  *cilium.Map
	closed bool
}

// openInto enters the map under its name, and creates it on first use.
func (n *notice) openInto(maps map[string]*cilium.Map) error {
	n.mu.Lock()
	defer n.mu.Unlock()
	err := n.open()
	maps[n.name] = n.value
	return err
}

func (n *notice) open() (err error) {
	if n.closed {
		return fmt.Errorf("redirector: %w", net.ErrClosed)
	}
	if n.value != nil {
		return nil
	}
	n.value, err = cilium.NewMap(&cilium.MapSpec{Name: n.name, Type: n.kind, KeySize: 4, ValueSize: uint32(8 + n.size), MaxEntries: 1})
	if err != nil {
		return fmt.Errorf("create the redirector's map %s: %w", n.name, err)
	}
	return nil
}

// post replaces the value with one that lasts for d.
func (n *notice) post(d time.Duration, text []byte) error {
	n.mu.Lock()
	defer n.mu.Unlock()
	if err := n.open(); err != nil {
		return err
	}
	// This is the clock that the program reads.
	var now unix.Timespec
	if err := unix.ClockGettime(unix.CLOCK_MONOTONIC_COARSE, &now); err != nil {
		return fmt.Errorf("read the clock: %w", err)
	}
	until := binary.NativeEndian.AppendUint64(nil, uint64(now.Nano())+uint64(max(d, 0)))
	if err := n.value.Put(uint32(0), append(until, text...)); err != nil {
		return fmt.Errorf("write the redirector's map %s: %w", n.name, err)
	}
	return nil
}

func (n *notice) close() {
	n.mu.Lock()
	defer n.mu.Unlock()
	_ = n.value.Close() // nothing is left to write
	n.closed = true
}
