package server

import (
	"context"
	"fmt"
	"log/slog"
	"net/http"
	"reflect"
	"strings"

	"fairlead/internal/access"
	"fairlead/internal/api"
	"fairlead/internal/site"
)

// Gate finds out who calls, and lets through the requests whose routes the caller's role opens.
type Gate struct {
	// Policy is asked for anew each time, so that credentials can change.
	Policy  func() *access.Policy
	Log     *slog.Logger
	sources sources
}

// visit is what a request's context says of its caller.
type visit struct {
	caller access.Caller
	refuse func(error)
	// outdated reports whether the credentials have since come to mean another caller, or none.
	outdated func() bool
}

type visitKey struct{}

// Caller returns who has made a request that a Gate has let through.
func Caller(ctx context.Context) access.Caller {
	v, _ := ctx.Value(visitKey{}).(visit)
	return v.caller
}

// writeError answers with an error, and logs it if it is for want of rights.
func writeError(w http.ResponseWriter, r *http.Request, err error) {
	if v, gated := r.Context().Value(visitKey{}).(visit); gated && api.HasCode(err, http.StatusForbidden) {
		v.refuse(err)
	}
	api.WriteError(w, err)
}

func routeOf(r *http.Request) string {
	method := strings.Replace(r.Method, http.MethodHead, http.MethodGet, 1)
	if r.URL.Path == "/" {
		return method + " /{$}"
	}
	return method + " " + r.URL.Path
}

// Guard returns the handler for a listener, which is the conductor's socket or else on the network.
func (g *Gate) Guard(socket bool, next http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		policy, route, from := g.Policy(), routeOf(r), g.sources.of(r.RemoteAddr)
		shown := credentials(r, policy, socket)
		caller, known := policy.Identify(shown)
		refuse := func(err error) {
			if from.log.Allow() {
				g.Log.Warn("request refused", "from", r.RemoteAddr, "caller", caller.Name, "route", fmt.Sprintf("%.80s", route), "cause", err)
			}
		}
		err := from.admit(r.Context(), caller.Name, known)
		if err == nil && !known {
			w.Header().Set("WWW-Authenticate", challenge(route))
			err = api.Errorf(http.StatusUnauthorized, "the token is missing or wrong; it is the content of a token_file of the conductor's, and --token-file gives it")
		}
		if err == nil && !api.Opens(caller.Role, route) {
			err = api.Errorf(http.StatusForbidden, "%s has the role %q, which may not use %.80q", caller.Name, caller.Role, r.Method+" "+r.URL.Path)
		}
		if err != nil {
			refuse(err)
			api.WriteError(w, err)
			return
		}
		outdated := func() bool {
			latest := g.Policy()
			if latest == policy {
				return false
			}
			policy = latest
			now, known := policy.Identify(credentials(r, policy, socket))
			return !known || !reflect.DeepEqual(now, caller)
		}
		next.ServeHTTP(w, r.WithContext(context.WithValue(api.OnBehalfOf(r.Context(), shown), visitKey{}, visit{caller, refuse, outdated})))
	})
}

// credentials returns those that count for a request.
func credentials(r *http.Request, policy *access.Policy, socket bool) access.Credentials {
	shown := access.Credentials{Token: api.BearerToken(r), Socket: socket}
	// A browser sends a password with any request that any site makes it send, so one opens only the page.
	if _, password, ok := r.BasicAuth(); ok && routeOf(r) == api.RoutePage {
		shown.Token = site.Secret(password)
	}
	if r.TLS != nil && len(r.TLS.VerifiedChains) > 0 {
		leaf := r.TLS.VerifiedChains[0][0]
		shown.Certificate = &access.Certificate{Subject: leaf.Subject.String(), CommonName: leaf.Subject.CommonName, DNSNames: leaf.DNSNames}
	}
	if behind, relayed := api.RelayedCaller(r); relayed {
		return policy.Behind(shown, behind)
	}
	return shown
}

func challenge(route string) string {
	if route == api.RoutePage {
		return `Basic realm="Fairlead: any name, and the token as the password"`
	}
	return "Bearer"
}
