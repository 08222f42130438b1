package e2e

import (
	"fmt"
	"math"
	"net/http"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"fairlead/internal/lab"
	"fairlead/internal/lab/labtest"
	"fairlead/internal/site"
)

const exporterPort = 9100

// startPrometheus runs a server beside the conductor that scrapes these hosts.
func (s *testSite) startPrometheus(hosts []*lab.Host) func() {
	s.t.Helper()
	var targets []string
	for _, h := range hosts {
		targets = append(targets, fmt.Sprintf(`"%v:%d"`, h.IPv4, exporterPort))
	}
	file := s.writeFile("prometheus.yml", "global: {scrape_interval: 250ms, scrape_timeout: 250ms}\n"+
		"scrape_configs: [{job_name: web, static_configs: [{targets: ["+strings.Join(targets, ", ")+"]}]}]\n")
	server, err := s.Conductor.Namespace.Start(exec.Command(labtest.NeedTool(s.t, "prometheus"),
		"--config.file="+file, "--storage.tsdb.path="+filepath.Join(s.Dir, "prometheus"), "--web.listen-address=127.0.0.1:9090"))
	s.must(err)
	s.t.Cleanup(server.Kill)
	return server.Kill
}

// export serves one gauge on a host.
func (s *testSite) export(h *lab.Host, name string, value func() float64) {
	s.t.Helper()
	listener, err := h.Listen("tcp", fmt.Sprint(":", exporterPort))
	s.must(err)
	server := &http.Server{ReadHeaderTimeout: time.Minute, Handler: http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("Content-Type", "text/plain; version=0.0.4")
		fmt.Fprintln(w, name, value())
	})}
	go func() { _ = server.Serve(listener) }()
	s.t.Cleanup(func() { _ = server.Close() })
}

// A backend's load is its part of the connections last opened, over its capacity.
func TestUnequalBackendsConvergeByLoadFromPrometheus(t *testing.T) {
	t.Parallel()
	s := newSite(t, lab.Options{ConductorKeys: lab.Keys{
		"load_interval": "500ms", "prometheus": `{url: "http://127.0.0.1:9090", query: work}`,
	}})
	s.addBalancers("lb1")
	backends, capacity := s.addBackends("a", "b", "c"), []float64{1, 2, 3}
	var loads atomic.Pointer[[]float64]
	loads.Store(&[]float64{math.NaN(), math.NaN(), math.NaN()})
	for i, h := range backends {
		s.export(h, "work", func() float64 { return (*loads.Load())[i] })
	}
	stopPrometheus := s.startPrometheus(backends)
	s.start(lab.Service{Name: "web", Keys: lab.Keys{"table": "adaptive", "buckets": "4096"}})
	traffic := s.traffic(lab.Load{Idle: 100})

	s.await(func() error {
		served, now := map[string]float64{}, make([]float64, len(backends))
		for range 300 {
			answer, err := s.Client.Ask(t.Context(), site.TCP, lab.VIP4, 1)
			s.must(err)
			served[answer.Backend]++
		}
		for i, h := range backends {
			now[i] = served[h.Name] / capacity[i]
		}
		loads.Store(&now)
		for i, b := range s.status().Services[0].Backends {
			if want := capacity[slices.Index(lab.Names(backends), b.Name)] / 6; math.Abs(b.Share-want) > 0.15*want {
				return fmt.Errorf("backend %d has %.3f of the buckets, and %.3f of the capacity", i, b.Share, want)
			}
		}
		return nil
	})
	s.must(traffic.Finish().Err())

	stopPrometheus()
	s.await(func() error { return contains("status", s.run(0, "status").Stdout, "load cannot be read") })
}
