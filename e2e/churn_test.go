package e2e

import (
	"context"
	"fmt"
	"math/rand/v2"
	"net/http"
	"net/http/httputil"
	"net/url"
	"slices"
	"strings"
	"testing"
	"time"

	"fairlead/internal/lab"
	"fairlead/internal/snapshot"
)

const churnChanges = 50

// churn makes seeded random planned changes to an adaptive service under 2,000 connections.
type churn struct {
	*testSite
	random  *rand.Rand
	traffic *lab.Traffic
	// weights has the backends that are in the services file, and drained those of them that `drain` took out.
	weights map[string]int
	drained map[string]bool
}

func newChurn(t *testing.T, seed uint64, agentKeys lab.Keys, prepare func(*testSite)) *churn {
	c := &churn{
		testSite: newSite(t, lab.Options{AgentKeys: agentKeys}), random: rand.New(rand.NewPCG(seed, 0)),
		weights: map[string]int{"a": 1, "b": 1, "c": 1, "d": 1}, drained: map[string]bool{},
	}
	c.addBalancers("lb1", "lb2")
	c.addBackends("a", "b", "c", "d", "e", "f", "g")
	if prepare != nil {
		prepare(c.testSite)
	}
	c.start(c.service())
	c.traffic = c.testSite.traffic(lab.Load{Busy: 150, Idle: 1850, Interval: 500 * time.Millisecond, NewEvery: 20 * time.Millisecond})
	return c
}

func (c *churn) service() lab.Service {
	keys := adaptive()
	keys["health"] = "none" // so that every change is a planned one
	return lab.Service{Name: "web", Backends: c.backends(c.isListed), Weights: c.weights, Keys: keys}
}

func (c *churn) isListed(name string) bool { return c.weights[name] > 0 }
func (c *churn) isActive(name string) bool { return c.isListed(name) && !c.drained[name] }

func (c *churn) backends(match func(name string) bool) []*lab.Host {
	return slices.DeleteFunc(c.Backends(), func(h *lab.Host) bool { return !match(h.Name) })
}

// pick returns up to n of the backends that match.
func (c *churn) pick(n int, match func(name string) bool) []string {
	names := lab.Names(c.backends(match))
	c.random.Shuffle(len(names), func(i, j int) { names[i], names[j] = names[j], names[i] })
	return names[:max(0, min(n, len(names)))]
}

// change makes one change without waiting for it, and says which.
func (c *churn) change() string {
	const fewest = 2
	for {
		var kind string
		var names []string
		spare := len(c.backends(c.isActive)) - fewest
		switch c.random.IntN(7) {
		case 0:
			kind, names = "add", c.pick(2, func(name string) bool { return !c.isListed(name) })
		case 1:
			kind, names = "remove", c.pick(min(1, spare), c.isActive)
		case 2:
			kind, names = "drain", c.pick(min(3, spare), c.isActive)
		case 3:
			kind, names = "undrain", c.pick(3, func(name string) bool { return c.drained[name] })
		case 4:
			kind, names = "reweight", c.pick(2, c.isActive)
		case 5:
			kind, names = "restart", []string{c.Balancers()[c.random.IntN(2)].Name}
		case 6:
			kind, names = "kill", []string{c.Balancers()[c.random.IntN(2)].Name}
		}
		if len(names) > 0 && c.make(kind, names) {
			return kind + " " + strings.Join(names, ", ")
		}
	}
}

func (c *churn) make(kind string, names []string) bool {
	for _, name := range names {
		switch kind {
		case "restart", "kill":
			return c.bounce(c.Host(name), kind == "kill")
		case "drain", "undrain":
			c.drained[name] = kind == "drain"
			c.run(0, kind, name)
		case "remove":
			delete(c.weights, name)
		default:
			c.weights[name] = 1 + c.random.IntN(4)
		}
	}
	if !strings.HasSuffix(kind, "drain") {
		c.must(c.WriteServices(c.service()))
		c.run(0, "apply", c.ServicesFile())
	}
	return true
}

// bounce ends a balancer's agent and starts it again, as an operator would: while the other carries the traffic.
func (c *churn) bounce(h *lab.Host, kill bool) bool {
	for _, vip := range bothVIPs {
		c.awaitRoute(vip, c.Balancers()...)
	}
	if kill {
		h.Kill()
	} else {
		c.must(h.Stop(c.ctx()))
	}
	c.awaitRoute(lab.VIP4, slices.DeleteFunc(c.Balancers(), func(other *lab.Host) bool { return other == h })...)
	c.traffic.Check()
	c.must(h.Start(c.ctx()))
	return true
}

