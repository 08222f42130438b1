package e2e

import (
	"context"
	"encoding/binary"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"fairlead/internal/api"
	"fairlead/internal/lab"
	"fairlead/internal/lab/labtest"
	"fairlead/internal/lab/testlab"
	"fairlead/internal/report"
	"fairlead/internal/site"
)

const (
	// sparePort is for sockets that a test opens itself on backends.
	sparePort = 7001

	// quickHealth takes a dead backend out within fallTime.
	quickHealth = "{tcp: true, port: 80, interval: 500ms, timeout: 500ms, rise: 1, fall: 3}"
	fallTime    = 4 * 500 * time.Millisecond
	// slack is added to every deadline that a test checks, for a busy machine.
	slack = 7 * time.Second
)

// otherVIP is for a second service.
var otherVIP = netip.MustParseAddr("192.0.2.20")

// eachTable runs a parallel subtest for each kind of table. The keys are a service's.
func eachTable(t *testing.T, test func(t *testing.T, keys lab.Keys)) {
	t.Helper()
	for name, keys := range map[string]lab.Keys{"maglev": {}, "adaptive": adaptive()} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			test(t, keys)
		})
	}
}

func adaptive() lab.Keys { return lab.Keys{"table": "adaptive", "buckets": "1024"} }

func (s *testSite) writeFile(name, text string) string {
	s.t.Helper()
	path := filepath.Join(s.Dir, name)
	s.must(os.WriteFile(path, []byte(text), 0o600))
	return path
}

// addHybrids adds hosts that are balancer and backend at once.
func (s *testSite) addHybrids(names ...string) []*lab.Host {
	s.t.Helper()
	return s.addAll(names, site.RoleBalancer, site.RoleBackend)
}

func (s *testSite) watchRoutes() *testlab.RouteWatch {
	s.t.Helper()
	watch, err := testlab.Watch(s.Lab)
	s.must(err)
	return watch
}

// awaitServing waits until every backend that has a weight takes new connections.
func (s *testSite) awaitServing() {
	s.t.Helper()
	s.await(func() error { return s.Serving(s.t.Context()) })
}

// awaitOut waits until the balancers' tables give these backends no new connection.
func (s *testSite) awaitOut(backends ...*lab.Host) {
	s.t.Helper()
	s.await(func() error {
		for _, svc := range s.status().Services {
			if i := slices.IndexFunc(svc.Backends, func(b api.BackendStatus) bool {
				return b.Share > 0 && slices.Contains(lab.Names(backends), b.Name)
			}); i >= 0 {
				return fmt.Errorf("%s still has %.1f%% of %s", svc.Backends[i].Name, 100*svc.Backends[i].Share, svc.Name)
			}
		}
		return s.Ready(s.t.Context())
	})
}

// drainBackend returns once the backend gets no new connection. It may still hold old ones.
func (s *testSite) drainBackend(h *lab.Host) {
	s.t.Helper()
	s.run(0, "drain", h.Name, "--role", "backend")
	s.awaitOut(h)
}

// dialTo returns a TCP connection that has landed on this backend.
func (s *testSite) dialTo(backend *lab.Host, vip netip.Addr) *lab.Conn {
	s.t.Helper()
	for range 200 {
		conn := s.dial(site.TCP, vip, 0)
		if conn.Answer.Backend == backend.Name {
			return conn
		}
		conn.Close()
	}
	s.t.Fatalf("no connection to %s lands on %s", vip, backend.Name)
	return nil
}

// machine is a host or the client.
type machine interface {
	ListenPacket(network, address string) (net.PacketConn, error)
}

// listen opens a UDP or raw socket on a host, whose reads fail after labtest.Patience.
func (s *testSite) listen(h machine, network, address string) net.PacketConn {
	s.t.Helper()
	socket, err := h.ListenPacket(network, address)
	s.must(err)
	s.t.Cleanup(func() { _ = socket.Close() })
	// The buffer outlasts a stall of the reader.
	raw, err := socket.(syscall.Conn).SyscallConn()
	s.must(err)
	s.must(raw.Control(func(fd uintptr) { err = unix.SetsockoptInt(int(fd), unix.SOL_SOCKET, unix.SO_RCVBUFFORCE, 8<<20) }))
	s.must(err, socket.SetReadDeadline(time.Now().Add(labtest.Patience)))
	return socket
}

// datagram returns a UDP header and payload for a raw IPv4 socket. Checksum 0 stands for none.
func datagram(from, to, checksum uint16, payload string) (packet []byte) {
	for _, field := range []uint16{from, to, uint16(8 + len(payload)), checksum} {
		packet = binary.BigEndian.AppendUint16(packet, field)
	}
	return append(packet, payload...)
}

func sendRaw(socket net.PacketConn, to netip.Addr, packet []byte) error {
	_, err := socket.WriteTo(packet, &net.IPAddr{IP: to.AsSlice()})
	return err
}

func total(counters map[string]uint64) (sum uint64) {
	for _, n := range counters {
		sum += n
	}
	return sum
}

// awaitSilence waits until a VIP no longer answers, though the router sends it to a balancer.
func (s *testSite) awaitSilence(vip netip.Addr) {
	s.t.Helper()
	s.await(func() error {
		ctx, cancel := context.WithTimeout(s.t.Context(), time.Second)
		defer cancel()
		if answer, err := s.Client.Ask(ctx, site.TCP, vip, 1); err == nil {
			return fmt.Errorf("%s is still served, by %s", vip, answer.Backend)
		}
		return nil
	})
}

// awaitReport waits until an agent's report passes a check.
func (s *testSite) awaitReport(h *lab.Host, check func(report.Report) error) {
	s.t.Helper()
	s.await(func() error {
		report, err := h.Report(s.t.Context())
		if err != nil {
			return err
		}
		return check(report)
	})
}

func atLeast(what string, got, want int) error {
	if got < want {
		return fmt.Errorf("%d %s, want at least %d", got, what, want)
	}
	return nil
}

// httpClient returns a client that sends every request to one address on a host.
func (s *testSite) httpClient(h *lab.Host, network, address string) *http.Client {
	dial := func(ctx context.Context, _, _ string) (net.Conn, error) { return h.DialContext(ctx, network, address) }
	return &http.Client{Transport: &http.Transport{DialContext: dial, DisableKeepAlives: true}}
}

// request calls a route such as "GET /v1/status", and returns the status code and the body of the answer.
func request(ctx context.Context, client *http.Client, route, body string) (code int, answer string, err error) {
	method, path, _ := strings.Cut(route, " ")
	r, err := http.NewRequestWithContext(ctx, method, "http://fairlead"+path, strings.NewReader(body))
	if err != nil {
		return 0, "", err
	}
	response, err := client.Do(r)
	if err != nil {
		return 0, "", err
	}
	defer response.Body.Close()
	data, err := io.ReadAll(response.Body)
	return response.StatusCode, string(data), err
}

// encodedSnapshot returns the published snapshot as agents get and store it.
func (s *testSite) encodedSnapshot() string {
	s.t.Helper()
	code, answer, err := request(s.ctx(), s.httpClient(s.Conductor, "unix", s.Conductor.Socket()), "GET /v1/snapshot", "")
	if err != nil || code != http.StatusOK {
		s.t.Fatalf("get the snapshot: status %d, error %v: %s", code, err, answer)
	}
	return answer
}
