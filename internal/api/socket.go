package api

import (
	"fmt"
	"os"
	"path/filepath"
)

// WithShortPath calls use with a name for a socket that fits the 108 bytes of a socket address.
func WithShortPath[T any](path string, use func(string) (T, error)) (T, error) {
	if len(path) < 108 {
		return use(path)
	}
	dir, err := os.Open(filepath.Dir(path))
	if err != nil {
		var none T
		return none, err
	}
	defer func() { _ = dir.Close() }()
	return use(fmt.Sprintf("/proc/self/fd/%d/%s", dir.Fd(), filepath.Base(path)))
}
