package controlplane

import (
	"bytes"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"net/netip"
	"slices"
	"strings"
	"testing"

	"fairlead/internal/api"
	"fairlead/internal/config"
	"fairlead/internal/envelope"
	"fairlead/internal/lab/labtest"
	"fairlead/internal/report"
	"fairlead/internal/site"
	"fairlead/internal/view"
)

// twoServices has "web" on the backends a and b, and "mail" on c and d.
func twoServices(weightOfC int) string {
	return webWith("ab") + fmt.Sprintf("- {name: mail, addresses: 192.0.2.11, ports: 25, engine: xdp, health: none, backends: "+
		"[{name: c, address: 198.51.100.3, weight: %d}, {name: d, address: 198.51.100.4}]}\n", weightOfC)
}

// tap stands between an agent and the conductor. It keeps the answers, and can put another in the next one's place.
type tap struct {
	*api.Client
	t       *testing.T
	answers [][]byte
	replace func(answer []byte) []byte
}

func (c *lone) tap(agent string) *tap {
	p := &tap{t: c.t}
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		recorder := httptest.NewRecorder()
		c.Relay().ServeHTTP(recorder, r)
		answer, _ := io.ReadAll(recorder.Body) // it is in memory
		p.answers = append(p.answers, answer)
		if p.replace != nil {
			answer, p.replace = p.replace(answer), nil
		}
		w.WriteHeader(recorder.Code)
		_, _ = w.Write(answer)
	}))
	c.t.Cleanup(server.Close)
	var err error
	p.Client, err = api.NewClient(server.URL, "", config.ClientTLS{})
	labtest.Must(c.t, err)
	p.Agent = agent
	return p
}

func (p *tap) view(own bool, have *view.View) *view.View {
	p.t.Helper()
	v, err := p.View(p.t.Context(), own, have, false)
	labtest.Must(p.t, err)
	return v
}

func (p *tap) last() []byte { return p.answers[len(p.answers)-1] }

func TestBackendIsSentOnlyItsOwnServicesAndNotWaitedForOthers(t *testing.T) {
	c := startLone(t, twoServices(1))
	a := c.tap("a")
	first := a.view(true, nil)
	if len(first.Services) != 1 || first.Services[0].Name != "web" || bytes.Contains(a.last(), []byte("192.0.2.11")) {
		t.Fatalf("a's view is %s", a.last())
	}
	applied := func(r *report.Report) { r.Applied, r.OwnView = first.ID, true }
	c.report("a", site.RoleBackend, applied)
	// What the report told the conductor may have changed the view.
	labtest.Eventually(t, "a's view to settle", func() bool {
		first = a.view(true, first)
		c.report("a", site.RoleBackend, applied)
		return c.status().Settled == c.snapshot().Sequence
	})

	sequence := c.apply(twoServices(3), false).Sequence
	labtest.Eventually(t, "the change to settle without a", func() bool { return c.status().Settled >= sequence })
	if a.view(true, first) != first {
		t.Errorf("a was sent %s", a.last())
	}

	c.drain(api.DrainRequest{Host: "b"})
	if p, err := c.Progress(t.Context()); err != nil || !slices.Equal(p.Behind, []string{"a"}) {
		t.Errorf("a change of its own service waits for %v, %v", p.Behind, err)
	}
	if a.view(true, first) == first {
		t.Error("a was not sent the drain")
	}
}

