package testlab

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"time"

	"fairlead/internal/lab"
	"fairlead/internal/lab/netns"
	"fairlead/internal/site"
)

// BIRD returns a value for lab.Options.NewSpeaker that makes the router run the BIRD at path.
func BIRD(path string) func(*lab.Lab) lab.Speaker {
	return func(l *lab.Lab) lab.Speaker { return &bird{lab: l, path: path} }
}

type bird struct {
	lab     *lab.Lab
	path    string
	peers   strings.Builder
	process *netns.Process
}

const birdConfig = `log stderr all;
router id %[1]s;
protocol device { }
protocol bfd { interface "*" { interval %[5]d ms; multiplier 3; }; }
protocol kernel { ipv4 { export all; }; merge paths on; metric %[2]d; }
protocol kernel { ipv6 { export all; }; merge paths on; metric %[2]d; }
template bgp balancer {
	local as %[3]d;
	passive on;
	hold time %[4]d;
	error wait time 1, 1;
	graceful restart aware;
	bfd %[6]s;
	debug { states };
	ipv4 { import all; export none; };
	ipv6 { import all; export none; };
}
`

func (b *bird) AddPeer(h *lab.Host) error {
	fmt.Fprintf(&b.peers, "protocol bgp '%s' from balancer { neighbor %s as %d; }\n", h.Name, h.IPv4, lab.BalancerASN)
	if b.process == nil {
		return nil
	}
	if err := b.writeConfig(); err != nil {
		return err
	}
	return b.process.Signal(syscall.SIGHUP)
}

func (b *bird) writeConfig() error {
	bfd := "off"
	if b.lab.Options.BFD > 0 {
		bfd = "on"
	}
	text := fmt.Sprintf(birdConfig, lab.RouterID, lab.BGPMetric, lab.RouterASN, b.lab.Options.HoldTime/time.Second, bfdMilliseconds(b.lab), bfd)
	return b.lab.WriteFile("bird.conf", text+b.peers.String())
}

// bfdMilliseconds is the interval of the router's BFD, which needs one even if no peer uses it.
func bfdMilliseconds(l *lab.Lab) int64 { return cmp.Or(l.Options.BFD, time.Second).Milliseconds() }

// run starts a BIRD whose configuration, socket and log are named for name.
func (b *bird) run(n *netns.Namespace, name string) (*netns.Process, error) {
	cmd := favoured(b.path, "-f", "-c", name+".conf", "-s", name+".sock")
	cmd.Dir = b.lab.Dir
	return lab.StartLogged(n, cmd, filepath.Join(b.lab.Dir, name+".log"))
}

// Start runs BIRD and waits until it listens, so that no agent has to retry.
func (b *bird) Start(ctx context.Context) (err error) {
	if b.process != nil {
		return nil
	}
	if err := b.writeConfig(); err != nil {
		return err
	}
	b.process, err = b.run(b.lab.Router.Namespace, "bird")
	if err != nil {
		return err
	}
	return b.lab.Await(ctx, func() error {
		conn, err := b.lab.Router.DialContext(ctx, "tcp", "127.0.0.1:179")
		if err != nil {
			return fmt.Errorf("BIRD does not listen: %w", err)
		}
		return conn.Close()
	})
}

// RunBIRD runs a BIRD of its own on a host, for as long as the lab lasts.
func RunBIRD(l *lab.Lab, h *lab.Host, config string) error {
	b, ok := l.Router.Speaker.(*bird)
	if !ok {
		return errNoBIRD
	}
	name := h.Name + ".bird"
	if err := l.WriteFile(name+".conf", config); err != nil {
		return err
	}
	_, err := b.run(h.Namespace, name)
	return err
}

var errNoBIRD = errors.New("the router does not run BIRD")

const announcerConfig = `log stderr all;
router id %[1]s;
protocol device { }
protocol static { ipv4; route %[2]s blackhole; }
protocol bgp { local as %[3]d; neighbor %[4]s as %[5]d; connect delay time 1; connect retry time 1; ipv4 { import none; export all; }; }
`

// Announce makes a host with no role stand in for another make of balancer: it holds an IPv4 VIP, and a BIRD of its own
// announces that until the returned process ends.
func Announce(ctx context.Context, l *lab.Lab, h *lab.Host, vip netip.Addr) (*netns.Process, error) {
	b, ok := l.Router.Speaker.(*bird)
	if !ok {
		return nil, errNoBIRD
	}
	name := h.Name + ".bird"
	// Only a host's first announcement has to set it up.
	if _, err := os.Stat(filepath.Join(l.Dir, name+".conf")); err != nil {
		text := fmt.Sprintf(announcerConfig, h.IPv4, site.Single(vip), lab.BalancerASN, h.Gateway(), lab.RouterASN)
		err := errors.Join(l.WriteFile(name+".conf", text), h.AddAddress("lo", site.Single(vip)), b.AddPeer(h), b.Start(ctx))
		if err != nil {
			return nil, err
		}
	}
	return b.run(h.Namespace, name)
}
