// Package labtest helps tests that use the real kernel.
package labtest

import (
	"bytes"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
	"time"

	"fairlead/internal/lab/netns"
)

// Patience is how long a test waits for something that should happen. It is
// long enough for an emulated kernel on a busy machine.
const Patience = 90 * time.Second

// Repeats returns how often a test should repeat itself: the usual number, or the full one under `make test FULL=1`.
func Repeats(usual, full int) int {
	if os.Getenv("FAIRLEAD_FULL") == "1" {
		return full
	}
	return usual
}

// NeedRoot skips the test unless it runs as root.
func NeedRoot(tb testing.TB) {
	tb.Helper()
	if os.Geteuid() != 0 {
		tb.Skip("needs root, to make network namespaces: run `make test`")
	}
}

// NeedTool returns a program's path, or skips the test if it is missing.
func NeedTool(tb testing.TB, name string) string {
	tb.Helper()
	for _, candidate := range []string{name, filepath.Join("/usr/sbin", name)} {
		if path, err := exec.LookPath(candidate); err == nil {
			return path
		}
	}
	tb.Skipf("needs the program %s: `make test` installs it", name)
	return ""
}

// Must ends the test at the first error.
func Must(tb testing.TB, errs ...error) {
	tb.Helper()
	for _, err := range errs {
		if err != nil {
			tb.Fatal(err)
		}
	}
}

// Namespace returns an empty namespace that lasts as long as the test.
func Namespace(tb testing.TB) *netns.Namespace {
	tb.Helper()
	NeedRoot(tb)
	n, err := netns.New()
	Must(tb, err)
	tb.Cleanup(n.Close)
	return n
}

// Eventually waits until cond holds, and ends the test if it never does.
// It calls cond on the caller's goroutine.
func Eventually(tb testing.TB, what string, cond func() bool) {
	tb.Helper()
	deadline := time.Now().Add(Patience)
	for pause := 5 * time.Millisecond; !cond(); pause = min(2*pause, 200*time.Millisecond) {
		if time.Now().After(deadline) {
			tb.Fatalf("waited %s in vain for: %s", Patience, what)
		}
		time.Sleep(pause)
	}
}

const isolatedEnv = "FAIRLEAD_ISOLATED_TEST"

// Isolate runs body in a child process that lives wholly in a fresh
// namespace, with its own /sys and /sys/fs/bpf, for code that starts
// goroutines or programs. The child runs the test again from its top, so
// call Isolate once, with nothing but skips and t.Parallel before it.
func Isolate(t *testing.T, body func(t *testing.T)) {
	t.Helper()
	if name := os.Getenv(isolatedEnv); name != "" {
		if !strings.HasPrefix(t.Name()+"/", name+"/") {
			t.Fatalf("this process is isolated for %s alone", name)
		}
		body(t)
		return
	}
	n := Namespace(t)
	self, err := os.Executable()
	Must(t, err)
	var pattern []string
	for part := range strings.SplitSeq(t.Name(), "/") {
		pattern = append(pattern, "^"+regexp.QuoteMeta(part)+"$")
	}
	cmd := exec.CommandContext(t.Context(), self, "-test.v", "-test.run="+strings.Join(pattern, "/"))
	if deadline, ok := t.Deadline(); ok {
		// The child times out first, so that its stacks are the ones shown.
		cmd.Args = append(cmd.Args, fmt.Sprint("-test.timeout=", time.Until(deadline)*19/20))
	}
	var out bytes.Buffer
	cmd.Stdout, cmd.Stderr = &out, &out
	cmd.Env = append(os.Environ(), isolatedEnv+"="+t.Name())
	child, err := n.Start(cmd)
	Must(t, err)
	err = child.Wait()

	// The bar keeps tools from reading the child's verdicts as this process's.
	log := "\n| " + strings.ReplaceAll(strings.TrimSpace(out.String()), "\n", "\n| ")
	switch {
	case err != nil:
		t.Fatalf("isolated test: %v%s", err, log)
	case strings.Contains(log, "--- SKIP: "):
		t.Skip(log)
	case !strings.Contains(log, "--- PASS: "+t.Name()+" "):
		t.Fatalf("the isolated test did not run%s", log)
	default:
		t.Log(log)
	}
}
