package statefile

import (
	"bytes"
	"errors"
	"log/slog"
	"os"
	"path/filepath"
	"testing"

	"fairlead/internal/envelope"
)

type note struct{ Text string }

var (
	format = envelope.Format[note]{Kind: "note", Version: 1}
	quiet  = slog.New(slog.DiscardHandler)
)

func store(t *testing.T, f envelope.Format[note], edit func([]byte) []byte) string {
	t.Helper()
	data, err := f.Encode(&note{"<hello>"})
	if err != nil {
		t.Fatal(err)
	}
	path := filepath.Join(t.TempDir(), "new", "note.json")
	if err := Write(path, edit(data)); err != nil {
		t.Fatal(err)
	}
	return path
}

func TestWrittenValueReadsBackAndIsPrivate(t *testing.T) {
	path := store(t, format, bytes.Clone)
	if got, err := Read(path, format.Decode, quiet); err != nil || got.Text != "<hello>" {
		t.Errorf("read %v, %v", got, err)
	}
	if info, err := os.Stat(path); err != nil || info.Mode().Perm() != 0o600 {
		t.Errorf("stat: %v, %v", info, err)
	}
}

func TestDamagedFileIsSetAside(t *testing.T) {
	for name, edit := range map[string]func([]byte) []byte{
		"empty":     func([]byte) []byte { return nil },
		"cut short": func(b []byte) []byte { return b[:len(b)/2] },
		"altered":   func(b []byte) []byte { return bytes.Replace(b, []byte("hello"), []byte("jello"), 1) },
	} {
		path := store(t, format, edit)
		if got, err := Read(path, format.Decode, quiet); got != nil || err != nil {
			t.Errorf("%s: read %v, %v", name, got, err)
		}
		if _, err := os.Stat(path + ".damaged"); err != nil {
			t.Errorf("%s: %v", name, err)
		}
	}
}

func TestLaterFormatIsRefusedAndKept(t *testing.T) {
	path := store(t, envelope.Format[note]{Kind: "note", Version: 2}, bytes.Clone)
	if _, err := Read(path, format.Decode, quiet); err == nil || errors.Is(err, envelope.ErrDamaged) {
		t.Errorf("got %v", err)
	}
	if _, err := os.Stat(path); err != nil {
		t.Error(err)
	}
}

func TestDirectoryTakesOneDaemonOfEachKind(t *testing.T) {
	dir := t.TempDir()
	for _, daemon := range []string{"agent", "conductor"} {
		unlock, err := Lock(dir, daemon)
		if err != nil {
			t.Fatal(err)
		}
		defer unlock()
	}
	if _, err := Lock(dir, "agent"); !errors.Is(err, ErrLocked) {
		t.Errorf("second agent: %v", err)
	}
}
