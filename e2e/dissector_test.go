package e2e

import (
	"bytes"
	"crypto/tls"
	"crypto/x509"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"net/netip"
	"path/filepath"
	"slices"
	"testing"

	"github.com/quic-go/quic-go"

	"fairlead/internal/lab"
	"fairlead/internal/lab/labtest"
	"fairlead/internal/site"
	"fairlead/internal/snapshot"
	"fairlead/quiclb"
)

const (
	quicPort     = 443
	downloadSize = 1 << 20
)

// roam gives the client another address of a VIP's family, and returns it.
func (s *testSite) roam(vip netip.Addr) netip.Addr {
	s.t.Helper()
	home := s.Client.AddressFor(vip)
	s.must(s.Client.AddAddress(lab.Device, netip.PrefixFrom(home.Next(), home.BitLen())))
	return home.Next()
}

// clientSocket opens a UDP socket whose flow to the site's one service, were its address hashed, would go to this backend.
func (s *testSite) clientSocket(from netip.Addr, backend string) net.PacketConn {
	s.t.Helper()
	published := s.snapshot()
	service := &published.Services[0]
	current, _ := service.Columns()
	for range 1000 {
		socket := s.listen(s.Client, "udp", netip.AddrPortFrom(from, 0).String())
		bucket := snapshot.ShapeOf(&service.Frontend, published.Key).Bucket(socket.LocalAddr().(*net.UDPAddr).AddrPort())
		if service.Backends[current[bucket]].Name == backend {
			return socket
		}
	}
	s.t.Fatalf("no port of %v has a bucket of %s", from, backend)
	return nil
}

func download() io.Reader { return io.LimitReader(rand.NewChaCha8([32]byte{}), downloadSize) }

// serveQUIC answers each connection with a stream: the download, and then the client's address by that time.
func (s *testSite) serveQUIC(h *lab.Host, id *identity) {
	s.t.Helper()
	socket, err := h.ListenPacket("udp", fmt.Sprint(":", quicPort))
	s.must(err)
	transport := &quic.Transport{Conn: socket, ConnectionIDGenerator: quiclb.New(h.Name)}
	s.t.Cleanup(func() { _, _ = transport.Close(), socket.Close() })
	certificate := tls.Certificate{Certificate: [][]byte{id.cert.Raw}, PrivateKey: id.key}
	listener, err := transport.Listen(&tls.Config{Certificates: []tls.Certificate{certificate}, NextProtos: []string{"download"}}, quicConfig())
	s.must(err)
	go func() {
		for {
			conn, err := listener.Accept(s.t.Context())
			if err != nil {
				return
			}
			go func() {
				// The client notices whatever fails here.
				if stream, err := conn.OpenUniStream(); err == nil {
					_, _ = io.Copy(stream, download())
					_, _ = fmt.Fprint(stream, conn.RemoteAddr())
					_ = stream.Close()
				}
			}()
		}
	}()
}

// quicConfig keeps the server at most a small window ahead of the reader.
func quicConfig() *quic.Config {
	return &quic.Config{
		MaxIdleTimeout: labtest.Patience, HandshakeIdleTimeout: labtest.Patience,
		InitialStreamReceiveWindow: downloadSize / 16, MaxStreamReceiveWindow: downloadSize / 16,
	}
}

type quicDownload struct {
	*testSite
	vip    netip.AddrPort
	conn   *quic.Conn
	stream *quic.ReceiveStream
	want   io.Reader
}

func (s *testSite) quicTransport(socket net.PacketConn) *quic.Transport {
	transport := &quic.Transport{Conn: socket}
	s.t.Cleanup(func() { _ = transport.Close() })
	return transport
}

func (s *testSite) startDownload(vip netip.AddrPort, server *identity) *quicDownload {
	s.t.Helper()
	trusted := x509.NewCertPool()
	trusted.AddCert(server.cert)
	secure := &tls.Config{RootCAs: trusted, ServerName: server.cert.IPAddresses[0].String(), NextProtos: []string{"download"}}
	socket := s.clientSocket(s.Client.AddressFor(vip.Addr()), "a")
	conn, err := s.quicTransport(socket).Dial(s.ctx(), net.UDPAddrFromAddrPort(vip), secure, quicConfig())
	s.must(err)
	stream, err := conn.AcceptUniStream(s.ctx())
	s.must(err)
	return &quicDownload{s, vip, conn, stream, download()}
}

