package api

import (
	"crypto/tls"
	"crypto/x509"
	"fmt"
	"os"

	"fairlead/internal/config"
)

func clientTLS(files config.ClientTLS) (*tls.Config, error) {
	cfg := &tls.Config{MinVersion: tls.VersionTLS12}
	var err error
	if cfg.RootCAs, err = loadCA(files.CA); err != nil {
		return nil, err
	}
	cfg.Certificates, err = loadKeyPair(files.Cert, files.Key)
	return cfg, err
}

// ServerTLS loads the files of a server.
func ServerTLS(files config.ServerTLS) (*tls.Config, error) {
	cfg := &tls.Config{MinVersion: tls.VersionTLS12}
	var err error
	if cfg.ClientCAs, err = loadCA(files.ClientCA); err != nil {
		return nil, err
	}
	if cfg.ClientCAs != nil {
		cfg.ClientAuth = tls.RequireAndVerifyClientCert
	}
	cfg.Certificates, err = loadKeyPair(files.Cert, files.Key)
	return cfg, err
}

func loadKeyPair(cert, key string) ([]tls.Certificate, error) {
	if cert == "" && key == "" {
		return nil, nil
	}
	pair, err := tls.LoadX509KeyPair(cert, key)
	if err != nil {
		return nil, fmt.Errorf("certificate %q with key %q: %w", cert, key, err)
	}
	return []tls.Certificate{pair}, nil
}

func loadCA(path string) (*x509.CertPool, error) {
	if path == "" {
		return nil, nil
	}
	data, err := os.ReadFile(path)
	if err != nil {
		return nil, err
	}
	pool := x509.NewCertPool()
	if !pool.AppendCertsFromPEM(data) {
		return nil, fmt.Errorf("%s holds no PEM certificate", path)
	}
	return pool, nil
}
