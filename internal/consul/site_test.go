package consul

import (
	"context"
	"crypto/sha256"
	"fmt"
	"log/slog"
	"math/rand/v2"
	"net"
	"net/netip"
	"os"
	"testing"
	"time"

	"fairlead/internal/config"
	"fairlead/internal/consul/consultest"
	"fairlead/internal/lab/labtest"
	"fairlead/internal/site"
	"fairlead/internal/snapshot"
)

var loopback = netip.MustParseAddr("127.0.0.1")

func startServer(t *testing.T) *consultest.Agent {
	t.Helper()
	server := consultest.New(t, labtest.Namespace(t), "server", loopback, nil)
	server.Start()
	server.Await()
	return server
}

// connect returns a client whose prefix is the test's own, and the proxy that it goes through.
func connect(t *testing.T, server *consultest.Agent) (*Client, *consultest.Proxy) {
	t.Helper()
	listener, err := new(net.ListenConfig).Listen(t.Context(), "tcp", "127.0.0.1:0")
	labtest.Must(t, err)
	proxy := server.Proxy(listener)
	// The session outlasts the test's patience, so that a successor who gets the lock did not just wait for it.
	client, err := NewClient(config.Consul{Address: proxy.URL, Prefix: fmt.Sprintf("%.8x", sha256.Sum256([]byte(t.Name()))), SessionTTL: labtest.Patience})
	labtest.Must(t, err)
	t.Cleanup(client.Close)
	return client, proxy
}

func patient(t *testing.T) context.Context {
	ctx, cancel := context.WithTimeout(t.Context(), labtest.Patience)
	t.Cleanup(cancel)
	return ctx
}

func candidate(c *Client) *Candidate {
	return c.NewCandidate(slog.New(slog.NewTextHandler(os.Stderr, nil)))
}

func lead(t *testing.T, c *Client, url string) *Term {
	t.Helper()
	term, err := candidate(c).Lead(patient(t), url)
	labtest.Must(t, err)
	t.Cleanup(term.Resign)
	return term
}

func awaitDeposed(t *testing.T, term *Term) {
	t.Helper()
	<-term.Active.Done()
	wantError(t, context.Cause(term.Active), ErrDeposed)
}

// sample returns a snapshot with an adaptive service for each seed. Each table is about 100 KiB, and does not compress.
func sample(sequence uint64, seeds ...uint64) *snapshot.Snapshot {
	const buckets = 8192
	s := &snapshot.Snapshot{ID: snapshot.ID{Sequence: sequence, Origin: "test"}, Created: time.Unix(int64(sequence), 0).UTC()}
	for i, seed := range seeds {
		random := rand.New(rand.NewPCG(seed, 0))
		slots := &snapshot.Slots{Current: make([]uint16, buckets), Previous: make([]uint16, buckets), Changed: make([]uint64, buckets)}
		for b := range buckets {
			slots.Previous[b], slots.Changed[b] = uint16(random.UintN(2)), random.Uint64()
		}
		s.Services = append(s.Services, snapshot.Service{
			Frontend: site.Frontend{Name: fmt.Sprintf("s%03d", i), Table: site.Adaptive, Buckets: buckets},
			Backends: []snapshot.Backend{{Name: "a", Address: loopback, Alias: loopback}, {Name: "b", Address: loopback, Alias: loopback}},
			Slots:    slots,
		})
	}
	return s
}

func count(from, n uint64) (seeds []uint64) {
	for i := range n {
		seeds = append(seeds, from+i)
	}
	return seeds
}

func encode(t *testing.T, s *snapshot.Snapshot) string {
	t.Helper()
	data, err := s.Encode()
	labtest.Must(t, err)
	return string(data)
}

func wantSnapshot(t *testing.T, got, want *snapshot.Snapshot) {
	t.Helper()
	if got == nil {
		t.Fatalf("got no snapshot, want %d", want.Sequence)
	}
	if encode(t, got) != encode(t, want) {
		t.Fatalf("got a snapshot %d that is not the snapshot %d that was saved", got.Sequence, want.Sequence)
	}
}

// follow reads as an agent does, until it has want.
func follow(t *testing.T, r *Reader, have, want *snapshot.Snapshot) *snapshot.Snapshot {
	t.Helper()
	labtest.Eventually(t, fmt.Sprint("snapshot ", want.Sequence), func() bool {
		if s, err := r.Snapshot(patient(t), have, true); err == nil {
			have = s
		}
		return have != nil && have.ID == want.ID
	})
	wantSnapshot(t, have, want)
	return have
}
