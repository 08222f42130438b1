package e2e

import (
	"context"
	"fmt"
	"math"
	"math/rand/v2"
	"net/http"
	"net/http/httputil"
	"net/url"
	"slices"
	"strings"
	"testing"
	"time"

	"fairlead/internal/lab"
	"fairlead/internal/lab/guest"
	"fairlead/internal/lab/labtest"
	"fairlead/internal/site"
)

const churnChanges = 50

// churn makes seeded random planned changes to a service whose buckets are full of long-lived connections.
type churn struct {
	*testSite
	random *rand.Rand
	base   lab.Service
	old    *dense
	// traffic keeps opening short connections.
	traffic *lab.Traffic
	// weights has the backends that are in the services file, and drained those of them that `drain` took out.
	weights map[string]int
	drained map[string]bool
	// bounce moves flows between the balancers.
	bounce func(h *lab.Host, kill bool)
}

// newChurn starts the site, which has the balancers lb1 and lb2, and fills so many buckets.
func newChurn(s *testSite, seed uint64, base lab.Service, buckets int) *churn {
	c := &churn{
		testSite: s, base: base, random: rand.New(rand.NewPCG(seed, 0)),
		weights: map[string]int{"a": 1, "b": 1, "c": 1, "d": 1}, drained: map[string]bool{},
	}
	c.bounce = c.restart
	c.start(c.service())
	c.old = s.fillBuckets(buckets)
	load := lab.Load{Busy: 10, Interval: 500 * time.Millisecond, NewEvery: 50 * time.Millisecond}
	if guest.Inside() {
		// More would starve the daemons of an emulated processor.
		load.Interval, load.NewEvery = 2*time.Second, 500*time.Millisecond
	}
	c.traffic = s.traffic(load)
	return c
}

// churnBuckets is the size of the adaptive table, and the number of a maglev table's buckets that are filled.
const churnBuckets = 128

func churnSite(t *testing.T, agentKeys lab.Keys) *testSite {
	s := newSite(t, lab.Options{AgentKeys: agentKeys})
	s.addBalancers("lb1", "lb2")
	s.addBackends("a", "b", "c", "d", "e", "f", "g")
	return s
}

func churnService(keys lab.Keys) lab.Service {
	if keys["table"] == "adaptive" {
		keys["buckets"] = fmt.Sprint(churnBuckets)
	}
	keys["health"] = "none" // so that every change is a planned one
	return lab.Service{Name: "web", Keys: keys}
}

func (c *churn) service() lab.Service {
	svc := c.base
	svc.Backends, svc.Weights = c.backends(c.isListed), c.weights
	return svc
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
		if len(names) > 0 {
			c.make(kind, names)
			return kind + " " + strings.Join(names, ", ")
		}
	}
}

