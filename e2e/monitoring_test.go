package e2e

import (
	"cmp"
	"fmt"
	"image/png"
	"math"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"fairlead/internal/api"
	"fairlead/internal/lab"
	"fairlead/internal/lab/labtest"
)

const alertsFile = "../deploy/prometheus/alerts.yaml"

// streamedReports matches once some report has come on a stream. Agents that get none work too, only at more cost.
const streamedReports = `conductor_reports_total\{via="stream"\} [1-9]\S*`

// fetch asks a daemon's metrics address from its own host.
func (s *testSite) fetch(h *lab.Host, path string) (string, error) {
	return h.Run(s.ctx(), labtest.NeedTool(s.t, "curl"), "--noproxy", "*", "-sS", "--fail-with-body", "http://127.0.0.1:7471"+path)
}

// awaitMetrics waits until each pattern matches a whole line of a daemon's metrics, and returns them.
func (s *testSite) awaitMetrics(h *lab.Host, patterns ...string) (text string) {
	s.t.Helper()
	s.await(func() (err error) {
		if text, err = s.fetch(h, "/metrics"); err != nil {
			return err
		}
		for _, pattern := range patterns {
			if !regexp.MustCompile("(?m)^fairlead_" + pattern + "$").MatchString(text) {
				return fmt.Errorf("%s has no metric %s:\n%s", h.Name, pattern, text)
			}
		}
		return nil
	})
	return text
}

