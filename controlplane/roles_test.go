package controlplane

import (
	"io"
	"maps"
	"net"
	"net/http"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"fairlead/internal/access"
	"fairlead/internal/api"
	"fairlead/internal/config"
	"fairlead/internal/lab/labtest"
	"fairlead/internal/site"
	"fairlead/internal/snapshot"
)

// withRoles is a conductor that has an entry for each role. The entry's name and its token are the role's name.
type withRoles struct {
	*lone
	url string
}

func startWithRoles(t *testing.T) *withRoles {
	t.Helper()
	c := startLone(t, webWith("ab"))
	free, err := new(net.ListenConfig).Listen(t.Context(), "tcp", "127.0.0.1:0")
	labtest.Must(t, err)
	labtest.Must(t, free.Close())
	file := "services: services.yaml\nstate: state\nlisten: " + free.Addr().String() + "\naccess:\n"
	for _, role := range access.Roles {
		c.write(string(role), string(role)+"\n")
		file += strings.ReplaceAll("- name: ROLE\n  role: ROLE\n  token_file: ROLE\n", "ROLE", string(role))
		if role == access.Owner {
			file += "  part: shop\n  addresses: 192.0.2.16/28\n"
		}
	}
	c.write("conductor.yaml", file)
	c.restart()
	return &withRoles{c, "http://" + free.Addr().String()}
}

func (c *withRoles) as(token access.Role) *api.Client {
	client, err := api.NewClient(c.url, site.Secret(token), config.ClientTLS{})
	labtest.Must(c.t, err)
	c.t.Cleanup(client.Close)
	return client
}

// send makes a request, and returns the answer with its body.
func (c *withRoles) send(token access.Role, route, body string) (http.Response, string) {
	c.t.Helper()
	method, path, _ := strings.Cut(strings.TrimSuffix(route, "{$}"), " ")
	request, err := http.NewRequestWithContext(c.t.Context(), method, c.url+path, strings.NewReader(body))
	labtest.Must(c.t, err)
	request.Header.Set("Authorization", "Bearer "+string(token))
	answer, err := (&http.Transport{DisableKeepAlives: true}).RoundTrip(request)
	labtest.Must(c.t, err)
	text, err := io.ReadAll(answer.Body)
	labtest.Must(c.t, err, answer.Body.Close())
	return *answer, string(text)
}

func (c *withRoles) code(token access.Role, route, body string) int {
	c.t.Helper()
	answer, _ := c.send(token, route, body)
	return answer.StatusCode
}

// allRoutes returns those that a conductor serves.
func allRoutes() []string {
	return append(slices.Collect(maps.Keys(new(conductor).routes())), api.RouteMetrics, api.RouteLive, api.RouteReady)
}

func TestEveryRouteWithEveryRole(t *testing.T) {
	const readers, steerers = "viewer owner operator admin", "owner operator admin"
	// Each body is for the owner's own part.
	const shop, service = `{"part": "shop"}`, `{"service": "shop", "host": "c", "name": "c", "stage": "live"}`
	table := map[string]struct{ roles, body string }{
		"GET /{$}":                {readers, ""},
		"GET /metrics":            {readers, ""},
		"GET /livez":              {readers, ""},
		"GET /readyz":             {readers, ""},
		"GET /v1/status":          {readers, ""},
		"GET /v1/progress":        {readers, ""},
		"GET /v1/filter":          {readers, ""},
		"GET /v1/history":         {readers, ""},
		"GET /v1/export":          {readers, ""},
		"GET /v1/snapshot":        {"agent admin", ""},
		"POST /v1/offer":          {"agent admin", "{}"},
		"POST /v1/report":         {"agent admin", `{"name": "c"}`},
		"GET /v1/reports":         {"agent admin", ""},
		"POST /v1/plan":           {"owner admin", shop},
		"POST /v1/apply":          {"owner admin", shop},
		"POST /v1/part/plan":      {"owner admin", shop},
		"POST /v1/part/apply":     {"owner admin", shop},
		"POST /v1/rollback":       {"owner admin", shop},
		"POST /v1/backend/add":    {"owner admin", service},
		"POST /v1/backend/remove": {"owner admin", `{"service": "shop", "name": "absent"}`},
		"POST /v1/drain":          {steerers, service},
		"POST /v1/undrain":        {steerers, service},
		"POST /v1/stage":          {steerers, service},
		"POST /v1/stage/plan":     {steerers, service},
		"POST /v1/filter/add":     {"operator admin", "{}"},
		"POST /v1/filter/remove":  {"operator admin", "{}"},
		"POST /v1/forget":         {steerers, `{"host": "d"}`},
		"POST /v1/rekey":          {"admin", "{}"},
	}
	c := startWithRoles(t)
	c.applyPart("shop", shopWith("cd"))
	for _, route := range allRoutes() {
		row, listed := table[route]
		if !listed {
			t.Errorf("the table lacks %s", route)
		}
		for _, role := range access.Roles {
			code := c.code(role, route, row.body)
			if allowed := slices.Contains(strings.Fields(row.roles), string(role)); allowed == (code == http.StatusForbidden) || code == http.StatusUnauthorized {
				t.Errorf("%s as %s: status %d; it is for: %s", route, role, code, row.roles)
			}
		}
		if code := c.code("stranger", route, row.body); code != http.StatusUnauthorized && code != http.StatusTooManyRequests {
			t.Errorf("%s with a wrong token: status %d", route, code)
		}
	}
	if len(table) != len(allRoutes()) {
		t.Errorf("the table has %d routes, and the conductor %d", len(table), len(allRoutes()))
	}
}

