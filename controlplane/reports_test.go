package controlplane

import (
	"context"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"fairlead/internal/access"
	"fairlead/internal/api"
	"fairlead/internal/config"
	"fairlead/internal/lab/labtest"
	"fairlead/internal/report"
	"fairlead/internal/site"
)

// reporting is an agent whose reports pass a relay, as at a standby.
type reporting struct {
	api.Reporter
	c      *withRoles
	client *api.Client
	serial uint64
	// requests counts the reports that were not on a stream, and upgrades the attempts to get one.
	requests, upgrades atomic.Int32
}

// reporting starts one. upgrade, if not nil, takes the requests for a stream in the relay's place.
func (c *withRoles) reporting(upgrade http.HandlerFunc) *reporting {
	a, relay := &reporting{c: c}, c.as(access.Agent).Relay()
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.Method == http.MethodPost {
			a.requests.Add(1)
		} else if a.upgrades.Add(1); upgrade != nil {
			upgrade(w, r)
			return
		}
		relay.ServeHTTP(w, r)
	}))
	c.t.Cleanup(server.Close)
	c.t.Cleanup(a.Close)
	var err error
	a.client, err = api.NewClient(server.URL, "", config.ClientTLS{})
	labtest.Must(c.t, err)
	return a
}

func (a *reporting) send(ctx context.Context, name, problem string) error {
	a.serial++
	_, err := a.Send(ctx, a.client, &report.Report{
		Name: name, Roles: []site.Role{site.RoleBalancer}, Run: "run", Serial: a.serial, Load: new(float64(a.serial)),
		Problems: []string{problem}, Services: []report.Service{{Name: "web", Packets: a.serial / 2}},
	})
	return err
}

// heard sends a report, and fails the test unless status then has it, after so many requests in all.
func (a *reporting) heard(problem string, requests int32) {
	a.c.t.Helper()
	labtest.Must(a.c.t, a.send(a.c.t.Context(), "lb", problem))
	got := a.c.status().Agents[0]
	if *got.Load != float64(a.serial) || got.Services[0].Packets != a.serial/2 || got.Problems[0] != problem || a.requests.Load() != requests {
		a.c.t.Fatalf("report %d left %+v after %d requests; want %d", a.serial, got, a.requests.Load(), requests)
	}
}

func TestReportsTakeAStreamAndOutlastIt(t *testing.T) {
	c := startWithRoles(t)
	a := c.reporting(nil)
	for _, problem := range []string{"old", "old", "old", "old", "new\nline", "new\nline", strings.Repeat("long", 1<<20), "new"} {
		a.heard(problem, 1)
	}
	c.restart()
	for range 3 {
		a.heard("new", 2)
	}
	if err := a.send(t.Context(), "no name", ""); !api.HasCode(err, http.StatusBadRequest) || !strings.Contains(err.Error(), `"no name"`) {
		t.Errorf("a report that is not valid: %v", err)
	}
	a.heard("new", 4)
	a.heard("new", 4)
}

func TestReportsDoWithoutAStream(t *testing.T) {
	for name, upgrade := range map[string]http.HandlerFunc{
		"a conductor of format 1":    http.NotFound,
		"a proxy with its own page":  func(w http.ResponseWriter, _ *http.Request) { fmt.Fprint(w, "welcome") },
		"a proxy that never answers": func(_ http.ResponseWriter, r *http.Request) { <-r.Context().Done() },
	} {
		t.Run(name, func(t *testing.T) {
			a := startWithRoles(t).reporting(upgrade)
			for i := range int32(4) {
				a.heard("", i+1)
			}
			if n := a.upgrades.Load(); n != 1 {
				t.Errorf("the agent asked for a stream %d times", n)
			}
		})
	}
}

