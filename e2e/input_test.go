package e2e

import (
	"crypto/sha256"
	"fmt"
	"io"
	"maps"
	"net/http"
	"net/netip"
	"regexp"
	"strconv"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"fairlead/internal/lab"
	"fairlead/internal/lab/labtest"
	"fairlead/internal/site"
)

// wantRefused checks that check and apply both refuse a file for a reason that matches, and that nothing changes.
func (s *testSite) wantRefused(text, reason string) {
	s.t.Helper()
	path, before := s.writeFile("refused.yaml", text), s.snapshot().ID
	for _, result := range []lab.Result{s.Conductor.Fairlead(s.ctx(), "check", path), s.fairlead("apply", "--force", path)} {
		if said := result.Stdout + result.Stderr; result.Status != 1 || !regexp.MustCompile(reason).MatchString(said) {
			s.t.Errorf("%s: status %d, want 1 and a reason that matches %q: %.300s", result.Command, result.Status, reason, said)
		}
	}
	if s.snapshot().ID != before {
		s.t.Error("a snapshot was published")
	}
}

func TestMorePortRangesThanXDPHoldsAreRefused(t *testing.T) {
	t.Parallel()
	withPorts := func(name string, first, count int) lab.Service {
		svc := absentBackends(name, lab.VIP4)
		for i := range count {
			svc.Ports = append(svc.Ports, uint16(first+2*i)) // with gaps, so that no two make one range
		}
		return svc
	}
	for name, services := range map[string][]lab.Service{
		"one service":          {withPorts("web", 1000, 4200)},
		"two that share a VIP": {withPorts("web", 1000, 2100), withPorts("more", 20000, 2100)},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			s := loneConductor(t, nil)
			s.wantRefused(s.ServicesYAML(services...), `4,?095`)
			s.apply(withPorts("web", 1000, 2000))
		})
	}
}

func TestCheckRefusesMoreBucketsThanTheBPFImageHolds(t *testing.T) {
	t.Parallel()
	s := newSite(t, lab.Options{})
	// With this many backends a bucket takes 4 bytes, so the buckets alone fill the image's 256 MiB.
	const tables, backends = 64, 300
	var services []lab.Service
	for i := range tables {
		var addresses []string
		for j := range backends {
			addresses = append(addresses, fmt.Sprintf("10.%d.%d.%d", i, j/250, 1+j%250))
		}
		services = append(services, lab.Service{
			Name: fmt.Sprint("s", i), VIPs: []netip.Addr{netip.AddrFrom4([4]byte{192, 0, 2, byte(1 + i)})},
			Keys: lab.Keys{"table": "adaptive", "buckets": "1048576", "backends": "[" + strings.Join(addresses, ", ") + "]"},
		})
	}
	s.must(s.WriteServices(services[:8]...), s.Conductor.Fairlead(s.ctx(), "check", s.ServicesFile()).Err())
	s.must(s.WriteServices(services...))
	refusal := s.Conductor.Fairlead(s.ctx(), "check", s.ServicesFile())
	s.wantStatus(refusal, 1)
	s.must(contains("the refusal", refusal.Stdout+refusal.Stderr, "buckets"))
}

func TestQuotedValuesStayAsWritten(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct{ comment, body string }{
		"a Latin-1 byte in a comment": {"# d\xe9j\xe0 vu\n", "prêt"},
		"a no-break space":            {"", "all\u00a0well"},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			s := newSite(t, lab.Options{})
			backend := s.add(lab.HostSpec{Name: "a"})
			listener, err := backend.Listen("tcp", ":8080")
			s.must(err)
			server := &http.Server{Handler: http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { _, _ = io.WriteString(w, c.body) })}
			go func() { _ = server.Serve(listener) }() // until the clean-up
			t.Cleanup(func() { _ = server.Close() })

			health := `{http: /, port: 8080, body: "` + c.body + `", interval: 5s, timeout: 5s, fall: 1}`
			s.writeFile("services.yaml", c.comment+s.ServicesYAML(lab.Service{Name: "web", Backends: []*lab.Host{backend}, Keys: lab.Keys{"health": health}}))
			s.startConductor()
			labtest.Eventually(t, "a verdict", func() bool { return s.status().Services[0].Backends[0].Health != "" })
			if b := s.status().Services[0].Backends[0]; b.Health != site.Up {
				t.Errorf("a backend that answers %q is %s: %s", c.body, b.Health, b.Cause)
			}
		})
	}
}

