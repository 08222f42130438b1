package consultest

import (
	"context"
	"net"
	"net/http"
	"net/http/httputil"
	"net/url"
	"sync/atomic"

	"fairlead/internal/lab/labtest"
)

// Fault handles a request in Consul's place, and may pass it on.
type Fault func(w http.ResponseWriter, r *http.Request, consul http.Handler)

// Proxy stands before an agent, for the faults that Consul cannot be asked to have.
type Proxy struct {
	URL    string
	period atomic.Pointer[period]
}

// period is the time from one Set to the next.
type period struct {
	fault Fault
	ctx   context.Context
	end   context.CancelFunc
}

// Proxy serves on a listener until the test ends.
func (a *Agent) Proxy(listener net.Listener) *Proxy {
	a.tb.Helper()
	target, err := url.Parse(a.URL)
	labtest.Must(a.tb, err)
	consul := &httputil.ReverseProxy{
		Transport:    a.Transport,
		Rewrite:      func(r *httputil.ProxyRequest) { r.SetURL(target) },
		ErrorHandler: func(w http.ResponseWriter, _ *http.Request, _ error) { w.WriteHeader(http.StatusBadGateway) },
	}
	p := &Proxy{URL: "http://" + listener.Addr().String()}
	p.Set(nil)
	server := &http.Server{Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		period := p.period.Load()
		ctx, cancel := context.WithCancel(r.Context())
		defer cancel()
		if r.URL.Query().Has("index") {
			defer context.AfterFunc(period.ctx, cancel)()
		}
		if r = r.WithContext(ctx); period.fault != nil {
			period.fault(w, r, consul)
		} else {
			consul.ServeHTTP(w, r)
		}
	})}
	go func() { _ = server.Serve(listener) }() // it ends with Close
	a.tb.Cleanup(func() { _ = server.Close() })
	return p
}

// Set applies a fault to the requests that come from now on, and breaks off blocking queries so that they meet it too.
// Nil ends it.
func (p *Proxy) Set(fault Fault) {
	next := &period{fault: fault}
	next.ctx, next.end = context.WithCancel(context.Background())
	if last := p.period.Swap(next); last != nil {
		last.end()
	}
}

// Answer is the fault of giving one answer to everything.
func Answer(code int, body string) Fault {
	return func(w http.ResponseWriter, _ *http.Request, _ http.Handler) {
		w.Header().Set("X-Consul-Index", "1")
		w.Header().Set("X-Consul-LastContact", "0")
		w.WriteHeader(code)
		_, _ = w.Write([]byte(body)) // the client may have gone
	}
}
