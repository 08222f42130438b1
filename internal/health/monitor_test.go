package health

import (
	"fmt"
	"io"
	"log"
	"log/slog"
	"net"
	"net/http"
	"net/http/httptest"
	"net/netip"
	"os"
	"strings"
	"testing"
	"time"

	"golang.org/x/net/dns/dnsmessage"
	"golang.org/x/sys/unix"

	"fairlead/internal/lab/labtest"
	"fairlead/internal/site"
)

var loopback = netip.MustParseAddr("127.0.0.1")

func newMonitor(t *testing.T) *Monitor {
	m := New(slog.New(slog.NewTextHandler(t.Output(), nil)))
	t.Cleanup(m.Close)
	return m
}

func service(name string, h site.HealthCheck, backends ...netip.Addr) site.Service {
	s := site.Service{Frontend: site.Frontend{Name: name, Encap: site.FOU}, Health: &h}
	for _, address := range backends {
		s.Backends = append(s.Backends, site.Backend{Name: address.String(), Address: address, Weight: 1})
	}
	return s
}

func services(all ...site.Service) *site.Spec {
	return &site.Spec{Tunnel: site.Tunnel{Ports: site.DefaultTunnelPorts()}, Services: all}
}

func verdictOf(m *Monitor, backend netip.Addr) site.Verdict {
	return m.Verdicts()[site.Membership{Service: "web", Backend: backend}]
}

// quick gives a check a short cycle.
func quick(h site.HealthCheck) site.HealthCheck {
	h.Interval, h.Timeout, h.Rise, h.Fall = 200*time.Millisecond, 200*time.Millisecond, 2, 2
	return h
}

// await waits for a verdict by Changed alone.
func await(t *testing.T, m *Monitor, backend netip.Addr, state site.HealthState, cause string) {
	t.Helper()
	for deadline := time.After(labtest.Patience); ; {
		got := verdictOf(m, backend)
		if got.State == state && strings.HasSuffix(got.Cause, cause) {
			return
		}
		var again <-chan time.Time
		if got.State == state { // A busy machine timed out first, and a new cause is no event.
			again = time.After(50 * time.Millisecond)
		}
		select {
		case <-m.Changed():
		case <-again:
		case <-deadline:
			t.Fatalf("%v is %+v, want %s with the cause %q", backend, got, state, cause)
		}
	}
}

func portOf(a net.Addr) uint16 { return netip.MustParseAddrPort(a.String()).Port() }

func webServer(t *testing.T, start func(*httptest.Server)) uint16 {
	mux := http.NewServeMux()
	mux.HandleFunc("/echo", func(w http.ResponseWriter, r *http.Request) {
		fmt.Fprintf(w, "host=%s query=%s", r.Host, r.URL.RawQuery)
		if r.TLS != nil {
			fmt.Fprintf(w, " sni=%s.", r.TLS.ServerName)
		}
	})
	mux.HandleFunc("/busy", func(w http.ResponseWriter, _ *http.Request) { w.WriteHeader(http.StatusServiceUnavailable) })
	mux.Handle("/moved", http.RedirectHandler("/busy", http.StatusFound))
	mux.HandleFunc("/hints", func(w http.ResponseWriter, _ *http.Request) {
		w.WriteHeader(http.StatusEarlyHints)
		w.WriteHeader(http.StatusInternalServerError)
	})
	mux.HandleFunc("/silent", func(_ http.ResponseWriter, r *http.Request) { <-r.Context().Done() })
	mux.HandleFunc("/crash", func(http.ResponseWriter, *http.Request) { panic(http.ErrAbortHandler) })
	mux.HandleFunc("/long", func(w http.ResponseWriter, _ *http.Request) { fmt.Fprint(w, strings.Repeat(".", maxBody), "late") })
	server := httptest.NewUnstartedServer(mux)
	server.Config.ErrorLog = log.New(io.Discard, "", 0)
	start(server)
	t.Cleanup(server.Close)
	return portOf(server.Listener.Addr())
}

// nameServer knows one name. Before each answer it sends one with the wrong ID and the opposite code.
func nameServer(t *testing.T) uint16 {
	conn, err := net.ListenPacket("udp", "127.0.0.1:0")
	labtest.Must(t, err)
	t.Cleanup(func() { conn.Close() })
	go func() {
		for packet := make([]byte, 512); ; {
			n, from, err := conn.ReadFrom(packet)
			var m dnsmessage.Message
			if err != nil || m.Unpack(packet[:n]) != nil {
				return
			}
			m.Response = true
			if m.Questions[0].Name.String() != "example.com." {
				m.RCode = dnsmessage.RCodeNameError
			}
			for range 2 {
				m.ID, m.RCode = m.ID^1, m.RCode^dnsmessage.RCodeNameError
				answer, _ := m.Pack()
				_, _ = conn.WriteTo(answer, from)
			}
		}
	}()
	return portOf(conn.LocalAddr())
}

