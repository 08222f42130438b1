package api

import (
	"context"
	"fmt"
	"net/http"
	"strings"

	"fairlead/internal/config"
	"fairlead/internal/site"
)

// NewRovingClient returns a client that asks locate for the conductor's URL before each request.
func NewRovingClient(locate func(context.Context) (string, error), token site.Secret, files config.ClientTLS) (*Client, error) {
	transport, err := NewTransport(files)
	if err != nil {
		return nil, err
	}
	c := &Client{target: "the URL that the store gives", token: token, http: &http.Client{Transport: transport, Timeout: PollTime + answerTime}}
	c.locate = func(ctx context.Context) (string, error) {
		target, err := locate(ctx)
		if err == nil && files != (config.ClientTLS{}) && !strings.HasPrefix(target, "https://") {
			return "", fmt.Errorf("the active conductor is at %q, and this client is set up for TLS; give every conductor a certificate", target)
		}
		return target, err
	}
	return c, nil
}

// fixed returns a client for where the conductor is now.
func (c *Client) fixed(ctx context.Context) (*Client, error) {
	if c.locate == nil {
		return c, nil
	}
	target, err := c.locate(ctx)
	if err != nil {
		return nil, err
	}
	base, err := parseBase(target)
	return &Client{target: target, base: base, token: c.token, http: c.http}, err
}
