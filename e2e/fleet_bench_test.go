package e2e

import (
	"context"
	"fmt"
	"math/rand/v2"
	"net"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"fairlead/internal/api"
	"fairlead/internal/config"
	"fairlead/internal/lab"
	"fairlead/internal/lab/labtest"
	"fairlead/internal/report"
	"fairlead/internal/site"
	"fairlead/internal/view"
	"fairlead/internal/wait"
)

const (
	// idleTime is how long a daemon is watched for its idle cost. It spans a round of load feedback.
	idleTime = 30 * time.Second
	// warmTime lets the work of its start end first.
	warmTime = 10 * time.Second
)

// fleetServices returns a file of services with ten backends each, which are named h0, h1 and so on, and do not exist.
func fleetServices(services int, engine site.Engine, table site.Table) string {
	var text strings.Builder
	text.WriteString("services:\n")
	for n := range services {
		fmt.Fprintf(&text, "- {name: s%d, addresses: 198.18.%d.%d, ports: 80, engine: %s, table: %s, health: none, backends: [", n, n/250, 1+n%250, engine, table)
		for i := 10 * n; i < 10*n+10; i++ {
			fmt.Fprintf(&text, "{name: h%d, address: 198.19.%d.%d}, ", i, i/250, 1+i%250)
		}
		text.WriteString("]}\n")
	}
	return text.String()
}

// procNumber returns the number that follows a label in a file of a process.
func procNumber(tb testing.TB, pid int, file, label string) (n float64) {
	tb.Helper()
	text, err := os.ReadFile(fmt.Sprintf("/proc/%d/%s", pid, file))
	labtest.Must(tb, err)
	_, rest, _ := strings.Cut(string(text), label)
	_, err = fmt.Sscan(rest, &n)
	labtest.Must(tb, err)
	return n
}

func peakMB(tb testing.TB, pid int) float64 { return procNumber(tb, pid, "status", "VmHWM:") / 1024 }

// idleCores returns the processor time that each process takes in idleTime, as a part of one core.
func idleCores(tb testing.TB, pids ...int) []float64 {
	cores := make([]float64, len(pids))
	add := func(sign float64) {
		for i, pid := range pids {
			const schedulerClock = 2
			var used unix.Timespec
			labtest.Must(tb, unix.ClockGettime(int32(^pid<<3|schedulerClock), &used))
			cores[i] += sign * float64(used.Nano()) / float64(idleTime)
		}
	}
	add(-1)
	time.Sleep(idleTime)
	add(+1)
	return cores
}

// mockAgent follows a conductor as an agent does, with the same client, and has no kernel to program.
type mockAgent struct {
	client  *api.Client
	role    site.Role
	applied atomic.Pointer[view.View]
	changed chan struct{}
}

func (a *mockAgent) follow(ctx context.Context) {
	for ctx.Err() == nil {
		have := a.applied.Load()
		next, err := a.client.View(ctx, a.role == site.RoleBackend, have, true)
		if err != nil {
			wait.Sleep(ctx, time.Second)
		} else if next != have {
			a.applied.Store(next)
			wait.Wake(a.changed)
		}
	}
}

func (a *mockAgent) report(ctx context.Context) {
	var reporter api.Reporter
	defer reporter.Close()
	var receipt report.Receipt
	for serial := uint64(1); ctx.Err() == nil; serial++ {
		select {
		case <-a.changed:
		case <-time.After(receipt.Pause(time.Now())):
		}
		v := a.applied.Load()
		if v == nil {
			continue
		}
		r := &report.Report{
			Name: a.client.Agent, Roles: []site.Role{a.role}, Version: "mock", Run: "mock", Serial: serial, Clock: time.Now(),
			Features: report.Features(), Applied: v.ID, OwnView: v.ViewOf != "", Synced: true,
		}
		if a.role == site.RoleBackend {
			r.Load, r.Usage = new(rand.Float64()), &site.Usage{
				Settled: min(receipt.Settled, v.Sequence), Services: map[string]map[int]uint32{}, Strays: map[string]map[int]uint32{},
			}
		}
		for i := range v.Services {
			if svc := &v.Services[i]; a.role == site.RoleBalancer {
				r.Services = append(r.Services, report.Service{Name: svc.Name, Engine: site.XDP, Announced: true, Packets: serial, Bytes: serial})
			} else if svc.Entry(r.Name) != nil {
				r.Usage.Services[svc.Name], r.Usage.Strays[svc.Name] = map[int]uint32{}, map[int]uint32{}
			}
		}
		if answer, err := reporter.Send(ctx, a.client, r); err == nil {
			receipt = answer
		}
	}
}

// mockFleet is a real conductor on loopback, with mock agents in this process.
type mockFleet struct {
	b   *testing.B
	url string
	pid int
}

