package api

import (
	"context"
	"encoding/json"
	"errors"
	"io"
	"net/http"
)

// Limits on what is read from the other side.
const (
	MaxRequestSize  = 32 << 20
	MaxSnapshotSize = 512 << 20
)

// None is the body of a request or an answer that has nothing to say.
type None struct{}

// Handle serves a function as JSON. An *Error from it is sent with its own status code.
func Handle[Request, Response any](f func(context.Context, *Request) (Response, error)) http.Handler {
	return HandleBytes(MaxRequestSize, func(r *http.Request, body []byte) ([]byte, error) {
		request := new(Request)
		if r.Method != http.MethodGet {
			if err := json.Unmarshal(body, request); err != nil {
				return nil, Errorf(http.StatusBadRequest, "the request is not valid: %v", err)
			}
		}
		response, err := f(r.Context(), request)
		if err != nil {
			return nil, err
		}
		return json.Marshal(response)
	})
}

// HandleBytes serves a function that does its own encoding, for requests of up to limit bytes.
func HandleBytes(limit int64, f func(r *http.Request, body []byte) ([]byte, error)) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		body, err := io.ReadAll(http.MaxBytesReader(w, r.Body, limit))
		if tooLarge := new(http.MaxBytesError); errors.As(err, &tooLarge) {
			err = Errorf(http.StatusRequestEntityTooLarge, "the request is larger than the limit of %d MiB", limit>>20)
		}
		if err == nil {
			body, err = f(r, body)
		}
		switch {
		case err != nil:
			WriteError(w, err)
		case body == nil:
			w.WriteHeader(http.StatusNoContent)
		default:
			w.Header().Set("Content-Type", "application/json")
			_, _ = w.Write(body)
		}
	})
}

// WriteError answers with an error, under its own status code if it is an *Error.
func WriteError(w http.ResponseWriter, err error) {
	refusal := &Error{Code: http.StatusInternalServerError, Message: err.Error()}
	errors.As(err, &refusal)
	w.Header().Set("Content-Type", "application/json")
	w.WriteHeader(refusal.Code)
	_ = json.NewEncoder(w).Encode(refusal)
}
