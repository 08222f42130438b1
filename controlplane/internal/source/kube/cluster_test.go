package kube

import (
	"context"
	"fmt"
	"log/slog"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"go4.org/netipx"

	"fairlead/controlplane/internal/kubeclient"
	"fairlead/controlplane/internal/source"
	"fairlead/internal/config"
	"fairlead/internal/decide"
	"fairlead/internal/lab/kubelab"
	"fairlead/internal/lab/labtest"
	"fairlead/internal/report"
	"fairlead/internal/site"
	"fairlead/internal/snapshot"
)

func TestMain(m *testing.M) {
	m.Run()
	kubelab.CloseShared()
}

var quiet = slog.New(slog.DiscardHandler)

// connect returns a client with the rights that the manifests give.
func connect(t *testing.T) *kubeclient.Client {
	t.Helper()
	client, err := kubeclient.New(&config.Kubernetes{Kubeconfig: kubelab.Shared(t).Conductor, Namespace: kubelab.Namespace}, quiet)
	labtest.Must(t, err)
	return client
}

// bench is a controller on the shared cluster, and stands in for its conductor. Each has a namespace, a
// class and addresses of its own.
type bench struct {
	*kubelab.User
	t          *testing.T
	number     int32
	controller *Controller
	stop       func()

	mu         sync.Mutex
	cfg        *config.Kubernetes
	services   []site.Service
	created    []string
	deliveries int
	refusal    error
}

var benches atomic.Int32

// newBench returns a bench whose pool has the addresses numbered from 1 to size, and a node with the namespace's name.
func newBench(t *testing.T, size int) *bench {
	t.Helper()
	t.Parallel()
	client := connect(t)
	b := &bench{t: t, number: benches.Add(1)}
	b.User = kubelab.Shared(t).NewUser(t, fmt.Sprint("test", b.number))
	b.CreateNode(b.Namespace, "", b.address(250))
	b.controller, b.cfg = NewController(client, quiet), b.config(1, size)
	return b
}

func (b *bench) address(n int) netip.Addr {
	return netip.AddrFrom4([4]byte{10, 1, byte(b.number), byte(n)})
}

func (b *bench) config(first, last int) *config.Kubernetes {
	v6 := netipx.RangeOfPrefix(netip.MustParsePrefix(fmt.Sprintf("2001:db8:%d::/64", b.number)))
	return &config.Kubernetes{Class: b.Namespace, NodesPerService: 32, Pools: []config.Pool{
		{Name: "main", Addresses: []netipx.IPRange{netipx.IPRangeFrom(b.address(first), b.address(last)), v6}},
	}}
}

func (b *bench) start() {
	ctx, cancel := context.WithCancel(context.Background())
	var running sync.WaitGroup
	running.Go(func() { b.controller.Run(ctx, b) })
	b.stop = func() { cancel(); running.Wait() }
	b.t.Cleanup(b.stop)
}

func (b *bench) locked(f func()) {
	b.mu.Lock()
	defer b.mu.Unlock()
	f()
}

func (b *bench) configure(cfg *config.Kubernetes) { b.locked(func() { b.cfg = cfg }) }

func (b *bench) Site() (known source.Site) {
	b.locked(func() {
		known = source.Site{Config: &config.Conductor{Kubernetes: b.cfg}, File: &site.Spec{}, Given: site.Contribution{Services: b.services}}
		// Its one balancer has announced every Service before that is even made.
		balancer := decide.Agent{Report: &report.Report{Name: "lb", Engines: []site.Engine{site.XDP}}}
		for _, name := range b.created {
			balancer.Services = append(balancer.Services, report.Service{Name: b.Namespace + "/" + name, Announced: true})
		}
		known.Snapshot, known.Agents = &snapshot.Snapshot{}, []decide.Agent{balancer}
	})
	return known
}

func (b *bench) Contribute(_ context.Context, _, next site.Contribution) (err error) {
	b.locked(func() {
		b.deliveries, err = b.deliveries+1, b.refusal
		if err == nil {
			b.services = next.Services
		}
	})
	return err
}

func (*bench) Drain(context.Context, string, []site.Drain) error { return nil }
func (*bench) Judge(map[site.Membership]site.Verdict)            {}
func (*bench) Warn(string, error)                                {}

func (b *bench) served() (services []site.Service) {
	b.locked(func() { services = b.services })
	return services
}

// create makes a Service of the bench's class, on port 80.
func (b *bench) create(name, annotations, spec string) {
	b.t.Helper()
	b.locked(func() { b.created = append(b.created, name) })
	b.CreateService(name, annotations, "loadBalancerClass: "+b.Namespace+", ports: [{port: 80}], "+spec)
}

// await waits until the conductor has a service that satisfies cond.
func (b *bench) await(name, what string, cond func(site.Service) bool) {
	b.t.Helper()
	labtest.Eventually(b.t, name+" "+what, func() bool {
		return slices.ContainsFunc(b.served(), func(svc site.Service) bool { return svc.Name == b.Namespace+"/"+name && cond(svc) })
	})
}

// awaitAddress waits until a Service has just the address with that number, in its status and in the conductor.
func (b *bench) awaitAddress(name string, n int) {
	b.t.Helper()
	want := []netip.Addr{b.address(n)}
	b.await(name, fmt.Sprint("at ", want), func(svc site.Service) bool { return slices.Equal(svc.Addresses, prefixes(want)) })
	if got := b.Services()[name].Addresses(); !slices.Equal(got, want) {
		b.t.Fatalf("the status of %s has %v, want %v", name, got, want)
	}
}

// writes returns the controller's writes to the bench's namespace.
func (b *bench) writes() []string {
	b.t.Helper()
	all, err := b.Writes()
	labtest.Must(b.t, err)
	return slices.DeleteFunc(all, func(write string) bool { return !strings.Contains(write, " "+b.Namespace+"/") })
}