func startMockFleet(b *testing.B, program, services string) *mockFleet {
	dir := b.TempDir()
	free, err := new(net.ListenConfig).Listen(b.Context(), "tcp", "127.0.0.1:0")
	labtest.Must(b, err)
	labtest.Must(b, free.Close())
	for name, text := range map[string]string{
		"services.yaml": services, "token": strings.Repeat("t", 32),
		"conductor.yaml": fmt.Sprintf("services: services.yaml\nstate: state\ntoken_file: token\nlisten: %v\n", free.Addr()),
	} {
		labtest.Must(b, os.WriteFile(filepath.Join(dir, name), []byte(text), 0o600))
	}
	conductor := exec.CommandContext(b.Context(), program, "conductor", "--config", filepath.Join(dir, "conductor.yaml"))
	labtest.Must(b, conductor.Start())
	b.Cleanup(func() { _ = conductor.Wait() }) // it is killed
	return &mockFleet{b, "http://" + free.Addr().String(), conductor.Process.Pid}
}

func (f *mockFleet) client(agent string) *api.Client {
	client, err := api.NewClient(f.url, site.Secret(strings.Repeat("t", 32)), config.ClientTLS{})
	labtest.Must(f.b, err)
	f.b.Cleanup(client.Close)
	client.Agent = agent
	return client
}

// add starts agents that have a view already, unless it is nil. They start a millisecond apart, since a process that
// dials for thousands at once runs out of ports and descriptors.
func (f *mockFleet) add(role site.Role, prefix string, n int, stored *view.View) {
	var running sync.WaitGroup
	f.b.Cleanup(running.Wait)
	for i := range n {
		a := &mockAgent{client: f.client(fmt.Sprint(prefix, i)), role: role, changed: make(chan struct{}, 1)}
		a.applied.Store(stored)
		running.Go(func() { a.report(f.b.Context()) })
		running.Go(func() { a.follow(f.b.Context()) })
		time.Sleep(time.Millisecond)
	}
}

// await polls the site's progress, more finely than labtest.Eventually would.
func (f *mockFleet) await(client *api.Client, done func(api.Progress) bool) {
	for start := time.Now(); ; time.Sleep(50 * time.Millisecond) {
		p, err := client.Progress(f.b.Context())
		if err == nil && p.Settled == p.Sequence && done(p) {
			return
		}
		if time.Since(start) > 10*labtest.Patience {
			f.b.Fatalf("the site is at snapshot %d, and has settled %d: %v", p.Sequence, p.Settled, err)
		}
	}
}

// BenchmarkFleet drains one backend of a site with ten backends to a service, and a balancer to 250 backends.
func BenchmarkFleet(b *testing.B) {
	b.Run("release/500-agents", func(b *testing.B) { measureDrain(b, measureIdleFleet(b, releasePath(b), 500)) })
	b.Run("500-agents", func(b *testing.B) { measureDrain(b, measureIdleFleet(b, programPath(b), 500)) })
	// One process cannot hold a whole snapshot for each of so many agents, as a drain would have it do.
	b.Run("5000-agents-of-release", func(b *testing.B) { measureIdleFleet(b, releasePath(b), 5000) })
	b.Run("5000-agents", func(b *testing.B) { measureDrain(b, measureIdleFleet(b, programPath(b), 5000)) })
}

func measureIdleFleet(b *testing.B, program string, backends int) *mockFleet {
	f := startMockFleet(b, program, fleetServices(backends/10, site.XDP, site.Maglev))
	operator := f.client("")
	var shared *view.View
	if program == releasePath(b) {
		labtest.Eventually(b, "the first snapshot", func() bool {
			shared, _ = operator.View(b.Context(), false, nil, false) // nil until the conductor listens
			return shared != nil
		})
	}
	f.add(site.RoleBalancer, "lb", backends/250, shared)
	f.add(site.RoleBackend, "h", backends, shared)
	labtest.Eventually(b, "every agent's report", func() bool {
		status, err := operator.Status(b.Context())
		return err == nil && len(status.Agents) == backends+backends/250
	})
	f.await(operator, func(p api.Progress) bool { return len(p.Services) == 0 })
	time.Sleep(warmTime)
	received := procNumber(b, os.Getpid(), "io", "rchar:")
	b.ReportMetric(idleCores(b, f.pid)[0], "idle-cores")
	b.ReportMetric((procNumber(b, os.Getpid(), "io", "rchar:")-received)/1e6/idleTime.Seconds(), "idle-MB/s")
	b.ReportMetric(0, "ns/op")
	return f
}

func measureDrain(b *testing.B, f *mockFleet) {
	operator := f.client("")
	received, start := procNumber(b, os.Getpid(), "io", "rchar:"), time.Now()
	_, err := operator.Drain(b.Context(), &api.DrainRequest{Host: "h7"})
	labtest.Must(b, err)
	f.await(operator, func(api.Progress) bool { return true })
	b.ReportMetric(time.Since(start).Seconds(), "s-until-settled")
	f.await(operator, func(p api.Progress) bool { return len(p.Services) == 0 && p.Drains[0].Done })
	b.ReportMetric(time.Since(start).Seconds(), "s-until-done")
	b.ReportMetric((procNumber(b, os.Getpid(), "io", "rchar:")-received)/1e6, "MB/drain")
	b.ReportMetric(peakMB(b, f.pid), "conductor-peak-MB")
}

