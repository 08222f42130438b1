package e2e

import (
	"bufio"
	"bytes"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"

	"fairlead/internal/cli/demo"
	"fairlead/internal/lab/guest"
	"fairlead/internal/lab/labtest"
	"fairlead/internal/lab/netns"
	"fairlead/internal/site"
)

// demoRun is `fairlead demo` in a namespace that stands for the user's machine.
type demoRun struct {
	*netns.Process
	t       *testing.T
	machine *netns.Namespace
	temp    string
	stdout  *os.File
	stderr  bytes.Buffer
}

// terminal is os.Pipe with a pseudo-terminal.
func terminal() (read, write *os.File, err error) {
	if read, err = os.OpenFile("/dev/ptmx", os.O_RDWR|unix.O_NOCTTY, 0); err != nil {
		return nil, nil, err
	}
	number, err := unix.IoctlGetUint32(int(read.Fd()), unix.TIOCGPTN)
	if err = errors.Join(err, unix.IoctlSetPointerInt(int(read.Fd()), unix.TIOCSPTLCK, 0)); err == nil {
		write, err = os.OpenFile(fmt.Sprint("/dev/pts/", number), os.O_WRONLY|unix.O_NOCTTY, 0)
	}
	return read, write, err
}

type pipe func() (read, write *os.File, err error)

func startDemo(t *testing.T, output pipe, path string, args ...string) *demoRun {
	t.Helper()
	d := &demoRun{t: t, machine: labtest.Namespace(t), temp: t.TempDir()}
	read, write, err := output()
	labtest.Must(t, err)
	t.Cleanup(func() { _ = read.Close() })
	cmd := exec.CommandContext(t.Context(), programPath(t), append([]string{"demo"}, args...)...)
	cmd.Env = append(os.Environ(), "TMPDIR="+d.temp, "PATH="+path, "TERM=xterm")
	cmd.Stdout, cmd.Stderr, d.stdout = write, &d.stderr, read
	d.Process, err = d.machine.Start(cmd)
	labtest.Must(t, err, write.Close())
	return d
}

// end waits for the demo, and checks that it has left nothing behind.
func (d *demoRun) end() error {
	d.t.Helper()
	exit := d.Wait()
	files, filesErr := os.ReadDir(d.temp)
	links, linksErr := d.machine.Netlink.LinkList()
	labtest.Must(d.t, filesErr, linksErr)
	if len(files) > 0 {
		d.t.Errorf("files are left: %v", files)
	}
	for _, link := range links {
		if link.Type() == "veth" || link.Type() == "bridge" {
			d.t.Errorf("the device %s is left", link.Attrs().Name)
		}
	}
	if left := d.daemons(); len(left) > 0 {
		d.t.Errorf("processes are left: %q", left)
	}
	if exit != nil {
		return fmt.Errorf("%w: %s", exit, &d.stderr)
	}
	return nil
}

// daemons returns the command lines that name a file of this demo's.
func (d *demoRun) daemons() (found []string) {
	paths, _ := filepath.Glob("/proc/[0-9]*/cmdline") // the pattern is valid
	for _, path := range paths {
		if line, err := os.ReadFile(path); err == nil && bytes.Contains(line, []byte(d.temp)) {
			found = append(found, string(line))
		}
	}
	return found
}

func (d *demoRun) wantSuccess(noticedBy string, engines ...site.Engine) {
	d.t.Helper()
	out, err := io.ReadAll(d.stdout)
	labtest.Must(d.t, err)
	d.t.Logf("%s", out)
	labtest.Must(d.t, d.end(), contains("the output", string(out), "over BGP from lb1, lb2", "203.0.113.2", ", 0 were refused", "fairlead drain c", "fairlead apply", noticedBy))
	lines := strings.Split(strings.TrimSpace(string(out)), "\n")
	for _, line := range lines {
		decode[struct{}](d.t, line)
	}
	result := decode[demo.Result](d.t, lines[len(lines)-1])
	// Either timer runs from the last packet, so it has two thirds to go at least.
	if result.Broken != 0 || result.LongLived < 40 || result.Connections <= result.LongLived || !slices.Equal(result.Engines, engines) ||
		result.FailoverSeconds < 1 || result.FailoverSeconds > 30 || result.PauseSeconds < 1 {
		d.t.Errorf("%+v", result)
	}
}

func TestDemoBreaksNoConnectionAndNeedsNoOtherProgram(t *testing.T) {
	t.Parallel()
	// Longer times than the defaults, since other tests keep the machine busy. Only BFD can notice within the hold time.
	startDemo(t, os.Pipe, "/nowhere", "--json", "--hold-time", "1m", "--bfd", "600ms").wantSuccess("BFD, at 600ms", site.XDP)
}

func TestGuestDemoRunsBothEngines(t *testing.T) {
	guest.Need(t)
	startDemo(t, os.Pipe, os.Getenv("PATH"), "--json", "--engines", "ipvs,xdp", "--hold-time", "12s", "--bfd", "0").wantSuccess("hold timer", site.IPVS, site.XDP)
}

func TestInterruptedDemoLeavesNothingBehind(t *testing.T) {
	t.Parallel()
	ctrlC := func(d *demoRun) error { return d.Signal(syscall.SIGINT) }
	for name, c := range map[string]struct {
		output    pipe
		at        string
		interrupt func(*demoRun) error
	}{
		"Ctrl-C while starting":   {os.Pipe, "1. Start", ctrlC},
		"Ctrl-C in the live view": {terminal, "120 open", ctrlC},
		"closed terminal":         {os.Pipe, "2. Fetch", func(d *demoRun) error { return d.Signal(syscall.SIGHUP) }},
		"closed pipe":             {os.Pipe, "1. Start", func(d *demoRun) error { return d.stdout.Close() }},
	} {
		t.Run(name, func(t *testing.T) {
			d := startDemo(t, c.output, "/nowhere", "--hold-time", "60s")
			lines := bufio.NewScanner(d.stdout)
			for !strings.Contains(lines.Text(), c.at) {
				if !lines.Scan() {
					t.Fatalf("the demo ended before %q: %v", c.at, d.end())
				}
			}
			if c.at != "1. Start" {
				labtest.Must(t, atLeast("daemons", len(d.daemons()), 7))
			}
			labtest.Must(t, c.interrupt(d))
			_, _ = io.Copy(io.Discard, d.stdout) // a terminal ends with an error
			labtest.Must(t, contains("its last words", fmt.Sprint(d.end()), "exit status 1", "interrupted"))
		})
	}
}

func TestDemoRefusesBadFlags(t *testing.T) {
	t.Parallel()
	for _, flags := range [][]string{{"--engines", "nginx"}, {"--engines", ""}, {"--engines", "xdp,xdp,xdp"}, {"--hold-time", "1s"}, {"--bfd", "1ms"}} {
		labtest.Must(t, contains("the refusal", fmt.Sprint(startDemo(t, os.Pipe, "/nowhere", flags...).end()), "exit status 2", flags[0]))
	}
}

func TestGuestDemoSaysThatItNeedsRoot(t *testing.T) {
	guest.Need(t)
	const nobody = 65534
	cmd := exec.CommandContext(t.Context(), programPath(t), "demo")
	cmd.Dir, cmd.SysProcAttr = "/", &syscall.SysProcAttr{Credential: &syscall.Credential{Uid: nobody, Gid: nobody}}
	out, err := cmd.CombinedOutput()
	labtest.Must(t, contains("the refusal", fmt.Sprint(err, string(out)), "exit status 1", "needs root", "sudo"))
}
