// Package sysctl keeps integer kernel settings at wanted values, and puts back what it found.
package sysctl

import (
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"sync"

	"fairlead/internal/envelope"
	"fairlead/internal/statefile"
)

// Setting is the wanted value of one key.
type Setting struct {
	// Key is a path below /proc/sys, such as "net/ipv4/conf/all/arp_ignore". Slashes, since device names may hold dots.
	Key   string
	Value int
	// AtLeast leaves a higher value as it is.
	AtLeast bool
}

// Exactly wants key to be value.
func Exactly(key string, value int) Setting { return Setting{Key: key, Value: value} }

// AtLeast wants key to be value or more.
func AtLeast(key string, value int) Setting { return Setting{Key: key, Value: value, AtLeast: true} }

// Path returns the setting's file.
func (s Setting) Path() string { return path(s.Key) }

// SatisfiedBy reports whether a key that holds this value needs no change.
func (s Setting) SatisfiedBy(have int) bool { return have == s.Value || s.AtLeast && have > s.Value }

// Keeper holds one owner's settings. Keys below net/ belong to the network namespace of the calling thread.
type Keeper struct {
	file    string
	changes map[string]change
	writes  uint64
}

// change records what a key held before we first wrote it, and what we last wrote.
type change struct {
	Original int `json:"original"`
	Written  int `json:"written"`
}

var format = envelope.Format[map[string]change]{Kind: "original sysctl values", Version: 1}

// mu is shared because keepers of one name share a file.
var mu sync.Mutex

// New returns a keeper that remembers original values in stateDir, in a file named after owner.
// With an empty stateDir it remembers them only in memory.
func New(stateDir, owner string) *Keeper {
	k := &Keeper{changes: map[string]change{}}
	if stateDir != "" {
		k.file = filepath.Join(stateDir, "sysctl-"+owner+".json")
	}
	return k
}

// Writes returns how many values the keeper has written to the kernel.
func (k *Keeper) Writes() uint64 { return k.writes }

// Apply makes want hold, and restores the keys that it changed earlier and that want no longer names.
// One key that fails does not stop the others.
func (k *Keeper) Apply(want []Setting) error {
	mu.Lock()
	defer mu.Unlock()
	if err := k.load(); err != nil {
		return err
	}
	var errs []error
	for _, s := range want {
		errs = append(errs, k.ensure(s))
	}
	for _, key := range slices.Sorted(maps.Keys(k.changes)) {
		if !slices.ContainsFunc(want, func(s Setting) bool { return s.Key == key }) {
			errs = append(errs, k.restore(key))
		}
	}
	return errors.Join(errs...)
}

// Restore puts back every original value and removes the file. A key that someone has changed since keeps their value.
func (k *Keeper) Restore() error { return k.Apply(nil) }

func (k *Keeper) ensure(s Setting) error {
	have, err := Get(s.Key)
	if err != nil || s.SatisfiedBy(have) {
		return err
	}
	c, known := k.changes[s.Key]
	if !known {
		c.Original = have
	}
	c.Written = s.Value
	k.changes[s.Key] = c
	// Saved first, so that a crash cannot lose the original. A full disk may, since forwarding matters more.
	return errors.Join(k.save(), k.set(s.Key, s.Value))
}

func (k *Keeper) restore(key string) error {
	c := k.changes[key]
	have, err := Get(key)
	if err == nil && have == c.Written && have != c.Original {
		err = k.set(key, c.Original)
	}
	// A key vanishes with its device or module.
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	delete(k.changes, key)
	return k.save()
}

func path(key string) string { return filepath.Join("/proc/sys", filepath.Clean("/"+key)) }

// Get returns the value of key.
func Get(key string) (int, error) {
	text, err := os.ReadFile(path(key))
	if err != nil {
		return 0, fmt.Errorf("read sysctl: %w", err)
	}
	value, err := strconv.Atoi(strings.TrimSpace(string(text)))
	if err != nil {
		return 0, fmt.Errorf("sysctl %s is not one integer: %w", key, err)
	}
	return value, nil
}

func (k *Keeper) set(key string, value int) error {
	if err := os.WriteFile(path(key), []byte(strconv.Itoa(value)), 0o600); err != nil {
		return fmt.Errorf("set sysctl to %d: %w", value, err)
	}
	k.writes++
	return nil
}

func (k *Keeper) load() error {
	if k.file == "" {
		return nil
	}
	clear(k.changes)
	changes, err := statefile.Read(k.file, format.Decode, slog.Default())
	if err != nil {
		return fmt.Errorf("read the original sysctl values: %w", err)
	}
	if changes != nil {
		maps.Copy(k.changes, *changes)
	}
	return nil
}

func (k *Keeper) save() error {
	if k.file == "" {
		return nil
	}
	if len(k.changes) == 0 {
		return statefile.Remove(k.file)
	}
	if err := statefile.Save(k.file, format, &k.changes); err != nil {
		return fmt.Errorf("save the original sysctl values: %w", err)
	}
	return nil
}
