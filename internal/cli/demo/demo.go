// Package demo runs a small site in network namespaces, changes and breaks it under traffic, and counts the
// connections that this costs.
package demo

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"fairlead/internal/lab"
	"fairlead/internal/site"
	"fairlead/internal/wait"
)

const (
	serviceName = "web"
	// patience bounds each step. It allows for an emulated processor on a busy machine.
	patience  = 5 * time.Minute
	frameTime = 250 * time.Millisecond
)

// Options says how to run the demo.
type Options struct {
	// Program is the path of fairlead, from which the daemons and the commands are run.
	Program string
	// Engines are given to the two balancers in turn.
	Engines []site.Engine
	// HoldTime is how long the router waits for a silent balancer.
	HoldTime time.Duration
	// BFD is the interval of BFD, by which the router notices sooner. With 0 there is none.
	BFD  time.Duration
	View View
}

// Result is what the demo measured.
type Result struct {
	// Connections counts all that were opened, and LongLived those of them that were kept open.
	Connections int `json:"connections"`
	LongLived   int `json:"long_lived"`
	// Broken counts those that were refused, reset, corrupted or never answered.
	Broken  int           `json:"broken"`
	Engines []site.Engine `json:"engines"`
	// Crashed counts those that were open on the application that was killed, and so are not among the Broken.
	Crashed int `json:"crashed"`
	// FailoverSeconds is how long the router went on using the dead balancer.
	FailoverSeconds float64 `json:"failover_seconds"`
	// BFD says whether the router had BFD to notice that by.
	BFD bool `json:"bfd"`
	// PauseSeconds is the longest that a connection waited for an answer.
	PauseSeconds float64 `json:"pause_seconds"`
	// FirstFailure says why the first connection broke.
	FirstFailure string `json:"first_failure,omitempty"`
}

// ErrBroken ends a demo in which a connection broke.
var ErrBroken = errors.New("connections broke")

type demo struct {
	Options
	*lab.Lab
	balancers []*lab.Host
	// The service starts with the backends, loses the last of them, and gains the spare.
	backends []*lab.Host
	spare    *lab.Host
	// traffic is nil until there is some. The view's goroutine reads it too.
	traffic  atomic.Pointer[lab.Traffic]
	failover time.Duration
	// duringCrash is what became of the connections that opened while an application was killed.
	duringCrash lab.Report
}

// Run runs the demo, and leaves nothing behind however it ends.
func Run(ctx context.Context, options Options) (err error) {
	if os.Geteuid() != 0 {
		return errors.New("the demo needs root, to make network namespaces and load BPF programs: run it with sudo")
	}
	defer func() {
		if options.View.Close(); ctx.Err() != nil {
			err = errors.New("the demo was interrupted")
		}
	}()
	l, err := lab.New(lab.Options{
		Fairlead: options.Program, HoldTime: options.HoldTime, BFD: options.BFD,
		AgentKeys: lab.Keys{"grace": "1s"}, ConductorKeys: lab.Keys{"agent_timeout": patience.String()},
	})
	if errors.Is(err, os.ErrPermission) {
		return fmt.Errorf("%w; in a container, the demo needs --privileged", err)
	} else if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, l.Close()) }()

	d := &demo{Options: options, Lab: l}
	if err := d.addHosts(); err != nil {
		return err
	}
	result, err := d.play(ctx)
	if err != nil {
		return fmt.Errorf("%w%s", err, d.complaints())
	}
	if err := d.View.Finish(result); err != nil || result.Broken == 0 {
		return err
	}
	return ErrBroken
}

// complaints returns each daemon's last warnings and errors, since the logs go with the lab.
func (d *demo) complaints() (text string) {
	const most = 3
	for _, h := range d.Hosts {
		lines := slices.DeleteFunc(strings.Split(h.Log(), "\n"), func(line string) bool {
			return !strings.Contains(line, "level=WARN") && !strings.Contains(line, "level=ERROR")
		})
		for _, line := range lines[max(0, len(lines)-most):] {
			text += "\n" + h.Name + ": " + line
		}
	}
	return text
}

