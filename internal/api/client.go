package api

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/url"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"fairlead/internal/config"
	"fairlead/internal/site"
)

const (
	// PollTime is the longest that a conductor holds a request for the next snapshot.
	PollTime = 10 * time.Second
	// CrowdPollTime takes its place for the backends of a large site, whose answers are small. It must end within
	// PollTime and answerTime together, after which clients give up.
	CrowdPollTime = 25 * time.Second
	// answerTime is how much longer than PollTime a client waits for any answer.
	answerTime = 20 * time.Second
)

// Error is a server's refusal.
type Error struct {
	Code    int    `json:"-"`
	Message string `json:"error"`
}

func (e *Error) Error() string { return e.Message }

// Errorf returns a refusal with an HTTP status code.
func Errorf(code int, format string, args ...any) error {
	return &Error{code, fmt.Sprintf(format, args...)}
}

// StatusRefused is the HTTP status code with which a guard refuses a change.
const StatusRefused = http.StatusPreconditionFailed

// HasCode reports whether err is a refusal with this HTTP status code.
func HasCode(err error, code int) bool {
	var refusal *Error
	return errors.As(err, &refusal) && refusal.Code == code
}

// Client talks to a conductor.
type Client struct {
	// Agent is the name of the agent that uses the client, if one does.
	Agent string

	target string
	base   *url.URL
	token  site.Secret
	http   *http.Client
	// locate is set, in place of base, where the conductor moves.
	locate  func(context.Context) (string, error)
	located atomic.Pointer[location]
}

// NewTransport returns a transport with no proxy: one set in the environment for other programs must not see a token.
func NewTransport(files config.ClientTLS) (*http.Transport, error) {
	secure, err := clientTLS(files)
	d := &dialer{resolved: map[string][]string{}}
	return &http.Transport{DialContext: d.dial, IdleConnTimeout: time.Minute, TLSClientConfig: secure}, err
}

// NewClient returns a client for a conductor's URL or the path of its socket.
func NewClient(target string, token site.Secret, files config.ClientTLS) (*Client, error) {
	transport, err := NewTransport(files)
	if err != nil {
		return nil, err
	}
	c := &Client{target: target, token: token, http: &http.Client{Transport: transport, Timeout: PollTime + answerTime}}

	if path := strings.TrimPrefix(target, "unix://"); !strings.Contains(path, "://") {
		dial := (&net.Dialer{Timeout: dialTime}).DialContext
		transport.DialContext = func(ctx context.Context, _, _ string) (net.Conn, error) {
			return WithShortPath(path, func(short string) (net.Conn, error) { return dial(ctx, "unix", short) })
		}
		c.base = &url.URL{Scheme: "http", Host: "fairlead"}
		return c, nil
	}
	if c.base, err = parseBase(target); err != nil {
		return nil, err
	}
	return c, nil
}

func parseBase(target string) (*url.URL, error) {
	base, err := url.Parse(target)
	if err != nil || (base.Scheme != "http" && base.Scheme != "https") || base.Host == "" {
		return nil, fmt.Errorf("conductor %q is neither an http or https URL nor a socket's path", target)
	}
	return base, nil
}

// Close drops the client's idle connections.
func (c *Client) Close() { c.http.CloseIdleConnections() }

func (c *Client) authorize(req *http.Request) {
	req.Header.Del("Authorization")
	if c.token != "" {
		req.Header.Set("Authorization", "Bearer "+string(c.token))
	}
	nameCaller(req)
}

// unreachable explains a request that got no answer. One that was sent may still be carried out, as by a conductor
// that is only paused.
func (c *Client) unreachable(route string, err error) error {
	if wrapper, ok := errors.AsType[*url.Error](err); ok {
		err = wrapper.Err
	}
	failure, _ := errors.AsType[*net.OpError](err)
	if slices.Contains(commandRoutes, route) && (failure == nil || failure.Op != "dial") {
		err = fmt.Errorf("%w; the command may have taken effect, or may yet, so look at 'fairlead status'", err)
	}
	return fmt.Errorf("no answer from the conductor at %s: %w", c.target, err)
}