func TestMetricsProbesAndPage(t *testing.T) {
	t.Parallel()
	metrics := "127.0.0.1:7471"
	s := newSite(t, lab.Options{BFD: 5 * time.Second, AgentKeys: lab.Keys{"metrics": metrics}, ConductorKeys: lab.Keys{
		"metrics": metrics, "load_interval": "300ms", "prometheus": `{url: "http://127.0.0.1:9090", query: work}`,
	}})
	balancers, backends := s.addBalancers("lb1", "lb2"), s.addBackends("web1", "web2", "web3", "web4")
	for i, h := range backends {
		var scrapes atomic.Int64
		s.export(h, "work", func() float64 { return 0.4 + 0.08*float64(i) + 0.05*math.Sin(float64(scrapes.Add(1))/3+float64(i)) })
	}
	s.startPrometheus(backends)
	s.must(s.WriteServices(lab.Service{Name: "web", Keys: lab.Keys{"table": "adaptive", "buckets": "1024", "fixed_shares": "true"}}))

	s.must(balancers[0].Start(s.ctx()))
	s.awaitMetrics(balancers[0], "agent_ready 0", "agent_in_touch 0")
	if out, err := s.fetch(balancers[0], "/readyz"); err == nil {
		t.Errorf("an agent with no snapshot is ready: %s", out)
	}
	s.must(s.Start(s.ctx()))
	s.awaitServing()
	held := s.dialTo(backends[0], lab.VIP4)
	s.traffic(lab.Load{Idle: 60})
	s.drainBackend(backends[0])
	s.must(held.Exchange(s.ctx(), 64))
	s.steer(balancers[0])
	s.sample(20)

	t.Run("metrics", func(t *testing.T) {
		s := s.on(t)
		const some = ` [1-9]\S*`
		all := s.awaitMetrics(balancers[0], "agent_ready 1", `bgp_session_up\{.*\} 1`, `service_announced\{service="web"\} 1`,
			`service_packets_total\{service="web"\}`+some, `backend_packets_total\{.*\}`+some, `dropped_packets_total\{reason=.*`)
		all += s.awaitMetrics(s.Conductor, "conductor_active 1", streamedReports, `backend_draining\{.*backend="web1".*\} 1`,
			`backend_connections\{.*backend="web1".*\}`+some, `backend_healthy\{.*\} 1`, `backend_load\{.*`)
		current := s.destination(held.Flow).Current
		all += s.awaitMetrics(s.Host(current), `redirector_second_hops_total\{service="web"\}`+some)

		for _, h := range []*lab.Host{balancers[0], backends[0], s.Conductor} {
			text := s.awaitMetrics(h)
			s.exec(h, "sh", "-c", `promtool check metrics < "$0"`, s.writeFile("metrics.txt", text))
			for _, path := range []string{"/livez", "/readyz"} {
				_, err := s.fetch(h, path)
				s.must(err)
			}
			if out, err := s.fetch(h, "/v1/status"); err == nil {
				t.Errorf("the metrics address of %s serves the API: %s", h.Name, out)
			}
		}
		for _, file := range []string{alertsFile, "../docs/monitoring.md"} {
			text, err := os.ReadFile(file)
			s.must(err)
			for _, name := range regexp.MustCompile(`fairlead_\w+`).FindAllString(string(text), -1) {
				if !strings.Contains(all, "# TYPE "+name+" ") && !strings.Contains(name, "filter") {
					t.Errorf("%s names %s, which no daemon has", file, name)
				}
			}
		}
	})

	t.Run("page", func(t *testing.T) {
		s := s.on(t)
		s.await(func() error {
			if b := s.status().Services[0].Backends[0]; b.Load == nil || b.State != api.Draining {
				return fmt.Errorf("web1 is %+v", b)
			}
			return nil
		})
		// The manual's picture comes from here.
		shot := cmp.Or(os.Getenv("FAIRLEAD_SCREENSHOT"), filepath.Join(s.Dir, "page.png"))
		client := s.httpClient(s.Conductor, "unix", s.Conductor.Socket())
		s.await(func() error {
			s.sample(4)
			if _, page, err := request(s.ctx(), client, "GET /", ""); err != nil || !regexp.MustCompile(`From clients<dd>[1-9][0-9.]* [kM]bit/s`).MatchString(page) {
				return fmt.Errorf("the page has no rate from both balancers: %w\n%s", err, page)
			}
			return nil
		})
		dom := s.browse("--screenshot=" + shot)
		s.must(contains("the page", dom, "<h1>The site is well</h1>", "drain web1 as backend", "<h2>web</h2>", "draining", "connections left", "agrees", "data:image/png", "lb2"))
		if colours := countColours(t, shot); colours < 50 {
			t.Errorf("the screenshot has only %d colours", colours)
		}

		s.run(0, "drain", "web1", "--reason", `<b id="bold">new disk</b>`)
		if dom = s.browse(); !strings.Contains(dom, "&lt;b id=") || strings.Contains(dom, "<b ") || strings.Contains(dom, "<script") {
			t.Errorf("a reason is not shown as text:\n%s", dom)
		}
	})
}

// browse opens the status page in Chromium, and returns the document that it made of it.
func (s *testSite) browse(flags ...string) string {
	s.t.Helper()
	token, err := os.ReadFile(filepath.Join(s.Dir, "token"))
	s.must(err)
	return s.exec(s.Conductor, "chromium", append(flags, "--headless", "--no-sandbox", "--disable-gpu", "--no-proxy-server",
		"--disable-background-networking", "--disable-component-update", "--user-data-dir="+filepath.Join(s.Dir, "chromium"),
		"--window-size=1100,1000", "--hide-scrollbars", "--dump-dom",
		fmt.Sprintf("http://any:%s@%v:7470/", strings.TrimSpace(string(token)), s.Conductor.IPv4))...)
}

func countColours(t *testing.T, path string) int {
	file, err := os.Open(path)
	labtest.Must(t, err)
	defer file.Close()
	img, err := png.Decode(file)
	labtest.Must(t, err)
	colours := map[[3]uint32]bool{}
	for y := range img.Bounds().Dy() {
		for x := range img.Bounds().Dx() {
			r, g, b, _ := img.At(x, y).RGBA()
			colours[[3]uint32{r, g, b}] = true
		}
	}
	return len(colours)
}
