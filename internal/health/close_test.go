package health

import (
	"bufio"
	"crypto/tls"
	"errors"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"strings"
	"syscall"
	"testing"
	"time"

	"fairlead/internal/lab/labtest"
	"fairlead/internal/site"
)

// serveOne answers a check with more than the check reads. It returns the error that an application would log.
func serveOne(listener net.Listener, probe site.Probe, certificates []tls.Certificate) error {
	conn, err := listener.Accept()
	if err != nil {
		return err
	}
	defer conn.Close()
	if probe == site.ProbeHTTPS {
		conn = tls.Server(conn, &tls.Config{Certificates: certificates})
	}
	if probe != site.ProbeTCP {
		if _, err := http.ReadRequest(bufio.NewReader(conn)); err != nil {
			return err
		}
	}
	if _, err := io.WriteString(conn, "HTTP/1.1 200 OK\r\n\r\n"+strings.Repeat(".", 20000)); err != nil {
		return err
	}
	if _, err := io.Copy(io.Discard, conn); err != nil {
		return err
	}
	// A reset that follows the FIN shows only in a write.
	_, err = io.WriteString(conn, "goodbye")
	return err
}

func TestACheckEndsWithAResetUnlessToldOtherwise(t *testing.T) {
	t.Parallel()
	secure := httptest.NewTLSServer(nil)
	defer secure.Close()
	for _, probe := range []site.Probe{site.ProbeTCP, site.ProbeHTTP, site.ProbeHTTPS} {
		for _, orderly := range []bool{false, true} {
			listener, err := net.Listen("tcp", "127.0.0.1:0")
			labtest.Must(t, err)
			logged := make(chan error, 1)
			go func() { logged <- serveOne(listener, probe, secure.TLS.Certificates) }()
			check := target{address: loopback, HealthCheck: site.HealthCheck{
				Probe: probe, Port: portOf(listener.Addr()), Path: "/", Timeout: labtest.Patience, OrderlyClose: orderly,
			}}
			if got, err := check.probe(t.Context(), nil); err != nil || got.state != site.Up {
				t.Errorf("%s, orderly %v: the check gave %+v, %v", probe, orderly, got, err)
			}
			err = <-logged
			if reset := errors.Is(err, syscall.ECONNRESET) || errors.Is(err, syscall.EPIPE); orderly && err != nil || !orderly && !reset {
				t.Errorf("%s, orderly %v: the server met the error %v", probe, orderly, err)
			}
			labtest.Must(t, listener.Close())
		}
	}
}

func TestAServerThatNeverClosesPassesAnOrderlyCheck(t *testing.T) {
	t.Parallel()
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	labtest.Must(t, err)
	defer listener.Close()
	check := target{address: loopback, HealthCheck: site.HealthCheck{
		Probe: site.ProbeTCP, Port: portOf(listener.Addr()), Timeout: time.Second, OrderlyClose: true,
	}}
	if got, err := check.probe(t.Context(), nil); err != nil || got.state != site.Up {
		t.Errorf("the check gave %+v, %v", got, err)
	}
}