func (d *quicDownload) read(size int) {
	d.t.Helper()
	got, want := make([]byte, size), make([]byte, size)
	_, err := io.ReadFull(d.stream, got)
	_, _ = io.ReadFull(d.want, want)
	if err != nil || !bytes.Equal(got, want) {
		d.t.Fatalf("the download from %v is damaged: %v", d.vip, err)
	}
}

func TestQUICDownloadSurvivesANewAddressAndANewBackend(t *testing.T) {
	t.Parallel()
	s := newSite(t, lab.Options{})
	s.addBalancers("lb1", "lb2")
	backends := s.addBackends("a", "b", "c")
	server := s.issue("server", nil)
	issued, err := tls.LoadX509KeyPair(filepath.Join(s.Dir, "server.crt"), filepath.Join(s.Dir, "server.key"))
	s.must(err)
	server.cert = issued.Leaf
	for _, h := range backends {
		s.serveQUIC(h, server)
	}
	service := lab.Service{
		Name: "h3", Protocol: site.UDP, Ports: []uint16{quicPort}, Backends: backends[:2],
		Keys: lab.Keys{"table": "adaptive", "buckets": "256", "hash": "quic"},
	}
	s.start(service)

	var downloads []*quicDownload
	for _, vip := range bothVIPs {
		d := s.startDownload(netip.AddrPortFrom(vip, quicPort), server)
		d.read(downloadSize / 4)
		downloads = append(downloads, d)
	}
	service.Backends = backends
	s.apply(service)
	s.awaitServing()
	for _, d := range downloads {
		d.read(downloadSize / 4)
		// By its addresses alone, the connection would now belong to the newcomer.
		socket := s.clientSocket(s.roam(d.vip.Addr()), "c")
		path, err := d.conn.AddPath(s.quicTransport(socket))
		s.must(err)
		s.must(path.Probe(s.ctx()), path.Switch())
		d.read(downloadSize / 2)
		if seen, err := io.ReadAll(d.stream); err != nil || string(seen) != socket.LocalAddr().String() {
			t.Errorf("at the end the server sent to %q (%v), not to %v", seen, err, socket.LocalAddr())
		}
	}
}

func TestSessionStaysOnItsBackendAtANewAddress(t *testing.T) {
	t.Parallel()
	s := newSite(t, lab.Options{})
	s.addBalancers("lb1", "lb2")
	s.addBackends("a", "b", "c")
	s.start(lab.Service{
		Name: "vpn", Protocol: site.UDP, Ports: []uint16{lab.EchoPort},
		Keys: lab.Keys{"table": "adaptive", "buckets": "256", "hash": "session", "session": "{offset: 1, length: 3}"},
	})
	var sockets []net.PacketConn
	var vips []netip.AddrPort
	for _, address := range bothVIPs {
		vip := netip.AddrPortFrom(address, lab.EchoPort)
		sockets = append(sockets, s.clientSocket(s.Client.AddressFor(address), "a"), s.clientSocket(s.roam(address), "b"))
		vips = append(vips, vip, vip)
	}
	used := map[string]bool{}
	for session := range byte(60) {
		var backends []string
		for i, socket := range sockets {
			// Only the three bytes after the first are the same in all of a session's packets.
			backends = append(backends, s.askByDatagram(socket, vips[i], []byte{byte(i), 7, session, 7, byte(i)}))
		}
		if len(slices.Compact(slices.Clone(backends))) != 1 {
			t.Fatalf("from four addresses, session %d went to %v", session, backends)
		}
		used[backends[0]] = true
	}
	if len(used) != 3 {
		t.Errorf("the sessions went only to %v", used)
	}
}

// askByDatagram returns the name of the backend that answers.
func (s *testSite) askByDatagram(socket net.PacketConn, vip netip.AddrPort, payload []byte) string {
	s.t.Helper()
	_, err := socket.WriteTo(payload, net.UDPAddrFromAddrPort(vip))
	s.must(err)
	answer := make([]byte, 1500)
	n, _, err := socket.ReadFrom(answer)
	s.must(err)
	return decode[lab.Answer](s.t, string(answer[:n])).Backend
}
