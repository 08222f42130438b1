package ebpf

import (
	"encoding/binary"
	"errors"
	"fmt"
	"net"
	"sync"
	"time"

	cilium "github.com/cilium/ebpf"
	"golang.org/x/sys/unix"
)

// notice is a map that a driver shares with its programs between images. Each value starts with a time, so that it runs
// out by itself when its writer hangs or dies.
type notice struct {
	spec cilium.MapSpec

	mu     sync.Mutex
	value  *cilium.Map
	closed bool
}

// openInto enters the map under its name, and creates it on first use.
func (n *notice) openInto(maps map[string]*cilium.Map) error {
	n.mu.Lock()
	defer n.mu.Unlock()
	err := n.open()
	maps[n.spec.Name] = n.value
	return err
}

func (n *notice) open() (err error) {
	if n.closed {
		return fmt.Errorf("redirector: %w", net.ErrClosed)
	}
	if n.value != nil {
		return nil
	}
	n.value, err = cilium.NewMap(&n.spec)
	if err != nil {
		return fmt.Errorf("create the redirector's map %s: %w", n.spec.Name, err)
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
	until := binary.NativeEndian.AppendUint64(nil, uint64(programTime()+max(d, 0)))
	if err := n.value.Put(uint32(0), append(until, text...)); err != nil {
		return fmt.Errorf("write the redirector's map %s: %w", n.spec.Name, err)
	}
	return nil
}

// earliest returns how long it is until the first value runs out, and at most d. It deletes those that did so more than
// patience ago.
func (n *notice) earliest(d, patience time.Duration) (time.Duration, error) {
	n.mu.Lock()
	defer n.mu.Unlock()
	if err := n.open(); err != nil {
		return 0, err
	}
	var key [16]byte
	var until int64
	var expired [][16]byte
	now, entries := programTime(), n.value.Iterate()
	for entries.Next(&key, &until) {
		if left := time.Duration(until) - now; left < -patience {
			expired = append(expired, key)
		} else {
			d = min(d, left)
		}
	}
	err := entries.Err()
	for _, key := range expired {
		err = errors.Join(err, n.value.Delete(key))
	}
	if err != nil {
		return 0, fmt.Errorf("read the redirector's map %s: %w", n.spec.Name, err)
	}
	return d, nil
}

// programTime reads the clock that the program does.
func programTime() time.Duration {
	var now unix.Timespec
	_ = unix.ClockGettime(unix.CLOCK_MONOTONIC_COARSE, &now) // every kernel has it
	return time.Duration(now.Nano())
}

func (n *notice) close() {
	n.mu.Lock()
	defer n.mu.Unlock()
	_ = n.value.Close() // nothing is left to write
	n.closed = true
}
