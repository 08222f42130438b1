package rtnl

import (
	"errors"
	"io"
	"testing"

	"github.com/vishvananda/netlink"
)

func TestDumpRetriesOnlyInterruptions(t *testing.T) {
	for _, test := range []struct {
		name            string
		failure         error
		failures, calls int
		want            error
	}{
		{"interrupted twice", netlink.ErrDumpInterrupted, 2, 3, nil},
		{"always interrupted", netlink.ErrDumpInterrupted, 100, 11, netlink.ErrDumpInterrupted},
		{"another error", io.EOF, 1, 1, io.EOF},
	} {
		calls := 0
		last, err := Dump(func() (int, error) {
			if calls++; calls <= test.failures {
				return calls, test.failure
			}
			return calls, nil
		})
		if last != test.calls || !errors.Is(err, test.want) {
			t.Errorf("%s: %v after %d calls, want %v after %d", test.name, err, last, test.want, test.calls)
		}
	}
}