func TestReportGivesUpOnASilentStream(t *testing.T) {
	attempt, giveUp := context.WithCancel(t.Context())
	defer giveUp()
	a := startWithRoles(t).reporting(func(w http.ResponseWriter, _ *http.Request) {
		api.AddUpgrade(w.Header())
		w.WriteHeader(http.StatusSwitchingProtocols)
		if conn, _, err := http.NewResponseController(w).Hijack(); err == nil {
			api.Lines(conn).Scan()
			giveUp()
			_, _ = io.Copy(io.Discard, conn) // until the agent hangs up
			_ = conn.Close()
		}
	})
	a.heard("", 1)
	if err := a.send(attempt, "lb", ""); err == nil {
		t.Error("a report with no receipt counts as heard")
	}
	a.heard("", 2)
}

func TestStreamEndsWithItsToken(t *testing.T) {
	c := startWithRoles(t)
	a := c.reporting(nil)
	a.heard("", 1)
	a.heard("", 1)
	c.write("agent", "next\nagent\n")
	labtest.Eventually(t, "the new token", func() bool { return c.code("next", api.RouteSnapshot, "") == http.StatusOK })
	a.heard("", 1)
	c.write("agent", "next\n")
	labtest.Eventually(t, "the old token's end", func() bool { return c.code("agent", api.RouteSnapshot, "") != http.StatusOK })
	if err := a.send(t.Context(), "lb", "late"); err == nil || c.status().Agents[0].Problems[0] == "late" {
		t.Errorf("a report with the old token: %v", err)
	}
}

func TestConductorHangsUpOnABadLine(t *testing.T) {
	c := startWithRoles(t)
	if code := c.code(access.Agent, api.RouteReports, ""); code != http.StatusUpgradeRequired {
		t.Errorf("with no upgrade: status %d", code)
	}
	const good = `{"report": {"name": "lb", "services": [{"name": "web"}]}}` + "\r\n"
	for name, lines := range map[string]string{
		"not JSON":             good + "hello\n",
		"a heartbeat at first": `{"serial": 2}` + "\n",
		"too many counts":      good + `{"packets": [1, 2], "bytes": [1, 2]}` + "\n",
		"too few counts":       good + `{"packets": [1]}` + "\n",
		"a long list":          good + `{"report": {"name": "lb", "services": [` + strings.Repeat("{},", 200_000) + "{}]}}\n",
		"no end":               good + strings.Repeat(" ", api.MaxRequestSize),
	} {
		conn, err := new(net.Dialer).DialContext(t.Context(), "tcp", strings.TrimPrefix(c.url, "http://"))
		labtest.Must(t, err)
		labtest.Must(t, conn.SetDeadline(time.Now().Add(labtest.Patience)))
		fmt.Fprintf(conn, "%s HTTP/1.1\r\nHost: c\r\nAuthorization: Bearer agent\r\nConnection: Upgrade\r\nUpgrade: %s\r\n\r\n%s", api.RouteReports, api.StreamProtocol, lines)
		answers, err := io.ReadAll(conn)
		labtest.Must(t, err, conn.Close())
		if !strings.HasPrefix(string(answers), "HTTP/1.1 101") || strings.Count(string(answers), "settled") != strings.Count(lines, good) {
			t.Errorf("%s: the answers are %q", name, answers)
		}
	}
}

func TestStreamFollowsTheActiveConductor(t *testing.T) {
	first := startWithRoles(t)
	second := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { fmt.Fprint(w, `{"settled": 1000}`) }))
	t.Cleanup(second.Close)
	active := first.url
	client, err := api.NewRovingClient(func(context.Context) (string, error) { return active, nil }, "agent", config.ClientTLS{})
	labtest.Must(t, err)
	var reporter api.Reporter
	defer reporter.Close()
	reachesSecond := func() bool {
		receipt, err := reporter.Send(t.Context(), client, &report.Report{Name: "lb"})
		labtest.Must(t, err)
		return receipt.Settled == 1000
	}
	reachesSecond()
	reachesSecond()
	// The first has yet to learn that it is deposed.
	active = second.URL
	labtest.Eventually(t, "a report to the second conductor", reachesSecond)
}
