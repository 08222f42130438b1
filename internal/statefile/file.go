// Package statefile keeps values across restarts, in files that are replaced atomically.
package statefile

import (
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"os"
	"path/filepath"

	"fairlead/internal/envelope"

	"github.com/google/renameio/v2"
	"golang.org/x/sys/unix"
)

// Write replaces a file with data that only its owner can read. A crash leaves the old content or the new.
func Write(path string, data []byte) error {
	dir := filepath.Dir(path)
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return err
	}
	if err := renameio.WriteFile(path, data, 0o600, renameio.WithTempDir(dir)); err != nil {
		return err
	}
	// The rename is durable only once the directory is.
	d, err := os.Open(dir)
	if err != nil {
		return err
	}
	return errors.Join(d.Sync(), d.Close())
}

// Save replaces a file with the stored form of a value.
func Save[T any](path string, format envelope.Format[T], value *T) error {
	data, err := format.Encode(value)
	if err != nil {
		return err
	}
	return Write(path, data)
}

// Remove deletes a file, if there is one.
func Remove(path string) error {
	if err := os.Remove(path); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return nil
}

// Read decodes a file, and returns nil if there is none. A damaged file is set aside and counts as none, since
// a daemon can get its state back from its peers, but only if it starts.
func Read[T any](path string, decode func([]byte) (*T, error), log *slog.Logger) (*T, error) {
	data, err := os.ReadFile(path)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	} else if err != nil {
		return nil, err
	}
	value, err := decode(data)
	if errors.Is(err, envelope.ErrDamaged) {
		aside := path + ".damaged"
		log.Error("starting without the stored state", "file", path, "cause", err, "kept_as", aside)
		return nil, os.Rename(path, aside)
	} else if err != nil {
		return nil, fmt.Errorf("%s: %w", path, err)
	}
	return value, nil
}

// ErrLocked is returned by Lock when the directory is in use.
var ErrLocked = errors.New("in use")

// Lock creates a state directory and claims it for one kind of daemon, until unlock or the end of the process.
func Lock(dir, daemon string) (unlock func(), err error) {
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return nil, fmt.Errorf("state directory: %w", err)
	}
	f, err := os.OpenFile(filepath.Join(dir, daemon+".lock"), os.O_CREATE|os.O_RDWR, 0o600)
	if err != nil {
		return nil, fmt.Errorf("state directory: %w", err)
	}
	if err := unix.Flock(int(f.Fd()), unix.LOCK_EX|unix.LOCK_NB); err != nil {
		_ = f.Close()
		if errors.Is(err, unix.EWOULDBLOCK) {
			return nil, fmt.Errorf("state directory %s is %w by a running %s; stop it first", dir, ErrLocked, daemon)
		}
		return nil, fmt.Errorf("lock %s: %w", f.Name(), err)
	}
	return func() { _ = f.Close() }, nil
}
