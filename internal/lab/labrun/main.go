// Labrun runs the project's tests where they belong: as root on the host, or,
// if their names start with TestGuest or BenchmarkGuest, in the guest kernel.
// The Makefile calls it.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"os"
	"os/signal"
	"syscall"
	"time"

	"fairlead/internal/lab/guest"
	"fairlead/internal/lab/qemu"
)

const usage = `usage: labrun [flags] MODE ARGUMENT...

  test PACKAGE...        run all tests and sum them up; a skip is a failure
  guest-test PACKAGE...  run the guest's tests and show their output as it comes
  bench PACKAGE...       run the benchmarks
  guest COMMAND...       run a command in the guest

`

// errFailed stands for failures that the output has already shown.
var errFailed = errors.New("failed")

type options struct {
	kernel   string
	match    string
	timeout  time.Duration
	jsonFile string
}

func main() {
	var opts options
	flag.StringVar(&opts.kernel, "kernel", qemu.DefaultSeries, "the guest's kernel: 6.1 or 6.12")
	flag.StringVar(&opts.match, "match", ".", "which tests or benchmarks to run, as for go test -run")
	flag.DurationVar(&opts.timeout, "timeout", 15*time.Minute, "limit for each package")
	flag.StringVar(&opts.jsonFile, "json", "", "a file to which bench also writes its results")
	flag.Usage = func() {
		fmt.Fprint(os.Stderr, usage)
		flag.PrintDefaults()
	}
	flag.Parse()
	os.Exit(run(opts, flag.Args()))
}

func run(opts options, args []string) int {
	if len(args) < 2 {
		flag.Usage()
		return 2
	}
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM, syscall.SIGHUP)
	defer stop()

	var status int
	var err error
	switch mode, args := args[0], args[1:]; mode {
	case "test":
		err = withSuite(ctx, opts, tests, args, (*suite).test)
	case "guest-test":
		err = withSuite(ctx, opts, guestTests, args, (*suite).stream)
	case "bench":
		err = withSuite(ctx, opts, benchmarks, args, (*suite).bench)
	case "guest":
		var kernel *qemu.Kernel
		if kernel, err = qemu.Fetch(ctx, opts.kernel, os.Stderr); err == nil {
			status, err = kernel.Run(ctx, qemu.Command{Args: args, Modules: guest.TestModules, Output: os.Stdout})
		}
	default:
		flag.Usage()
		return 2
	}
	if err == nil {
		return status
	}
	if !errors.Is(err, errFailed) {
		fmt.Fprintln(os.Stderr, "labrun:", err)
	}
	return 1
}
