package lab

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"time"

	"fairlead/internal/lab/netns"
)

// bird is a real BIRD as the router's speaker.
type bird struct {
	router  *Router
	peers   strings.Builder
	process *netns.Process
}

const birdConfig = `log stderr all;
router id %[1]s;
protocol device { }
protocol kernel { ipv4 { export all; }; merge paths on; metric %[2]d; }
protocol kernel { ipv6 { export all; }; merge paths on; metric %[2]d; }
template bgp balancer {
	local as %[3]d;
	passive on;
	hold time %[4]d;
	error wait time 1, 1;
	graceful restart aware;
	debug { states };
	ipv4 { import all; export none; };
	ipv6 { import all; export none; };
}
`

func (b *bird) addPeer(h *Host) error {
	fmt.Fprintf(&b.peers, "protocol bgp '%s' from balancer { neighbor %s as %d; }\n", h.Name, h.IPv4, balancerASN)
	if b.process == nil {
		return nil
	}
	if err := b.writeConfig(); err != nil {
		return err
	}
	return b.process.Signal(syscall.SIGHUP)
}

func (b *bird) writeConfig() error {
	l := b.router.lab
	id, _ := balancerNet.host(1)
	text := fmt.Sprintf(birdConfig, id, bgpMetric, routerASN, l.options.HoldTime/time.Second)
	return l.writeFile("bird.conf", text+b.peers.String())
}

// start runs BIRD and waits until it listens, so that no agent has to retry.
func (b *bird) start(ctx context.Context) (err error) {
	if b.process != nil {
		return nil
	}
	if err := b.writeConfig(); err != nil {
		return err
	}
	l := b.router.lab
	cmd := exec.CommandContext(context.WithoutCancel(ctx), l.options.BIRD, "-f", "-c", "bird.conf", "-s", "bird.sock")
	cmd.Dir = l.Dir
	if b.process, err = startLogged(b.router.Namespace, cmd, filepath.Join(l.Dir, "bird.log")); err != nil {
		return err
	}
	return l.Await(ctx, func() error {
		conn, err := b.router.DialContext(ctx, "tcp", "127.0.0.1:179")
		if err != nil {
			return fmt.Errorf("BIRD does not listen: %w", err)
		}
		return conn.Close()
	})
}

const announcerConfig = `log stderr all;
router id %[1]s;
protocol device { }
protocol static { ipv4; route %[2]s blackhole; }
protocol bgp { local as %[3]d; neighbor %[4]s as %[5]d; connect delay time 1; connect retry time 1; ipv4 { import none; export all; }; }
`

// Announce makes a host with no role stand in for another make of balancer: it holds an IPv4 VIP, and a BIRD of its own
// announces that until the returned process ends. The router must run BIRD too.
func (h *Host) Announce(ctx context.Context, vip netip.Addr) (*netns.Process, error) {
	l, speaker := h.lab, h.lab.Router.speaker
	router, _ := h.subnet.host(1)
	config := h.Name + ".bird.conf"
	if _, err := os.Stat(filepath.Join(l.Dir, config)); err != nil {
		text := fmt.Sprintf(announcerConfig, h.IPv4, single(vip), balancerASN, router, routerASN)
		if err := errors.Join(l.writeFile(config, text), h.AddAddress("lo", single(vip)), speaker.addPeer(h), speaker.start(ctx)); err != nil {
			return nil, err
		}
	}
	cmd := exec.CommandContext(context.WithoutCancel(ctx), l.options.BIRD, "-f", "-c", config, "-s", h.Name+".bird.sock")
	cmd.Dir = l.Dir
	return startLogged(h.Namespace, cmd, h.StateDir()+".log")
}
