package labtest

import (
	"bytes"
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"testing"
)

// InModule returns the path of a file of the module, which the working directory must be inside.
func InModule(name string) string {
	root, _ := os.Getwd() // without it, the caller finds no such file
	for ; root != filepath.Dir(root); root = filepath.Dir(root) {
		if _, err := os.Stat(filepath.Join(root, "go.mod")); err == nil {
			break
		}
	}
	return filepath.Join(root, name)
}

// EachStoredState runs test on a copy of each state directory that a release has left under testdata/state.
func EachStoredState(t *testing.T, test func(t *testing.T, dir string)) {
	t.Helper()
	root := InModule("testdata/state")
	releases, err := os.ReadDir(root)
	Must(t, err)
	for _, release := range releases {
		t.Run(release.Name(), func(t *testing.T) {
			dir := t.TempDir()
			Must(t, os.CopyFS(dir, os.DirFS(filepath.Join(root, release.Name()))))
			test(t, dir)
		})
	}
}

// Keeps fails the test unless the JSON in written has every value of that in stored. It may have more keys, and
// another checksum and format version.
func Keeps(t *testing.T, stored, written []byte) {
	t.Helper()
	var old, now map[string]json.RawMessage
	Must(t, json.Unmarshal(stored, &old), json.Unmarshal(written, &now))
	for key := range old {
		if key != "checksum" && key != "format" {
			Must(t, keeps(key, old[key], now[key]))
		}
	}
}

func keeps(path string, old, now json.RawMessage) error {
	var oldKeys, keys map[string]json.RawMessage
	var oldItems, items []json.RawMessage
	switch {
	case bytes.Equal(old, now):
	case json.Unmarshal(old, &oldKeys) == nil && json.Unmarshal(now, &keys) == nil:
		for key := range oldKeys {
			if err := keeps(path+"."+key, oldKeys[key], keys[key]); err != nil {
				return err
			}
		}
	case json.Unmarshal(old, &oldItems) == nil && json.Unmarshal(now, &items) == nil && len(items) == len(oldItems):
		for i := range items {
			if err := keeps(fmt.Sprintf("%s[%d]", path, i), oldItems[i], items[i]); err != nil {
				return err
			}
		}
	default:
		return fmt.Errorf("%s was %.200s, and is %.200q", path, old, now)
	}
	return nil
}
