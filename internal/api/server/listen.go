package server

import (
	"context"
	"crypto/tls"
	"errors"
	"io/fs"
	"log/slog"
	"net"
	"net/http"
	"os"
	"time"

	"fairlead/internal/api"
)

type socketListener struct {
	*net.UnixListener
	path string
}

func (l socketListener) Close() error {
	_ = os.Remove(l.path)
	return l.UnixListener.Close()
}

// ListenSocket listens on a Unix socket that only its owner can use. The caller holds the lock of the state
// directory, so a socket that is already there is a dead process's.
func ListenSocket(path string) (net.Listener, error) {
	if err := os.Remove(path); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, err
	}
	l, err := api.WithShortPath(path, func(short string) (*net.UnixListener, error) {
		return net.ListenUnix("unix", &net.UnixAddr{Name: short, Net: "unix"})
	})
	if err != nil {
		return nil, err
	}
	l.SetUnlinkOnClose(false)
	listener := socketListener{l, path}
	if err := os.Chmod(path, 0o600); err != nil {
		return nil, errors.Join(err, listener.Close())
	}
	return listener, nil
}

// ListenTCP listens on an address. If secure returns settings for TLS, it is asked for them at each handshake.
func ListenTCP(address string, secure func() *tls.Config) (net.Listener, error) {
	l, err := net.Listen("tcp", address)
	if err != nil || secure() == nil {
		return l, err
	}
	return tls.NewListener(l, &tls.Config{GetConfigForClient: func(*tls.ClientHelloInfo) (*tls.Config, error) { return secure(), nil }}), nil
}

// Serve answers requests on a listener until ctx ends, and closes it.
func Serve(ctx context.Context, l net.Listener, handler http.Handler, log *slog.Logger) error {
	server := &http.Server{
		Handler:           handler,
		BaseContext:       func(net.Listener) context.Context { return ctx }, // Close would leave relayed streams open.
		ReadHeaderTimeout: 10 * time.Second,
		ReadTimeout:       time.Minute,
		IdleTimeout:       2 * time.Minute,
		MaxHeaderBytes:    16 << 10,
		ErrorLog:          slog.NewLogLogger(log.Handler(), slog.LevelDebug),
	}
	defer context.AfterFunc(ctx, func() { _ = server.Close() })()
	if err := server.Serve(l); !errors.Is(err, http.ErrServerClosed) {
		return err
	}
	return nil
}
