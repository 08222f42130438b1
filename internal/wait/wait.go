// Package wait has the two ways in which the daemons' loops pause and are woken.
package wait

import (
	"context"
	"time"
)

// Sleep pauses for d or until ctx ends, and reports whether ctx is still alive.
func Sleep(ctx context.Context, d time.Duration) bool {
	select {
	case <-ctx.Done():
	case <-time.After(d):
	}
	return ctx.Err() == nil
}

// Wake signals a channel with room for one signal, unless one is waiting there already.
func Wake(c chan<- struct{}) {
	select {
	case c <- struct{}{}:
	default:
	}
}
