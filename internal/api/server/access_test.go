package server

import (
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"

	"fairlead/internal/api"
	"fairlead/internal/site"
)

func answer(h http.Handler, route string, edit func(*http.Request)) int {
	method, path, _ := strings.Cut(route, " ")
	r, w := httptest.NewRequest(method, path, nil), httptest.NewRecorder()
	if edit != nil {
		edit(r)
	}
	h.ServeHTTP(w, r)
	return w.Code
}

var welcome = http.HandlerFunc(func(http.ResponseWriter, *http.Request) {})

func TestPasswordOpensOnlyThePage(t *testing.T) {
	h := RequireToken(func() site.Secret { return "sesame" }, welcome)
	password := func(text string) func(*http.Request) { return func(r *http.Request) { r.SetBasicAuth("any", text) } }
	for name, c := range map[string]struct {
		route string
		edit  func(*http.Request)
		want  int
	}{
		"token":             {api.RouteDrain, func(r *http.Request) { r.Header.Set("Authorization", "Bearer sesame") }, http.StatusOK},
		"nothing":           {"GET /", nil, http.StatusUnauthorized},
		"wrong password":    {"GET /", password("barley"), http.StatusUnauthorized},
		"password":          {"GET /", password("sesame"), http.StatusOK},
		"password, drain":   {api.RouteDrain, password("sesame"), http.StatusUnauthorized},
		"password, the key": {api.RouteSnapshot, password("sesame"), http.StatusUnauthorized},
	} {
		if got := answer(h, c.route, c.edit); got != c.want {
			t.Errorf("%s: status %d, want %d", name, got, c.want)
		}
	}
}

func TestAnotherSitesPageCannotChangeAnything(t *testing.T) {
	if got := answer(Protect(welcome), api.RouteDrain, func(r *http.Request) { r.Header.Set("Sec-Fetch-Site", "cross-site") }); got != http.StatusForbidden {
		t.Errorf("status %d", got)
	}
}

func TestRateLimitSparesAgents(t *testing.T) {
	h, served := Protect(welcome), 0
	for served < 100*requestBurst && answer(h, api.RouteStatus, nil) == http.StatusOK {
		served++
	}
	if served < requestBurst || served == 100*requestBurst {
		t.Errorf("%d requests were served before the first refusal", served)
	}
	for range requestBurst {
		if got := answer(h, api.RouteReport, nil); got != http.StatusOK {
			t.Fatalf("a report got status %d", got)
		}
	}
}

func TestOversizedRequestIsRefused(t *testing.T) {
	h := HandleBytes(1<<20, func(*http.Request, []byte) ([]byte, error) { return nil, nil })
	w := httptest.NewRecorder()
	h.ServeHTTP(w, httptest.NewRequest(http.MethodPost, "/", strings.NewReader(strings.Repeat("x", 1<<20+1))))
	if w.Code != http.StatusRequestEntityTooLarge || !strings.Contains(w.Body.String(), "1 MiB") {
		t.Errorf("status %d: %s", w.Code, w.Body)
	}
}