// eachBuild runs a benchmark on the release, and then on today's program.
func eachBuild(b *testing.B, measure func(b *testing.B, program string)) {
	b.Run("release", func(b *testing.B) { measure(b, releasePath(b)) })
	b.Run("current", func(b *testing.B) { measure(b, programPath(b)) })
}

// defaultTimers undoes what newSite does to make tests quick.
func defaultTimers(program string) lab.Options {
	return lab.Options{
		Fairlead: program, AgentKeys: lab.Keys{"grace": "", "linger": "", "repair_interval": ""},
		ConductorKeys: lab.Keys{"agent_timeout": "", "load_interval": ""},
	}
}

// BenchmarkFleetOfAdaptiveServices has a real backend serve one of 1,000 services.
func BenchmarkFleetOfAdaptiveServices(b *testing.B) {
	eachBuild(b, func(b *testing.B, program string) {
		s := newSite(b, defaultTimers(program))
		h := s.addBackends("h0")[0]
		s.writeFile("services.yaml", strings.Replace(fleetServices(1000, site.XDP, site.Adaptive), "198.19.0.1}", h.IPv4.String()+"}", 1))
		s.must(s.Start(s.ctx()))
		s.awaitReport(h, func(r report.Report) error { return atLeast("snapshots applied", int(r.Applied.Sequence), 1) })
		conductor, backend := s.Conductor.Daemon().Pid(), h.Daemon().Pid()
		time.Sleep(warmTime)
		cores := idleCores(b, conductor, backend)
		b.ReportMetric(cores[0], "conductor-idle-cores")
		b.ReportMetric(cores[1], "backend-idle-cores")
		b.ReportMetric(peakMB(b, conductor), "conductor-peak-MB")
		b.ReportMetric(peakMB(b, backend), "backend-peak-MB")
		b.ReportMetric(0, "ns/op")
	})
}

// BenchmarkFleetReports counts what a real backend with 100,000 connections sends its conductor while no change is pending.
func BenchmarkFleetReports(b *testing.B) {
	eachBuild(b, func(b *testing.B, program string) {
		s := newSite(b, defaultTimers(program))
		s.addBalancers("lb1")
		h := s.addBackends("a")[0]
		s.start(lab.Service{Name: "web", Ports: []uint16{lab.HTTPPort, parkingPort}, Keys: lab.Keys{"table": "adaptive"}})
		s.park(h, 100_000)
		s.await(func() error {
			return atLeast("connections", int(s.status().Services[0].Backends[0].Connections), 100_000)
		})
		time.Sleep(warmTime)
		sent := s.bytesToConductor(h)
		b.ReportMetric(idleCores(b, h.Daemon().Pid())[0], "backend-idle-cores")
		b.ReportMetric((s.bytesToConductor(h)-sent)/1e3/idleTime.Seconds(), "kB/s")
		b.ReportMetric(0, "ns/op")
	})
}

// bytesToConductor sums what a host has sent on its open connections to the conductor.
func (s *testSite) bytesToConductor(h *lab.Host) (total float64) {
	for field := range strings.FieldsSeq(s.exec(h, "ss", "-tin", "dst", s.ConductorAddress().String())) {
		var n float64
		if _, err := fmt.Sscanf(field, "bytes_sent:%f", &n); err == nil {
			total += n
		}
	}
	return total
}

const parkingPort = 9000

// park opens connections to a backend that stay in its listeners' queues, where they need no file descriptor. The client
// closes its ends in repair mode, which sends nothing.
func (s *testSite) park(h *lab.Host, n int) {
	s.must(h.Sysctl("net/core/somaxconn", fmt.Sprint(2*n)))
	s.must(h.Do(func() error {
		fd, err := unix.Socket(unix.AF_INET6, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
		s.must(err, unix.Bind(fd, &unix.SockaddrInet6{Port: parkingPort}), unix.Listen(fd, 2*n))
		s.t.Cleanup(func() { _ = unix.Close(fd) })
		return nil
	}))
	for i := range n {
		vip := bothVIPs[i%2]
		from := net.TCPAddrFromAddrPort(netip.AddrPortFrom(s.Client.AddressFor(vip), uint16(2000+i/2)))
		conn, err := s.Client.DialWith(s.t.Context(), &net.Dialer{LocalAddr: from, Timeout: labtest.Patience}, "tcp", netip.AddrPortFrom(vip, parkingPort).String())
		s.must(err)
		raw, err := conn.(*net.TCPConn).SyscallConn() //nolint:forcetypeassert // It was dialled as TCP.
		s.must(err)
		s.must(raw.Control(func(fd uintptr) { s.must(unix.SetsockoptInt(int(fd), unix.IPPROTO_TCP, unix.TCP_REPAIR, 1)) }), conn.Close())
	}
}
