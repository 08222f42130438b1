package ebpf

import (
	"fmt"
	"net"
	"sync"
	"time"

	cilium "github.com/cilium/ebpf"
	"golang.org/x/sys/unix"
)

// trust is the map that tells a driver's programs until when their tables are known to be the newest. It holds a time
// and not a flag, so that it runs out by itself when the agent hangs or dies. The zero value is ready for use.
type trust struct {
	mu     sync.Mutex
	until  *cilium.Map
	closed bool
}

// open returns the map, which it creates on first use.
func (t *trust) open() (*cilium.Map, error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.openLocked()
}

func (t *trust) openLocked() (*cilium.Map, error) {
	if t.closed {
		return nil, fmt.Errorf("redirector: %w", net.ErrClosed)
	}
	if t.until == nil {
		until, err := cilium.NewMap(&cilium.MapSpec{Name: "trusted_until", Type: cilium.Array, KeySize: 4, ValueSize: 8, MaxEntries: 1})
		if err != nil {
			return nil, fmt.Errorf("create the redirector's map of trust: %w", err)
		}
		t.until = until
	}
	return t.until, nil
}

func (t *trust) set(d time.Duration) error {
	t.mu.Lock()
	defer t.mu.Unlock()
	until, err := t.openLocked()
	if err != nil {
		return err
	}
	// This is the clock that the program reads.
	var now unix.Timespec
	if err := unix.ClockGettime(unix.CLOCK_MONOTONIC_COARSE, &now); err != nil {
		return fmt.Errorf("read the clock: %w", err)
	}
	if err := until.Put(uint32(0), uint64(now.Nano())+uint64(max(d, 0))); err != nil {
		return fmt.Errorf("renew the redirector's trust: %w", err)
	}
	return nil
}

func (t *trust) close() {
	t.mu.Lock()
	defer t.mu.Unlock()
	_ = t.until.Close() // nothing is left to write
	t.closed = true
}