func TestViewIsFetchedWholeAfterAnAnswerThatDoesNotFit(t *testing.T) {
	c := startLone(t, twoServices(1))
	lb, weight := c.tap("lb"), 1
	have := lb.view(false, nil)
	whole := len(lb.last())
	change := func() {
		weight++
		c.apply(twoServices(weight), false)
		labtest.Eventually(t, "the change to end", func() bool {
			p, err := c.Progress(t.Context())
			return err == nil && len(p.Services) == 0 && p.Settled == p.Sequence
		})
	}
	follow := func(what string, requests int) {
		t.Helper()
		before := len(lb.answers)
		have = lb.view(false, have)
		if !envelope.Same(have.Snapshot, c.snapshot()) || len(lb.answers)-before != requests {
			t.Fatalf("%s: after %d requests the view is of snapshot %d; want %d, and %d", what, len(lb.answers)-before, have.Sequence, requests, c.snapshot().Sequence)
		}
	}

	change()
	follow("a change", 1)
	if len(lb.last()) >= whole || bytes.Contains(lb.last(), []byte(`\"slots\"`)) {
		t.Errorf("the change has web's table too: %s", lb.last())
	}
	stale := lb.last()

	change()
	lb.view(false, have) // its answer is lost
	change()
	follow("after a dropped answer", 1)

	change()
	ahead := lb.view(false, have)
	change()
	lb.view(false, ahead)
	overtaking := lb.last()
	for what, replace := range map[string]func([]byte) []byte{
		"an answer that overtook another": func([]byte) []byte { return overtaking },
		"an old answer":                   func([]byte) []byte { return stale },
		"a damaged answer": func(answer []byte) []byte {
			return bytes.Replace(answer, []byte("198.51.100.3"), []byte("198.51.100.9"), 1)
		},
		"half an answer": func(answer []byte) []byte { return answer[:len(answer)/2] },
	} {
		change()
		lb.replace = replace
		follow(what, 2)
	}

	for range 20 {
		change()
	}
	follow("from a view that the conductor has forgotten", 1)
}

func TestIntentIsDecodedOnlyWhenItHasChanged(t *testing.T) {
	c := startLone(t, twoServices(1))
	lb := c.tap("lb")
	first := lb.view(false, nil)
	for _, name := range []string{"a", "b"} {
		c.report(name, site.RoleBackend, func(r *report.Report) { r.Features = report.Features() })
	}
	labtest.Eventually(t, "a snapshot that knows of the agents", func() bool { return c.snapshot().Sequence > first.Sequence })
	second := lb.view(false, first)
	if second.Intent != first.Intent || second.Sequence <= first.Sequence || first.Service("web").Entry("a").Agent != "" {
		t.Errorf("from %+v to %+v", first.Snapshot, second.Snapshot)
	}
	c.apply(twoServices(2), false)
	if third := lb.view(false, second); !envelope.Same(third.Intent, c.snapshot().Intent) {
		t.Errorf("after a change of the file the intent is %+v", third.Intent)
	}
}

func TestLostStateIsAdoptedFromABalancerAndNeverFromABackend(t *testing.T) {
	c := startLone(t, twoServices(1))
	c.apply(twoServices(5), false)
	a, lb := c.tap("a"), c.tap("lb")
	own, whole := a.view(true, nil), lb.view(false, nil)
	c.stop()
	c.write("state/conductor.json", "lost")
	c.start()

	if _, err := a.View(t.Context(), true, own, false); !api.HasCode(err, http.StatusServiceUnavailable) {
		t.Fatalf("before any balancer has offered its snapshot, a backend is answered %v", err)
	}
	lb.view(false, whole)
	own = a.view(true, own)
	if s := c.snapshot(); own.Key != whole.Key || own.Origin != s.Origin || s.Service("mail").Entry("c").Weight != 5 {
		t.Errorf("the site went on from %+v", s)
	}
}

func TestStatusSaysWhenABackendIsListedUnderAnotherName(t *testing.T) {
	c := startLone(t, webWith("ab"))
	at := func(address string) func(*report.Report) {
		return func(r *report.Report) { r.Addresses = []netip.Addr{netip.MustParseAddr(address)} }
	}
	c.report("spare", site.RoleBackend, at("198.51.100.200"))
	c.report("web1", site.RoleBackend, at(fmt.Sprintf("198.51.100.%d", 'a')))
	if !c.warned(`agent web1 takes no packets, since service web calls its host "a"`) || c.warned("spare") {
		t.Errorf("warnings: %q", c.status().Warnings)
	}
}

func TestPrometheusWarningsReachStatus(t *testing.T) {
	prometheus := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		fmt.Fprint(w, `{"status": "success", "warnings": ["remote read failed"], "data": {"resultType": "vector", "result": [{"metric": {"instance": "a"}, "value": [1, "1"]}]}}`)
	}))
	t.Cleanup(prometheus.Close)
	c := startLone(t, webWith("ab"))
	c.write("conductor.yaml", strings.Join([]string{"services: services.yaml", "state: state", "load_interval: 100ms", "prometheus: {url: " + prometheus.URL + ", query: load}"}, "\n"))
	c.restart()
	labtest.Eventually(t, "the warning", func() bool { return c.warned("remote read failed") })
}