func (c *churn) make(kind string, names []string) {
	for _, name := range names {
		switch kind {
		case "restart", "kill":
			c.bounce(c.Host(name), kind == "kill")
			return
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
}

// restart ends a balancer's agent and starts it again, as an operator would: while the other carries the traffic.
func (c *churn) restart(h *lab.Host, kill bool) {
	for _, vip := range bothVIPs {
		c.awaitRoute(vip, c.Balancers()...)
	}
	if kill {
		h.Kill()
	} else {
		c.must(h.Stop(c.ctx()))
	}
	c.awaitRoute(lab.VIP4, slices.DeleteFunc(c.Balancers(), func(other *lab.Host) bool { return other == h })...)
	c.old.mustWork("without " + h.Name)
	c.must(h.Start(c.ctx()))
}

// followTime is how long a change may take, however many old connections there are.
const followTime = 15 * time.Second

// rest waits until the balancers' tables follow the weights to within two points, and a drained backend has no bucket.
func (c *churn) rest() {
	c.t.Helper()
	c.await(func() error {
		var weights float64
		for _, h := range c.backends(c.isActive) {
			weights += float64(c.weights[h.Name])
		}
		status := c.status()
		for _, b := range status.Services[0].Backends {
			fair, tolerance := 0.0, 0.0
			if c.isActive(b.Name) {
				fair, tolerance = float64(c.weights[b.Name])/weights, 0.02
			}
			if math.Abs(b.Share-fair) > tolerance {
				return fmt.Errorf("%s has %.1f%% of the buckets, and should have %.1f%%", b.Name, 100*b.Share, 100*fair)
			}
		}
		return atLeast("as the settled snapshot", int(status.Settled), int(status.Snapshot.Sequence))
	})
}

// survive makes the changes, letting the table come to rest after every few, and demands that none costs a connection.
func (c *churn) survive(changes, restEvery int, pace time.Duration) (slowest time.Duration) {
	displaced, longest := 0, 0
	for i := range changes {
		what, next := c.change(), time.After(pace)
		if began := time.Now(); (i+1)%restEvery == 0 {
			c.rest()
			slowest = max(slowest, time.Since(began))
			for name := range c.sample(20) {
				if !c.isActive(name) {
					c.t.Errorf("after change %d (%s), %s still gets new connections", i+1, what, name)
				}
			}
		}
		c.old.mustWork(fmt.Sprintf("after change %d (%s)", i+1, what))
		c.old.renew()
		displaced, longest = displaced+c.old.displaced(), max(longest, c.status().Services[0].LongestList)
		<-next
	}
	report := c.traffic.Finish()
	c.must(report.Err(), atLeast("checks of a connection on a holder", displaced, len(c.old.conns)))
	if changes == churnChanges {
		c.must(atLeast("holders in a bucket", longest, 2))
	}
	c.t.Logf("%d connections and %d short ones, %d snapshots; %d checks on a holder, lists of up to %d; the slowest change took %v",
		len(c.old.conns), report.Opened, c.snapshot().Sequence, displaced, longest, slowest.Round(time.Millisecond))
	return slowest
}

func TestPlannedChangesNeitherWaitNorBreakAConnection(t *testing.T) {
	t.Parallel()
	eachTable(t, func(t *testing.T, keys lab.Keys) {
		c := newChurn(churnSite(t, lab.Keys{"grace": "5s"}), 1, churnService(keys), churnBuckets)
		if slowest := c.survive(labtest.Repeats(12, churnChanges), 1, 0); slowest > followTime {
			t.Errorf("a change took %v", slowest)
		}
	})
}

func TestPlannedChangesBreakNoConnectionWithALateBalancer(t *testing.T) {
	t.Parallel()
	// Changes overlap here, since a table takes several delays to come to rest.
	const delay = 2 * time.Second
	s := churnSite(t, nil)
	s.delaySnapshots(s.Host("lb2"), delay)
	newChurn(s, 2, churnService(adaptive()), churnBuckets/4).survive(labtest.Repeats(20, churnChanges), 10, delay/2)
}

func TestPlannedChangesBreakConnectionsWithoutTheSecondHop(t *testing.T) {
	t.Parallel()
	c := newChurn(churnSite(t, lab.Keys{"second_hop": "false"}), 1, churnService(adaptive()), churnBuckets/4)
	for i := range churnChanges {
		what := c.change()
		c.rest()
		if broken := c.old.check(); len(broken) > 0 {
			t.Logf("change %d (%s) broke %d connections", i+1, what, len(broken))
			return
		}
	}
	t.Error("no connection broke, so the other tests of planned changes show nothing")
}

func TestGuestPlannedChangesOnIPVSNeitherWaitNorBreakAConnection(t *testing.T) {
	guest.Need(t)
	s := newSite(t, emulated("10m"))
	for _, name := range []string{"lb1", "lb2"} {
		s.add(lab.HostSpec{Name: name, Roles: []site.Role{site.RoleBalancer}, Engines: []site.Engine{site.IPVS}})
	}
	s.addBackends("a", "b", "c", "d", "e")
	svc := churnService(lab.Keys{})
	svc.Engine = site.IPVS
	c := newChurn(s, 1, svc, 8)
	// The router moves every flow to the other balancer, which has no entry for it.
	c.bounce = func(h *lab.Host, _ bool) { s.steer(h) }
	c.survive(labtest.Repeats(5, 8), 1, 0)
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