// rest waits until the table has gone as far as it can, and returns the number of buckets that are pinned. What is
// missing from the backends' fair shares must be no more than that.
func (c *churn) rest() (pinned int) {
	c.t.Helper()
	c.await(func() error {
		web := c.status().Services[0]
		if pinned = web.Pinned; web.Moving > 0 {
			return fmt.Errorf("%d buckets are still moving", web.Moving)
		}
		var weights, excess float64
		for _, h := range c.backends(c.isActive) {
			weights += float64(c.weights[h.Name])
		}
		for _, b := range web.Backends {
			fair := 0.0
			if c.isActive(b.Name) {
				fair = float64(c.weights[b.Name]) / weights
			}
			excess += max(0, (b.Share-fair)*float64(web.Buckets)-1)
		}
		if excess > float64(pinned) {
			return fmt.Errorf("%.0f buckets are with the wrong backend, and only %d are reported pinned", excess, pinned)
		}
		return nil
	})
	return pinned
}

// renewDisplaced replaces this share of the connections that need the second hop, and returns how many there were.
// With two connections to a bucket, a table could hardly move unless they came to an end.
func (c *churn) renewDisplaced(share float64) (displaced int) {
	finder := snapshot.NewFinder(c.snapshot())
	c.traffic.Renew(func(conn lab.ConnReport) bool {
		to, err := finder.Find(conn.Flow)
		if c.must(err); to.Current == conn.Backend {
			return false
		}
		displaced++
		return rand.Float64() < share // not c.random, whose sequence must not depend on timing
	})
	return displaced
}

// survive makes the changes, letting the table come to rest after every few, and demands that none costs a connection.
func (c *churn) survive(restEvery int, pace time.Duration) {
	displaced, pinned := 0, 0
	for i := range churnChanges {
		what, next := c.change(), time.After(pace)
		if (i+1)%restEvery == 0 && c.rest() > 0 {
			pinned++
		}
		if err := c.traffic.Check().Err(); err != nil {
			c.t.Fatalf("after change %d (%s): %v", i+1, what, err)
		}
		displaced += c.renewDisplaced(0.4)
		<-next
	}
	// Once the connections that pin buckets are gone, every change completes.
	c.await(func() error {
		c.renewDisplaced(1)
		if n := c.rest(); n > 0 {
			return fmt.Errorf("%d buckets stay pinned", n)
		}
		return nil
	})
	report := c.traffic.Finish()
	c.must(report.Err(), atLeast("checks of a connection over its second hop", displaced, 1000), atLeast("new connections", report.Opened, 100))
	c.t.Logf("%d snapshots; %d of %d rests had pinned buckets; %d checks over a second hop; %d connections renewed and %d short ones",
		c.snapshot().Sequence, pinned, churnChanges/restEvery, displaced, report.Renewed, report.Opened)
}

func TestPlannedChangesBreakNoConnection(t *testing.T) {
	t.Parallel()
	newChurn(t, 1, nil, nil).survive(1, 0)
}

func TestPlannedChangesBreakNoConnectionWithALateBalancer(t *testing.T) {
	t.Parallel()
	// Changes overlap here, since a table takes several delays to come to rest.
	const delay = 2 * time.Second
	newChurn(t, 2, nil, func(s *testSite) { s.delaySnapshots(s.Host("lb2"), delay) }).survive(10, delay/2)
}

func TestPlannedChangesBreakConnectionsWithoutTheSecondHop(t *testing.T) {
	t.Parallel()
	c := newChurn(t, 1, lab.Keys{"second_hop": "false"}, nil)
	for i := range churnChanges {
		what := c.change()
		c.rest()
		c.ready()
		if report := c.traffic.Check(); report.Broken > 0 {
			t.Logf("change %d (%s) broke %d connections", i+1, what, report.Broken)
			return
		}
	}
	t.Error("no connection broke, so the other tests of planned changes show nothing")
}

// delaySnapshots puts a proxy between a host's agent and the conductor, which holds back each snapshot.
func (s *testSite) delaySnapshots(h *lab.Host, delay time.Duration) {
	s.t.Helper()
	listener, err := h.Listen("tcp", "127.0.0.1:0")
	s.must(err)
	transport := &http.Transport{DialContext: h.DialContext}
	server := &http.Server{ReadHeaderTimeout: time.Minute, Handler: &httputil.ReverseProxy{
		Transport: transport,
		Rewrite: func(r *httputil.ProxyRequest) {
			r.SetURL(&url.URL{Scheme: "http", Host: s.ConductorAddress().String()})
		},
		ModifyResponse: func(r *http.Response) error {
			if r.Request.Method == http.MethodGet && r.StatusCode == http.StatusOK {
				ctx, cancel := context.WithTimeout(r.Request.Context(), delay)
				defer cancel()
				<-ctx.Done()
			}
			return nil
		},
		ErrorHandler: func(w http.ResponseWriter, _ *http.Request, _ error) { w.WriteHeader(http.StatusBadGateway) },
	}}
	go func() { _ = server.Serve(listener) }() // until the clean-up
	s.t.Cleanup(func() {
		s.must(server.Close())
		transport.CloseIdleConnections()
	})
	h.Keys = lab.Keys{"conductor": "http://" + listener.Addr().String()}
}