func TestOwnerChangesOnlyItsOwn(t *testing.T) {
	c := startWithRoles(t)
	owner, ctx := c.as(access.Owner), t.Context()
	second := "- {name: cart, addresses: 192.0.2.18, ports: 80, health: none, backends: [{name: c, address: 198.51.100.99}, {name: d, address: 198.51.100.100}]}\n"
	ownRule := "filter: [{name: own, destinations: 192.0.2.17, protocol: udp}]\n"
	if outcome, err := owner.Apply(ctx, proposal("shop", shopWith("acd")+second+ownRule)); err != nil || !outcome.Applied {
		t.Fatalf("%+v, %v", outcome, err)
	}
	c.applyPart("guest", strings.NewReplacer("name: shop", "name: guest", "ports: 80", "ports: 81").Replace(shopWith("b")))
	c.report("lb", site.RoleBalancer)
	c.drain(api.DrainRequest{Host: "b", Force: true})
	before, taking := c.revisions(), proposal("shop", shopWith("acd"))
	taking.Take = true
	for text, r := range map[string]refusal{
		`and not "default"`:          refusalOf(owner.Apply(ctx, proposal("", shopWith("cd")))),
		`and not "guest"`:            refusalOf(owner.Rollback(ctx, &api.RollbackRequest{Target: api.Target{Part: "guest"}})),
		"192.0.2.16/28":              refusalOf(owner.Plan(ctx, proposal("shop", strings.Replace(shopWith("cd"), "192.0.2.17", "192.0.2.0/27", 1)))),
		`rule "all"`:                 refusalOf(owner.Apply(ctx, proposal("shop", shopWith("cd")+"filter: [{name: all, protocol: tcp}]"))),
		"moves services":             refusalOf(owner.Apply(ctx, taking)),
		`service "web" is not in`:    refusalOf(owner.EditBackend(ctx, backend("web", 'c'))),
		`"web" is not in part`:       refusalOf(owner.Drain(ctx, &api.DrainRequest{Host: "a", Service: "web"})),
		`service "guest" is not in`:  refusalOf(owner.Stage(ctx, &api.StageRequest{Service: "shop", Stage: site.Standby})),
		`a serves more than part`:    refusalOf(owner.Drain(ctx, &api.DrainRequest{Host: "a"})),
		`b serves more than part`:    refusalOf(owner.Undrain(ctx, &api.DrainRequest{Host: "b"})),
		`"a" is not one`:             refusalOf(owner.Forget(ctx, "a")),
		`"lb" is not one`:            refusalOf(owner.Forget(ctx, "lb")),
		`lb serves more than part "`: refusalOf(owner.Drain(ctx, &api.DrainRequest{Host: "lb", Force: true})),
	} {
		r.is(t, http.StatusForbidden, text)
	}
	if after := c.revisions(); len(after) != len(before) {
		t.Errorf("a refused request made revision %+v", after[0])
	}

	result, err := owner.Drain(ctx, &api.DrainRequest{Host: "c"})
	if err != nil || len(result.Drains) != 2 || !slices.Equal(result.Services, []string{"cart", "shop"}) {
		t.Errorf("a drain of a host of its own: %+v, %v", result, err)
	}
	if r := c.revisions()[0]; r.Actor != "owner" || r.Part != "shop" || r.Summary != "drain c in cart, shop" {
		t.Errorf("history has %+v", r)
	}
	if result, err = owner.Undrain(ctx, &api.DrainRequest{Host: "c"}); err != nil || len(result.Drains)+len(result.Notes) != 0 {
		t.Errorf("its undrain: %+v, %v", result, err)
	}
}

func TestAgentsOfferReplacesNoIntentThatIsKnown(t *testing.T) {
	c := startWithRoles(t)
	c.applyPart("shop", shopWith("cd"))
	genuine := c.snapshot()
	offer := func(s *snapshot.Snapshot) {
		t.Helper()
		_, err := c.as(access.Agent).Snapshot(t.Context(), s, false)
		labtest.Must(t, err)
	}
	forge := func() {
		t.Helper()
		forged := *c.snapshot()
		forged.ID = snapshot.ID{Sequence: forged.Sequence + 10, Origin: "forged"}
		forged.Intent, forged.Services = &site.Intent{File: site.NoServices()}, nil
		forged.Overrides.Drains = []site.Drain{{Host: "a"}}
		offer(&forged)
		if s := c.status(); s.Snapshot.Sequence <= forged.Sequence || len(s.Services) == 0 || len(s.Drains) > 0 {
			t.Fatalf("after a forged offer the site has %d services, and the drains %+v", len(s.Services), s.Drains)
		}
	}
	lose := func() {
		c.stop()
		c.write(filepath.Join("state", "conductor.json"), "lost")
		c.start()
	}
	forge()
	lose()
	forge()
	lose()
	offer(genuine)
	if c.snapshot().Service("shop") == nil {
		t.Error("a conductor with no state has not adopted its agent's")
	}
}

func TestTokensArePickedUpAndOverlap(t *testing.T) {
	c := startWithRoles(t)
	takes := func(token access.Role) bool { return c.code(token, api.RouteStatus, "") == http.StatusOK }
	c.write("viewer", "next\r\nviewer\r\n")
	labtest.Eventually(t, "the new token", func() bool { return takes("next") })
	if !takes("viewer") {
		t.Error("the old token, still in the file, is refused")
	}
	c.write("operator", "")
	c.write("viewer", "next\n")
	labtest.Eventually(t, "the old token's end", func() bool { return !takes("viewer") })
	labtest.Eventually(t, "a warning of the empty file", func() bool { return c.warned("operator is empty") })
	if !takes("operator") {
		t.Error("an empty file has locked its caller out")
	}
}
