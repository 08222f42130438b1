package main

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"runtime"
	"slices"
	"strings"
	"sync"
	"syscall"
	"time"

	"golang.org/x/sync/errgroup"

	"fairlead/internal/lab/guest"
	"fairlead/internal/lab/qemu"
)

// suite is a set of jobs, compiled and ready to run.
type suite struct {
	options
	host, guest []job
	binaries    map[string]string
}

func withSuite(ctx context.Context, opts options, k kind, patterns []string, use func(*suite, context.Context) error) error {
	pkgs, err := listPackages(ctx, patterns)
	if err != nil {
		return err
	}
	jobs, err := plan(pkgs, k, opts.match, opts.timeout)
	if err != nil {
		return err
	}
	s := &suite{options: opts}
	for _, j := range jobs {
		if j.inGuest {
			s.guest = append(s.guest, j)
		} else {
			s.host = append(s.host, j)
		}
	}
	dir, err := os.MkdirTemp("", "fairlead-tests-")
	if err != nil {
		return err
	}
	defer os.RemoveAll(dir)
	// Some tests run themselves again as another user.
	if err := os.Chmod(dir, 0o755); err != nil {
		return err
	}
	if s.binaries, err = compile(ctx, dir, jobs); err != nil {
		return err
	}
	if err := buildProgram(ctx, dir, jobs); err != nil {
		return err
	}
	// Ask for the password once, before several jobs do at the same time.
	if len(s.host) > 0 {
		if out, err := asRoot(ctx, "true").CombinedOutput(); err != nil {
			return fmt.Errorf("the tests need root, or sudo: %w: %s", err, out)
		}
	}
	return use(s, ctx)
}

func asRoot(ctx context.Context, args ...string) *exec.Cmd {
	if os.Geteuid() != 0 {
		// With root's own home, so that nothing of root's lands in the user's caches.
		args = append([]string{"sudo", "--preserve-env", "--set-home", "env", "PATH=" + os.Getenv("PATH")}, args...)
	}
	cmd := exec.CommandContext(ctx, args[0], args[1:]...)
	// sudo passes SIGTERM on, which it cannot do with SIGKILL.
	cmd.Cancel = func() error { return cmd.Process.Signal(syscall.SIGTERM) }
	cmd.WaitDelay = 10 * time.Second
	return cmd
}

func (s *suite) command(j job) []string {
	return append([]string{s.binaries[j.path]}, j.flags...)
}

func (s *suite) runOnHost(ctx context.Context, j job, output io.Writer) error {
	cmd := asRoot(ctx, s.command(j)...)
	cmd.Dir, cmd.Stdout, cmd.Stderr = j.dir, output, output
	return cmd.Run()
}

// runInGuest runs the guest's jobs in one boot. After each it prints trailer,
// a format for printf with the job's exit status.
func (s *suite) runInGuest(ctx context.Context, trailer string, output io.Writer) error {
	if len(s.guest) == 0 {
		return nil
	}
	kernel, err := qemu.Fetch(ctx, s.kernel, os.Stderr)
	if err != nil {
		return err
	}
	// A hung kernel would never let the tests' own time-outs fire.
	ctx, cancel := context.WithTimeout(ctx, time.Duration(len(s.guest))*s.timeout+time.Minute)
	defer cancel()
	var script strings.Builder
	for _, j := range s.guest {
		fmt.Fprintf(&script, "cd %s && %s; status=$?; [ $status = 0 ] || failed=1; printf %s $status\n",
			qemu.Quote(j.dir), qemu.Quote(s.command(j)...), qemu.Quote(trailer))
	}
	status, err := kernel.Run(ctx, qemu.Command{
		Args:    []string{"sh", "-c", "failed=0\n" + script.String() + "exit $failed"},
		Modules: guest.TestModules,
		Output:  output,
	})
	if err == nil && status != 0 {
		return errFailed
	}
	return err
}

// stream runs the jobs one at a time and shows their output as it is.
func (s *suite) stream(ctx context.Context) error { return s.streamTo(ctx, os.Stdout) }

func (s *suite) streamTo(ctx context.Context, output io.Writer) error {
	var failed error
	for _, j := range s.host {
		if err := s.runOnHost(ctx, j, output); err != nil {
			fmt.Printf("FAIL %s: %v\n", j, err)
			failed = errFailed
		}
	}
	if err := s.runInGuest(ctx, "%.0s", output); err != nil {
		return err
	}
	return failed
}

// test runs the host's jobs beside the guest's and reports on them all.
func (s *suite) test(ctx context.Context) error {
	var (
		mu    sync.Mutex
		total summary
	)
	finish := func(j job, output []byte, took time.Duration, exit error) {
		// After Ctrl-C too, to show which tests were running.
		events, err := goTool(context.WithoutCancel(ctx), bytes.NewReader(output), "tool", "test2json", "-t")
		results := judge(events, errors.Join(exit, err))
		mu.Lock()
		defer mu.Unlock()
		total.add(os.Stdout, j.String(), took, results)
	}

	var lanes errgroup.Group
	lanes.SetLimit(runtime.NumCPU() + 1)
	lanes.Go(func() error {
		pending, began := slices.Clone(s.guest), time.Now()
		split := &splitter{done: func(output []byte, exit error) {
			finish(pending[0], output, time.Since(began), exit)
			pending, began = pending[1:], time.Now()
		}}
		err := s.runInGuest(ctx, trailerFormat, split)
		for len(pending) > 0 {
			split.flush(errors.Join(errors.New("the guest did not finish this package"), err))
		}
		return nil
	})
	for _, j := range s.host {
		lanes.Go(func() error {
			if ctx.Err() != nil {
				return ctx.Err()
			}
			var output bytes.Buffer
			began := time.Now()
			exit := s.runOnHost(ctx, j, &output)
			finish(j, output.Bytes(), time.Since(began), exit)
			return nil
		})
	}
	if err := lanes.Wait(); err != nil {
		return err
	}
	return total.close(os.Stdout)
}
