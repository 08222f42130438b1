package lab

import (
	"context"
	"crypto/sha256"
	"encoding/hex"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"net/http"
	"net/netip"
	"strconv"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/net/ipv4"
	"golang.org/x/net/ipv6"

	"fairlead/internal/lab/netns"
)

// The ports of a Server, on all addresses of both families.
const (
	// HTTPPort answers any path with an Answer, except /healthz and /download/BYTES.
	HTTPPort = 80
	// EchoPort on TCP sends an Answer on one line, then whatever it receives.
	// On UDP it sends an Answer for each datagram.
	EchoPort = 7000
)

// Answer is what a backend says about a request.
type Answer struct {
	Backend string `json:"backend"`
	// Client is the sender as the backend saw it.
	Client netip.AddrPort `json:"client"`
	// Digest is the SHA-256 of the request's body, or of the datagram.
	Digest string `json:"digest,omitempty"`
}

func digest(r io.Reader) (string, error) {
	hash := sha256.New()
	_, err := io.Copy(hash, r)
	return hex.EncodeToString(hash.Sum(nil)), err
}

// noise returns bytes that depend on their number alone.
func noise(size int64) io.Reader { return io.LimitReader(rand.NewChaCha8([32]byte{}), size) }

// Server is the application on a backend.
type Server struct {
	name      string
	namespace *netns.Namespace
	stop      context.CancelFunc
	running   sync.WaitGroup
	unhealthy atomic.Bool
	// echoing has the open connections to EchoPort, by client.
	echoing sync.Map
}

// NewServer returns a stopped Server, which answers with this name. It ends with the lab.
func (l *Lab) NewServer(name string, n *netns.Namespace) *Server {
	s := &Server{name: name, namespace: n}
	l.OnClose(s.Stop)
	return s
}

// SetHealthy chooses between 200, the default, and 503 for /healthz.
func (s *Server) SetHealthy(healthy bool) { s.unhealthy.Store(!healthy) }

// Hangup closes a client's connection to EchoPort from this side, which then keeps it in TIME_WAIT.
func (s *Server) Hangup(client netip.AddrPort) {
	if conn, found := s.echoing.Load(client.String()); found {
		_ = conn.(net.Conn).Close() // the client notices
	}
}

// Stop closes every socket, as if the application had died.
func (s *Server) Stop() {
	if s.stop != nil {
		s.stop()
	}
	s.running.Wait()
}

// Start starts a stopped server.
func (s *Server) Start() error {
	ctx, stop := context.WithCancel(context.Background())
	s.stop = stop
	err := errors.Join(s.serveHTTP(ctx), s.serveEcho(ctx), s.serveUDP(ctx, "udp4"), s.serveUDP(ctx, "udp6"))
	if err != nil {
		s.Stop()
	}
	return err
}

// serve runs f in the background, and closes socket when f returns or ctx ends.
func (s *Server) serve(ctx context.Context, socket io.Closer, f func()) {
	ctx, cancel := context.WithCancel(ctx)
	s.running.Go(func() {
		defer cancel()
		f()
	})
	s.running.Go(func() {
		<-ctx.Done()
		_ = socket.Close() // only the peer can tell what was lost
	})
}

func (s *Server) answer(client, digest string) []byte {
	line, _ := json.Marshal(Answer{s.name, netip.MustParseAddrPort(client), digest}) // strings cannot fail
	return append(line, '\n')
}

// The handlers ignore errors: a failure is for the client to notice and count.
func (s *Server) serveHTTP(ctx context.Context) error {
	listener, err := s.namespace.Listen("tcp", fmt.Sprint("[::]:", HTTPPort))
	if err != nil {
		return err
	}
	mux := http.NewServeMux()
	mux.HandleFunc("/", func(w http.ResponseWriter, r *http.Request) {
		if sum, err := digest(r.Body); err == nil {
			_, _ = w.Write(s.answer(r.RemoteAddr, sum))
		}
	})
	mux.HandleFunc("/healthz", func(w http.ResponseWriter, _ *http.Request) {
		if s.unhealthy.Load() {
			w.WriteHeader(http.StatusServiceUnavailable)
		}
	})
	mux.HandleFunc("/download/{bytes}", func(w http.ResponseWriter, r *http.Request) {
		size, _ := strconv.ParseInt(r.PathValue("bytes"), 10, 64)
		_, _ = w.Write(s.answer(r.RemoteAddr, ""))
		_, _ = io.Copy(w, noise(size))
	})
	server := &http.Server{Handler: mux, ReadHeaderTimeout: time.Minute}
	s.serve(ctx, server, func() { _ = server.Serve(listener) })
	return nil
}

func (s *Server) serveEcho(ctx context.Context) error {
	listener, err := s.namespace.Listen("tcp", fmt.Sprint("[::]:", EchoPort))
	if err != nil {
		return err
	}
	s.serve(ctx, listener, func() {
		for {
			conn, err := listener.Accept()
			if err != nil {
				return
			}
			s.serve(ctx, conn, func() {
				if tcp, ok := conn.(*net.TCPConn); ok {
					_ = tcp.SetKeepAlive(false) // an idle connection must send nothing at all
				}
				s.echoing.Store(conn.RemoteAddr().String(), conn)
				defer s.echoing.CompareAndDelete(conn.RemoteAddr().String(), conn)
				_, _ = conn.Write(s.answer(conn.RemoteAddr().String(), ""))
				// The wrappers rule out splice, which takes a pipe for each connection.
				_, _ = io.CopyBuffer(struct{ io.Writer }{conn}, struct{ io.Reader }{conn}, make([]byte, 4096))
			})
		}
	})
	return nil
}

func (s *Server) serveUDP(ctx context.Context, network string) error {
	socket, err := s.namespace.ListenPacket(network, fmt.Sprint(":", EchoPort))
	if err != nil {
		return err
	}
	conn, _ := socket.(*net.UDPConn)
	var replyFrom func(oob []byte) []byte
	if network == "udp4" {
		err, replyFrom = ipv4.NewPacketConn(conn).SetControlMessage(ipv4.FlagDst, true), replyFrom4
	} else {
		err, replyFrom = ipv6.NewPacketConn(conn).SetControlMessage(ipv6.FlagDst, true), replyFrom6
	}
	s.serve(ctx, conn, func() {
		datagram, oob := make([]byte, 1<<16), make([]byte, 128)
		for {
			n, oobn, _, client, err := conn.ReadMsgUDPAddrPort(datagram, oob)
			if err != nil {
				return
			}
			sum := sha256.Sum256(datagram[:n])
			_, _, _ = conn.WriteMsgUDPAddrPort(s.answer(client.String(), hex.EncodeToString(sum[:])), replyFrom(oob[:oobn]), client)
		}
	})
	return err
}

// replyFrom4 and replyFrom6 make a reply leave from the address that was
// asked. A wildcard socket would use the backend's own, not the VIP.
func replyFrom4(oob []byte) []byte {
	var received ipv4.ControlMessage
	_ = received.Parse(oob) // the kernel wrote it
	return (&ipv4.ControlMessage{Src: received.Dst}).Marshal()
}

func replyFrom6(oob []byte) []byte {
	var received ipv6.ControlMessage
	_ = received.Parse(oob) // the kernel wrote it
	return (&ipv6.ControlMessage{Src: received.Dst}).Marshal()
}