// do sends a request to a route, and returns the body of a successful answer.
func (c *Client) do(ctx context.Context, route string, query url.Values, body []byte) ([]byte, error) {
	answer, err := c.send(ctx, c.http, route, query, body)
	if err != nil {
		return nil, err
	}
	return c.read(route, answer)
}

func (c *Client) read(route string, answer io.ReadCloser) ([]byte, error) {
	defer func() { _ = answer.Close() }()
	data, err := io.ReadAll(io.LimitReader(answer, MaxSnapshotSize))
	if err != nil {
		return nil, c.unreachable(route, err)
	}
	return data, nil
}

// open is send for an answer that goes on for as long as the caller reads it, and so has no time-out.
func (c *Client) open(ctx context.Context, route string, body []byte) (io.ReadCloser, error) {
	return c.send(ctx, &http.Client{Transport: c.http.Transport}, route, nil, body)
}

// send returns the body of a successful answer, which the caller closes.
func (c *Client) send(ctx context.Context, via *http.Client, route string, query url.Values, body []byte) (io.ReadCloser, error) {
	locate := c.fixed
	if slices.Contains(AgentRoutes, route) {
		locate = c.lately
	}
	fixed, err := locate(ctx)
	if err != nil {
		return nil, err
	}
	answer, err := fixed.sendHere(ctx, via, route, query, body)
	if err != nil {
		c.located.Store(nil)
	}
	return answer, err
}

func (c *Client) sendHere(ctx context.Context, via *http.Client, route string, query url.Values, body []byte) (io.ReadCloser, error) {
	method, path, _ := strings.Cut(route, " ")
	u := c.base.JoinPath(path)
	u.RawQuery = query.Encode()
	req, err := http.NewRequestWithContext(ctx, method, u.String(), bytes.NewReader(body))
	if err != nil {
		return nil, err
	}
	c.authorize(req)
	if route == RouteReports {
		AddUpgrade(req.Header)
	}
	resp, err := via.Do(req)
	if err != nil {
		return nil, c.unreachable(route, err)
	}
	if resp.StatusCode < http.StatusMultipleChoices {
		return resp.Body, nil
	}
	data, err := c.read(route, resp.Body)
	if err != nil {
		return nil, err
	}
	refusal := &Error{Code: resp.StatusCode}
	if json.Unmarshal(data, refusal) != nil || refusal.Message == "" {
		refusal.Message = fmt.Sprintf("%s answered %s: %.80q", c.target, resp.Status, bytes.TrimSpace(data))
		if resp.StatusCode == http.StatusNotFound {
			refusal.Message += "; if that is a conductor, it is too old for this command"
		}
	}
	return nil, refusal
}

// call sends a request as JSON, unless it is nil, and decodes the answer.
func call[Response, Request any](ctx context.Context, c *Client, route string, request *Request) (Response, error) {
	var body []byte
	if request != nil {
		var err error
		if body, err = json.Marshal(request); err != nil {
			return *new(Response), err
		}
	}
	return exchange[Response](ctx, c, route, nil, body)
}

// exchange sends a request, and decodes the answer.
func exchange[Response any](ctx context.Context, c *Client, route string, query url.Values, body []byte) (response Response, err error) {
	if body, err = c.do(ctx, route, query, body); err != nil {
		return response, err
	}
	if err := json.Unmarshal(body, &response); err != nil {
		return response, fmt.Errorf("%s is not a Fairlead conductor: %w", c.target, err)
	}
	return response, nil
}

// Status returns the state of the site.
func (c *Client) Status(ctx context.Context) (Status, error) {
	return call[Status, None](ctx, c, RouteStatus, nil)
}

// WriteError answers with an error, under its own status code if it is an *Error.
func WriteError(w http.ResponseWriter, err error) {
	refusal := &Error{Code: http.StatusInternalServerError, Message: err.Error()}
	errors.As(err, &refusal)
	w.Header().Set("Content-Type", "application/json")
	w.WriteHeader(refusal.Code)
	_ = json.NewEncoder(w).Encode(refusal)
}
