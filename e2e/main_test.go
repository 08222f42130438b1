package e2e

import (
	"context"
	"flag"
	"fmt"
	"os"
	"runtime"
	"strconv"
	"sync"
	"testing"

	"fairlead/internal/lab/guest"
	"fairlead/internal/lab/labtest"
	"fairlead/internal/lab/program"
)

// buildDir is set if this process had to build the program itself.
var buildDir string

func TestMain(m *testing.M) {
	// Sites mostly wait, so more than one fits on a real processor. The command line overrides this.
	if !guest.Inside() {
		if err := flag.Set("test.parallel", strconv.Itoa(2*runtime.GOMAXPROCS(0))); err != nil {
			panic(err)
		}
	}
	m.Run()
	if err := os.RemoveAll(buildDir); err != nil {
		fmt.Fprintln(os.Stderr, err)
	}
}

var build = sync.OnceValues(func() (path string, err error) {
	if path = os.Getenv(program.Variable); path != "" {
		return path, nil
	}
	if buildDir, err = os.MkdirTemp("", "fairlead-e2e-"); err != nil {
		return "", err
	}
	return program.Build(context.Background(), buildDir)
})

// programPath returns the path of fairlead, which is built once for all tests.
func programPath(tb testing.TB) string {
	tb.Helper()
	path, err := build()
	labtest.Must(tb, err)
	return path
}
