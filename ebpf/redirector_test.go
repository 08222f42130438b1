package ebpf

import (
	"testing"
)

func TestRedirectorSmoke(t *testing.T) {
	s := newHopSite(t)
	serveWeb(t, s.a, s.b, s.c)
	inEachTunnel(t, func(t *testing.T, kind tunnelKind, v6 bool) {
		s.steer(t, kind, s.a)
		old := s.connect(t, v6, s.a)
		for _, newcomer := range []*hopBackend{s.b, s.c} {
			s.steer(t, kind, newcomer, s.a)
			expectEcho(t, old)
			s.connect(t, v6, newcomer)
		}
	})
	t.Log(s.b.stats(t))
}
