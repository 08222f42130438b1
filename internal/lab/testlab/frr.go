package testlab

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"time"

	"fairlead/internal/lab"
	"fairlead/internal/lab/netns"
	"fairlead/internal/wait"
)

// FRRPrograms is the directory of FRR's daemons.
const FRRPrograms = "/usr/lib/frr"

// FRRDaemons is a running FRR: zebra, bgpd and bfdd.
type FRRDaemons struct {
	namespace *netns.Namespace
	dir       string
}

// RunFRR starts FRR with no configuration, for as long as the namespace lasts. Its sockets go in the new directory dir,
// and its log beside that.
func RunFRR(ctx context.Context, n *netns.Namespace, dir string) (*FRRDaemons, error) {
	f := &FRRDaemons{namespace: n, dir: dir}
	if err := errors.Join(os.Mkdir(dir, 0o700), os.WriteFile(filepath.Join(dir, "vtysh.conf"), nil, 0o600)); err != nil {
		return nil, err
	}
	// Each daemon leaves a directory for crash logs here. The mount is the namespace's own.
	if _, err := n.Run(ctx, "mount", "--mkdir", "--types", "tmpfs", "frr", "/var/tmp/frr"); err != nil {
		return nil, err
	}
	// The others connect to zebra, and wait for seconds if it is not there yet.
	for _, daemon := range [][]string{{"zebra"}, {"bfdd", "--bfdctl", dir + "/bfdd.sock"}, {"bgpd"}} {
		if err := f.start(ctx, daemon[0], daemon[1:]); err != nil {
			return nil, fmt.Errorf("start FRR's %s: %w", daemon[0], err)
		}
	}
	return f, nil
}

func (f *FRRDaemons) start(ctx context.Context, name string, options []string) error {
	// FRR insists on this group. A daemon that changed to it by itself would lose its parent-death signal.
	const group = "frrvty"
	path := filepath.Join(f.dir, name)
	args := []string{
		"--regid", group, "--keep-groups", "--pdeathsig", "KILL", filepath.Join(FRRPrograms, name), "--user", "root", "--group", group,
		"--config_file", os.DevNull, "--pid_file", path + ".pid", "--socket", f.dir + "/zserv", "--vty_socket", f.dir, "--vty_port", "0",
		"--log", "stdout", "--log-level", "informational",
	}
	process, err := lab.StartLogged(f.namespace, favoured("setpriv", append(args, options...)...), f.dir+".log")
	if err != nil {
		return err
	}
	for wait.Sleep(ctx, 20*time.Millisecond) {
		if _, err := os.Stat(path + ".vty"); err == nil {
			return nil
		}
		select {
		case <-process.Done():
			return errors.Join(errors.New("it has ended"), process.Wait())
		default:
		}
	}
	return context.Cause(ctx)
}

// favoured returns a command that runs ahead of the lab's other processes, since a real router has processors of its own.
func favoured(program string, args ...string) *exec.Cmd {
	return exec.Command("nice", append([]string{"-n", "-20", program}, args...)...)
}

// Configure adds lines in the form of frr.conf to the running configuration.
func (f *FRRDaemons) Configure(ctx context.Context, lines string) error {
	path := filepath.Join(f.dir, "change.conf")
	if err := os.WriteFile(path, []byte(lines), 0o600); err != nil {
		return err
	}
	_, err := f.vtysh(ctx, "--inputfile", path)
	return err
}

// Ask returns the answer to a command, such as "show bfd peers".
func (f *FRRDaemons) Ask(ctx context.Context, command string) (string, error) {
	return f.vtysh(ctx, "--command", command)
}

func (f *FRRDaemons) vtysh(ctx context.Context, args ...string) (string, error) {
	return f.namespace.Run(ctx, "vtysh", append([]string{"--vty_socket", f.dir, "--config_dir", f.dir}, args...)...)
}

// FRR is a value for lab.Options.NewSpeaker that makes the router run FRR.
func FRR(l *lab.Lab) lab.Speaker { return &frr{lab: l} }

type frr struct {
	lab     *lab.Lab
	daemons *FRRDaemons
	// pending holds the neighbours that FRR has not been told of.
	pending string
}

// FRR hands the kernel plain routes here, like BIRD, and not references to next-hop objects.
const frrConfig = `no zebra nexthop kernel enable
bfd
 profile lab
  receive-interval %[4]d
  transmit-interval %[4]d
 exit
exit
router bgp %[1]d
 bgp router-id %[2]s
 bgp log-neighbor-changes
 no bgp ebgp-requires-policy
 bgp default ipv6-unicast
 bgp bestpath as-path multipath-relax
 timers bgp %[5]d %[3]d
exit
route-map NOTHING deny 1
exit
`

const frrNeighbour = `router bgp %[1]d
 neighbor %[2]s remote-as %[3]d
 neighbor %[2]s passive
 %[4]s
 address-family ipv4 unicast
  neighbor %[2]s route-map NOTHING out
 exit-address-family
 address-family ipv6 unicast
  neighbor %[2]s route-map NOTHING out
 exit-address-family
exit
`

func (f *frr) AddPeer(h *lab.Host) error {
	bfd := ""
	if f.lab.Options.BFD > 0 {
		bfd = fmt.Sprintf("neighbor %[1]s bfd\n neighbor %[1]s bfd profile lab", h.IPv4)
	}
	f.pending += fmt.Sprintf(frrNeighbour, lab.RouterASN, h.IPv4, lab.BalancerASN, bfd)
	return nil
}

func (f *frr) Start(ctx context.Context) (err error) {
	lines := f.pending
	if f.daemons == nil {
		if f.daemons, err = RunFRR(ctx, f.lab.Router.Namespace, filepath.Join(f.lab.Dir, "frr")); err != nil {
			return err
		}
		hold := f.lab.Options.HoldTime / time.Second
		lines = fmt.Sprintf(frrConfig, lab.RouterASN, lab.RouterID, hold, bfdMilliseconds(f.lab), hold/3) + lines
	}
	f.pending = ""
	if lines == "" {
		return nil
	}
	return f.daemons.Configure(ctx, lines)
}
