package lab

import (
	"context"
	"fmt"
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
