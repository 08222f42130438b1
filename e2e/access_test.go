package e2e

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/pem"
	"net"
	"testing"
	"time"

	"fairlead/internal/lab"
)

// unchecked is a service that needs no backend to exist.
var unchecked = lab.Service{Name: "web", Keys: lab.Keys{"backends": "[198.51.100.200]", "health": "none"}}

func TestAPIOnTCPNeedsTheToken(t *testing.T) {
	t.Parallel()
	s := newSite(t, lab.Options{})
	desk := s.add(lab.HostSpec{Name: "desk"})
	s.start(unchecked)
	status := func(flags ...string) lab.Result {
		return desk.Fairlead(s.ctx(), append([]string{"status", "--conductor", "http://" + s.ConductorAddress().String()}, flags...)...)
	}

	accepted := status("--token-file", "token")
	s.must(accepted.Err(), contains("status", accepted.Stdout, "web"))
	s.writeFile("other", "another token\n")
	for _, refused := range []lab.Result{status(), status("--token-file", "other")} {
		s.wantStatus(refused, 1)
		s.must(contains("the refusal", refused.Stderr, "token"))
	}

	// A reload rotates the token.
	s.Conductor.Keys = lab.Keys{"token_file": "other"}
	s.must(s.reload())
	s.await(func() error { return status("--token-file", "other").Err() })
	s.wantStatus(status("--token-file", "token"), 1)
}

func TestAPIOnTCPDoesNotStartUnguarded(t *testing.T) {
	t.Parallel()
	s := newSite(t, lab.Options{ConductorKeys: lab.Keys{"token_file": ""}})
	s.must(s.WriteServices(unchecked), s.Start(s.ctx()))
	select {
	case <-s.Conductor.Daemon().Done():
	case <-s.ctx().Done():
		t.Fatal("the conductor runs with neither a token nor client certificates")
	}
	if s.Conductor.Daemon().Wait() == nil {
		t.Error("the conductor ended with exit status 0")
	}
	s.must(contains("the log", s.Conductor.Log(), "conductor.yaml:", "token_file"))
}

// identity is a certificate with its key.
type identity struct {
	cert *x509.Certificate
	key  *ecdsa.PrivateKey
}

// issue writes NAME.crt and NAME.key. Without an issuer the certificate is an authority's own. It is valid for the
// conductor's address, and those of the other hosts.
func (s *testSite) issue(name string, issuer *identity, others ...*lab.Host) *identity {
	s.t.Helper()
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	s.must(err)
	id := &identity{key: key, cert: &x509.Certificate{
		Subject:   pkix.Name{CommonName: name},
		NotBefore: time.Now().Add(-time.Hour), NotAfter: time.Now().Add(time.Hour),
		IPAddresses: []net.IP{s.Conductor.IPv4.AsSlice()},
		IsCA:        issuer == nil, BasicConstraintsValid: true,
	}}
	for _, h := range others {
		id.cert.IPAddresses = append(id.cert.IPAddresses, h.IPv4.AsSlice())
	}
	if issuer == nil {
		issuer = id
	}
	cert, err := x509.CreateCertificate(rand.Reader, id.cert, issuer.cert, &key.PublicKey, issuer.key)
	s.must(err)
	private, err := x509.MarshalPKCS8PrivateKey(key)
	s.must(err)
	s.writeFile(name+".crt", string(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: cert})))
	s.writeFile(name+".key", string(pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: private})))
	return id
}

func TestAPIOnTCPTakesClientCertificates(t *testing.T) {
	t.Parallel()
	s := newSite(t, lab.Options{ConductorKeys: lab.Keys{
		"token_file": "", "tls": "{cert: server.crt, key: server.key, client_ca: ca.crt}", "metrics": "127.0.0.1:7471",
	}})
	ca := s.issue("ca", nil)
	s.issue("server", ca)
	s.issue("member", ca)
	s.issue("stranger", s.issue("other-ca", nil))
	url := "https://" + s.ConductorAddress().String()
	desk := s.add(lab.HostSpec{Name: "desk"})
	// The site is ready only if this agent gets through.
	s.addBalancers("lb1")[0].Keys = lab.Keys{"conductor": url, "token_file": "", "tls": "{ca: ca.crt, cert: member.crt, key: member.key}"}
	s.start(unchecked)
	s.awaitMetrics(s.Conductor, streamedReports)

	for name, c := range map[string]struct {
		flags  []string
		status int
	}{
		"a member":                      {[]string{"--ca", "ca.crt", "--cert", "member.crt", "--key", "member.key"}, 0},
		"no certificate":                {[]string{"--ca", "ca.crt"}, 1},
		"another authority's":           {[]string{"--ca", "ca.crt", "--cert", "stranger.crt", "--key", "stranger.key"}, 1},
		"a conductor that is not known": {[]string{"--ca", "other-ca.crt", "--cert", "member.crt", "--key", "member.key"}, 1},
		"a certificate without its key": {[]string{"--ca", "ca.crt", "--cert", "member.crt"}, 2},
	} {
		t.Run(name, func(t *testing.T) {
			s.on(t).wantStatus(desk.Fairlead(s.ctx(), append([]string{"status", "--conductor", url}, c.flags...)...), c.status)
		})
	}
}