func (d *demo) addHosts() error {
	for i, name := range []string{"lb1", "lb2"} {
		engine := d.Engines[i%len(d.Engines)]
		h, err := d.AddHost(lab.HostSpec{Name: name, Roles: []site.Role{site.RoleBalancer}, Engines: []site.Engine{engine}})
		if err != nil {
			return err
		}
		d.balancers = append(d.balancers, h)
	}
	for _, name := range []string{"a", "b", "c", "d"} {
		if _, err := d.AddHost(lab.HostSpec{Name: name, Roles: []site.Role{site.RoleBackend}}); err != nil {
			return err
		}
	}
	all := d.Backends()
	d.backends, d.spare = all[:len(all)-1], all[len(all)-1]
	return nil
}

// service is adaptive unless a balancer runs IPVS, which has only maglev.
func (d *demo) service(backends ...*lab.Host) lab.Service {
	// The backends share one machine, so a slow answer says little about one of them, and CPU use nothing.
	s := lab.Service{Name: serviceName, Backends: backends, Engine: site.IPVS, Keys: lab.Keys{"health": "{fall: 10}"}}
	if !slices.Contains(d.Engines, site.IPVS) {
		s.Engine, s.Keys["table"], s.Keys["fixed_shares"] = site.XDP, string(site.Adaptive), "true"
	}
	return s
}

func (d *demo) play(ctx context.Context) (Result, error) {
	var watcher sync.WaitGroup
	watching, stopWatching := context.WithCancel(ctx)
	defer watcher.Wait()
	defer stopWatching()
	if d.View.Live() {
		watcher.Go(func() { d.watch(watching) })
	}

	for _, step := range []func(context.Context) error{
		d.start, d.fetch, d.crash, func(context.Context) error { return d.connect(ctx) }, d.drain, d.add, d.cut,
	} {
		ctx, cancel := context.WithTimeoutCause(ctx, patience, fmt.Errorf("gave up after %s", patience))
		err := step(ctx)
		if err == nil {
			err = d.dwell(ctx)
		}
		if cancel(); err != nil {
			return Result{}, err
		}
	}
	report := d.traffic.Load().Finish()
	if ctx.Err() != nil {
		// The interruption is what failed the last exchanges.
		return Result{}, ctx.Err()
	}
	return d.result(ctx, report)
}

func (d *demo) watch(ctx context.Context) {
	for pause := frameTime; wait.Sleep(ctx, pause); {
		began := time.Now()
		// Until the conductor answers there is nothing to show.
		if frame, err := d.frame(ctx); err == nil {
			d.View.Show(frame)
		}
		pause = max(frameTime, 4*time.Since(began)) // a slow machine gets fewer frames
	}
}

// dwell gives someone who watches the time to read, and anyone else a line on who serves what.
func (d *demo) dwell(ctx context.Context) error {
	if d.View.Live() {
		wait.Sleep(ctx, 1500*time.Millisecond)
		return context.Cause(ctx)
	}
	if d.traffic.Load() == nil {
		return nil
	}
	frame, err := d.frame(ctx)
	if err == nil {
		d.View.Show(frame)
	}
	return err
}

func (d *demo) result(ctx context.Context, report lab.Report) (Result, error) {
	longLived, crash := len(report.Conns)+report.Renewed, d.duringCrash
	result := Result{
		Connections: longLived + report.Opened + report.Refused + crash.Opened + crash.Refused, LongLived: longLived,
		Broken: report.Broken + report.Refused + crash.Rejected, Crashed: crash.Refused - crash.Rejected,
		FailoverSeconds: seconds(d.failover), BFD: d.BFD > 0, PauseSeconds: seconds(report.LongestPause),
	}
	if report.FirstFailure != nil {
		result.FirstFailure = report.FirstFailure.Error()
	}
	// The engines are those that the agents say they ran, not those that were asked for.
	frame, err := d.frame(ctx)
	for _, b := range frame.Balancers {
		if !slices.Contains(result.Engines, b.Engine) {
			result.Engines = append(result.Engines, b.Engine)
		}
	}
	return result, err
}

func seconds(d time.Duration) float64 { return float64(d.Milliseconds()) / 1000 }
