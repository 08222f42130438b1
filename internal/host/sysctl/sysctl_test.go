package sysctl

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"fairlead/internal/lab/labtest"
)

const (
	ttl     = "net/ipv4/ip_default_ttl"
	retries = "net/ipv4/tcp_syn_retries"
)

func TestKeeper(t *testing.T) {
	n, dir := labtest.Namespace(t), t.TempDir()
	labtest.Must(t, n.Sysctl(ttl, "64"), n.Sysctl(retries, "6"))
	for _, step := range []struct {
		name, byHand string
		want         []Setting
		ttl, retries int
		writes       uint64
		err          string
	}{
		{name: "sets", want: []Setting{Exactly(ttl, 10), AtLeast(retries, 3)}, ttl: 10, retries: 6, writes: 1},
		{name: "repeats without a write", want: []Setting{Exactly(ttl, 10)}, ttl: 10, retries: 6},
		{name: "repairs", byHand: "20", want: []Setting{Exactly(ttl, 10)}, ttl: 10, retries: 6, writes: 1},
		{name: "restores what is no longer wanted", want: []Setting{AtLeast(retries, 8)}, ttl: 64, retries: 8, writes: 2},
		{name: "goes on after a failure", want: []Setting{Exactly("net/none", 1), Exactly(ttl, 10)}, ttl: 10, retries: 6, writes: 2, err: "net/none"},
		{name: "leaves a later change", byHand: "30", ttl: 30, retries: 6},
	} {
		if step.byHand != "" {
			labtest.Must(t, n.Sysctl(ttl, step.byHand))
		}
		// A new keeper for each step has only the file to go by.
		k := New(dir, "test")
		labtest.Must(t, n.Do(func() error {
			if err := k.Apply(step.want); (err != nil) != (step.err != "") || err != nil && !strings.Contains(err.Error(), step.err) {
				t.Errorf("%s: error %v, want %q", step.name, err, step.err)
			}
			gotTTL, _ := Get(ttl)
			gotRetries, err := Get(retries)
			if gotTTL != step.ttl || gotRetries != step.retries || k.Writes() != step.writes {
				t.Errorf("%s: %d and %d in %d writes, want %+v", step.name, gotTTL, gotRetries, k.Writes(), step)
			}
			return err
		}))
	}
	if left, _ := os.ReadDir(dir); len(left) > 0 {
		t.Errorf("files are left: %v", left)
	}
}

func TestDamagedFileIsSetAside(t *testing.T) {
	dir := t.TempDir()
	file := filepath.Join(dir, "sysctl-test.json")
	labtest.Must(t, os.WriteFile(file, []byte("{"), 0o600), New(dir, "test").Apply(nil))
	if _, err := os.Stat(file + ".damaged"); err != nil {
		t.Error(err)
	}
}

func TestKeyStaysBelowProcSys(t *testing.T) {
	if got := Exactly("../../etc/x", 1).Path(); got != "/proc/sys/etc/x" {
		t.Errorf("path: %s", got)
	}
}
