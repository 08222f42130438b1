package server

import (
	"bufio"
	"bytes"
	"context"
	"encoding/json"
	"io"
	"net"
	"net/http"

	"fairlead/internal/api"
)

// Stream upgrades a connection to api.StreamProtocol, and answers each of its messages with the function that open has
// returned for it. It closes the connection at the first error, when ctx ends, and when the caller's credentials no longer hold.
// TCP's keep-alives end that of a caller which is gone.
func Stream[Request, Response any](ctx context.Context, open func() func(context.Context, *Request) (Response, error)) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		api.AddUpgrade(w.Header())
		if r.Header.Get("Upgrade") != api.StreamProtocol {
			writeError(w, r, api.Errorf(http.StatusUpgradeRequired, "this route is for a connection that is upgraded to %s", api.StreamProtocol))
			return
		}
		w.WriteHeader(http.StatusSwitchingProtocols)
		conn, buffered, err := http.NewResponseController(w).Hijack()
		if err != nil {
			return
		}
		early, _ := buffered.Peek(buffered.Reader.Buffered()) // It has that much.
		lines := api.Lines(io.MultiReader(bytes.NewReader(bytes.Clone(early)), conn))
		// Returning frees the server's buffers and its deep stack, of which there would be one for each agent.
		go converse(context.WithValue(ctx, visitKey{}, r.Context().Value(visitKey{})), conn, lines, open())
	})
}

func converse[Request, Response any](ctx context.Context, conn net.Conn, lines *bufio.Scanner, answer func(context.Context, *Request) (Response, error)) {
	hangUp := func() { _ = conn.Close() }
	defer hangUp()
	defer context.AfterFunc(ctx, hangUp)()
	v, gated := ctx.Value(visitKey{}).(visit)
	answers := json.NewEncoder(conn)
	for lines.Scan() {
		request := new(Request)
		if ctx.Err() != nil || (gated && v.outdated()) || checkLists(lines.Bytes()) != nil || json.Unmarshal(lines.Bytes(), request) != nil {
			return
		}
		response, err := answer(ctx, request)
		if err != nil || answers.Encode(response) != nil {
			return
		}
	}
}
