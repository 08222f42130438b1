package ipvs

import (
	"errors"
	"runtime"
	"time"

	"github.com/mqliang/libipvs"
	"github.com/vishvananda/netns"
)

// libipvs reads its socket on a goroutine of its own, and has no time-outs. When that goroutine takes the end of a dump
// while the sender is still in the kernel, its next read fails, it exits, and every later request waits for ever. So
// whatever dumps is bounded, ends with a plain request that shows the handle alive, and is repeated on a new handle.
const (
	answerTimeout = 10 * time.Second
	attempts      = 4
)

var errNoAnswer = errors.New("IPVS does not answer")

// bounded abandons a request that takes too long.
func bounded[T any](request func() (T, error)) (value T, err error) {
	type answer struct {
		value T
		err   error
	}
	answered := make(chan answer, 1)
	go func() {
		value, err := request()
		answered <- answer{value, err}
	}()
	select {
	case a := <-answered:
		return a.value, a.err
	case <-time.After(answerTimeout):
		return value, errNoAnswer
	}
}

// persist repeats work for as long as it gets no answer, up to a limit.
func persist(work func() error) (err error) {
	for range attempts {
		if err = work(); !errors.Is(err, errNoAnswer) {
			break
		}
	}
	return err
}

// openHandle returns a handle in a network namespace, once it has answered.
func openHandle(namespace netns.NsHandle) (libipvs.IPVSHandle, error) {
	return bounded(func() (libipvs.IPVSHandle, error) {
		runtime.LockOSThread()
		here, err := netns.Get()
		if err != nil {
			return nil, err
		}
		defer here.Close()
		// A thread that has changed namespace stays locked, and so ends with the goroutine.
		if here.Equal(namespace) {
			runtime.UnlockOSThread()
		} else if err := netns.Set(namespace); err != nil {
			return nil, err
		}
		handle, err := libipvs.NewIPVSHandle(libipvs.IPVSHandleParams{})
		if err == nil {
			_, err = handle.GetInfo()
		}
		return handle, err
	})
}