func TestUndecodableByteInAValueIsAnErrorWithItsLine(t *testing.T) {
	t.Parallel()
	loneConductor(t, nil).wantRefused(`services:
  - name: web
    addresses: 192.0.2.10
    ports: 80
    health: {http: /, body: "pr`+"\xea"+`t"}
    backends: 198.51.100.100
`, `refused.yaml:5: `)
}

const (
	memoryCap = 2 << 30
	// refusalTime allows for a busy machine.
	refusalTime = 5*time.Second + slack
)

// bareKeys returns a file just under the limit of size, and of far more keys than a site can have.
func bareKeys() string { return "{" + strings.Repeat("a,", 4_000_000) + "a}\n" }

func TestCheckRefusesMillionsOfKeysInLittleMemory(t *testing.T) {
	t.Parallel()
	s := newSite(t, lab.Options{})
	path := s.writeFile("keys.yaml", bareKeys())
	began := time.Now()
	said, err := s.Conductor.Run(s.ctx(), labtest.NeedTool(t, "prlimit"), fmt.Sprint("--data=", memoryCap), programPath(t), "check", path)
	if took := time.Since(began); !strings.Contains(fmt.Sprint(err), "exit status 1") || !strings.Contains(said, "keys.yaml") || took > refusalTime {
		t.Errorf("after %v, check said: %.300s", took, said)
	}
}

// largeTables returns a snapshot of the site, with a higher number and 300 tables of the largest size.
func (s *testSite) largeTables() string {
	s.t.Helper()
	large := absentBackends("large", otherVIP)
	large.Keys["table"], large.Keys["buckets"] = "adaptive", "1048576"
	s.apply(large)
	envelope := decode[map[string]any](s.t, s.encodedSnapshot())
	body := envelope["body"].(map[string]any)
	var services []any
	for i := range 300 {
		svc := maps.Clone(body["services"].([]any)[0].(map[string]any))
		svc["name"], svc["addresses"] = fmt.Sprintf("s%03d", i), []string{fmt.Sprintf("198.18.%d.%d/32", i/250, 1+i%250)}
		services = append(services, svc)
	}
	body["services"], body["sequence"], body["origin"] = services, 1000, "EARLIER"
	envelope["checksum"] = fmt.Sprintf("%x", sha256.Sum256([]byte(strings.TrimSpace(s.encode(body)))))
	return s.encode(envelope)
}

func TestConductorRefusesHugeRequestsInLittleMemory(t *testing.T) {
	t.Parallel()
	for route, body := range map[string]func(*testSite) string{
		"POST /v1/apply": func(s *testSite) string {
			return s.encode(map[string]any{"name": "keys.yaml", "content": []byte(bareKeys())})
		},
		"POST /v1/report": func(*testSite) string {
			return `{"name":"lb","roles":["balancer"],"services":[` + strings.Repeat("{},", 11_000_000) + "{}]}"
		},
		"POST /v1/offer": (*testSite).largeTables,
	} {
		t.Run(strings.TrimPrefix(route, "POST /v1/"), func(t *testing.T) {
			s := loneConductor(t, nil)
			pid := s.Conductor.Daemon().Pid()
			s.must(unix.Prlimit(pid, unix.RLIMIT_DATA, &unix.Rlimit{Cur: memoryCap, Max: memoryCap}, nil))
			text := body(s)
			began := time.Now()
			code, answer, err := request(s.ctx(), s.httpClient(s.Conductor, "unix", s.Conductor.Socket()), route, text)
			took := time.Since(began)
			if err != nil {
				t.Fatalf("%d bytes got no answer: %v; %s", len(text), err, regexp.MustCompile(`fatal error.*`).FindString(s.Conductor.Log()))
			}
			if code/100 != 4 || took > refusalTime || !regexp.MustCompile(`limit|too (many|large)|at most|more than`).MatchString(answer) {
				t.Errorf("%d bytes got status %d after %v: %.300s", len(text), code, took, answer)
			}
			s.run(0, "status")
			peak := regexp.MustCompile(`VmHWM:\s*(\d+)`).FindStringSubmatch(readText(t, "/proc/"+strconv.Itoa(pid)+"/status"))
			t.Logf("%d bytes were refused in %v, at a peak of %s kB", len(text), took, peak[1])
		})
	}
}