func TestProbesOfRealServers(t *testing.T) {
	plain, secure, dns := webServer(t, (*httptest.Server).Start), webServer(t, (*httptest.Server).StartTLS), nameServer(t)
	get := func(path string, status int, body string) site.HealthCheck {
		return site.HealthCheck{Probe: site.ProbeHTTP, Port: plain, Path: path, Status: status, Body: body}
	}
	for name, c := range map[string]struct {
		check site.HealthCheck
		cause string
	}{
		"tcp":                {site.HealthCheck{Probe: site.ProbeTCP, Port: plain}, ""},
		"http":               {get("/echo?a=%20", 200, fmt.Sprintf("host=127.0.0.1:%d query=a=%%20", plain)), ""},
		"bad status":         {get("/busy", 0, ""), fmt.Sprintf("http port %d: status 503", plain)},
		"expected 503":       {get("/busy", 503, ""), ""},
		"redirect stays put": {get("/moved", 0, ""), ""},
		"unwanted redirect":  {get("/moved", 200, ""), "status 302"},
		"early hints":        {get("/hints", 0, ""), "status 500"},
		"wrong body":         {get("/echo", 0, "ready"), `the body lacks "ready"`},
		"text past limit":    {get("/long", 0, "late"), `the body lacks "late"`},
		"silence":            {get("/silent", 0, ""), "no answer in 200ms"},
		"crash":              {get("/crash", 0, ""), "closed before a whole answer"},
		"https":              {site.HealthCheck{Probe: site.ProbeHTTPS, Port: secure, Path: "/echo", Host: "a.example:1", Body: "host=a.example:1 query= sni=a.example."}, ""},
		"https to http":      {site.HealthCheck{Probe: site.ProbeHTTPS, Port: plain, Path: "/"}, "the answer is not TLS"},
		"dns":                {site.HealthCheck{Probe: site.ProbeDNS, Port: dns, Query: "example.com"}, ""},
		"unknown name":       {site.HealthCheck{Probe: site.ProbeDNS, Port: dns, Query: "."}, "NXDOMAIN"},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			m, want := newMonitor(t), site.Up
			if c.cause != "" {
				want = site.Failing
			}
			m.Set(services(service("web", quick(c.check), loopback)))
			await(t, m, loopback, want, c.cause)
			if probers := m.Probers(); len(probers) != 0 {
				t.Errorf("probers %v with no tunnel check", probers)
			}
		})
	}
}

func TestBackendDiesAndReturns(t *testing.T) {
	t.Parallel()
	labtest.Isolate(t, func(t *testing.T) {
		m := newMonitor(t)
		m.Set(services(service("web", quick(defaults), loopback, netip.IPv6Loopback())))
		for range 2 {
			listener, err := net.Listen("tcp", ":80")
			labtest.Must(t, err)
			await(t, m, loopback, site.Up, "")
			await(t, m, netip.IPv6Loopback(), site.Up, "")
			labtest.Must(t, listener.Close())
			await(t, m, loopback, site.Dead, "tcp port 80: connection refused")
			await(t, m, netip.IPv6Loopback(), site.Dead, "tcp port 80: connection refused")
		}
	})
}

func TestTenThousandBackendsFitInFewDescriptorsAndPorts(t *testing.T) {
	t.Parallel()
	labtest.Isolate(t, func(t *testing.T) {
		labtest.Must(t, unix.Setrlimit(unix.RLIMIT_NOFILE, &unix.Rlimit{Cur: 256, Max: 256}))
		listener, err := net.Listen("tcp4", ":80")
		labtest.Must(t, err)
		defer listener.Close()
		go func() {
			for {
				conn, err := listener.Accept()
				if err != nil {
					return
				}
				_, _ = io.Copy(io.Discard, conn)
				conn.Close()
			}
		}()
		var complaints strings.Builder
		m, backends := New(slog.New(slog.NewTextHandler(&complaints, nil))), manyBackends(10_000)
		defer m.Close()
		m.Set(services(service("web", defaults, backends...)))
		labtest.Eventually(t, "every backend is up", func() bool {
			up := 0
			for _, v := range m.Verdicts() {
				if v.State == site.Up {
					up++
				}
			}
			return up == len(backends)
		})
		m.Close()
		sockets, err := os.ReadFile("/proc/net/sockstat")
		labtest.Must(t, err)
		if complaints.Len() > 0 || !strings.Contains(string(sockets), " tw 0 ") {
			t.Errorf("the log has %q, and the sockets are:\n%s", &complaints, sockets)
		}
	})
}
