// Package kube keeps the state of several conductors in a namespace of a Kubernetes cluster.
package kube

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"log/slog"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	corev1 "k8s.io/api/core/v1"

	"fairlead/controlplane/internal/kubeclient"
	"fairlead/controlplane/internal/store"
	"fairlead/internal/envelope"
	"fairlead/internal/wait"
)

const (
	prefix    = "fairlead/"
	leaseName = "fairlead-conductor"
	stateName = "fairlead-state"
	// leaderTime is how long an answer to Leader is used again.
	leaderTime = 500 * time.Millisecond
)

// Store is a store.Store in a namespace of the cluster. A Lease says who is active, and Secrets hold the state, which
// has the site's hash key. The Lease does not guard the state; see stateSecrets.
type Store struct {
	leases   objects[coordinationv1.Lease, *coordinationv1.Lease]
	secrets  objects[corev1.Secret, *corev1.Secret]
	place    string
	duration time.Duration
	log      *slog.Logger
	// state is that of the latest term.
	state atomic.Pointer[stateSecrets]

	mu      sync.Mutex
	leader  string
	fetched time.Time
}

// New returns the store in the client's namespace. place names the conductor's place, such as its host and state
// directory: no two running conductors have the same.
func New(client *kubeclient.Client, place string, leaseTime time.Duration, log *slog.Logger) *Store {
	s := &Store{place: place, duration: leaseTime, log: log}
	s.leases.client, s.leases.namespace, s.leases.resource = client.Coordination, client.Namespace, "leases"
	s.secrets.client, s.secrets.namespace, s.secrets.resource = client.Core, client.Namespace, "secrets"
	return s
}

// Shared implements store.Store.
func (*Store) Shared() bool { return true }

// Lead implements store.Store. It outwaits an API server that is down.
func (s *Store) Lead(ctx context.Context, url string) (context.Context, func(), error) {
	host, _, _ := strings.Cut(s.place, " ")
	c := &candidate{
		leases: s.leases, name: leaseName, id: host + "_" + rand.Text()[:10], url: url, place: s.place,
		duration: s.duration, inherits: s.state.Load() == nil,
	}
	var last string
	for ctx.Err() == nil {
		since := time.Now()
		won, err := c.acquire(ctx)
		if won {
			var active context.Context
			var resign func()
			if active, resign, err = s.begin(ctx, c, since); err == nil {
				return active, resign, nil
			}
		}
		if err != nil && err.Error() != last && ctx.Err() == nil {
			last = err.Error()
			s.log.Error("kubernetes: cannot take part in the election; trying on", "cause", err)
		}
		wait.Sleep(ctx, s.duration/15)
	}
	return nil, nil, ctx.Err()
}

// begin starts the term of a candidate that has just got the Lease.
func (s *Store) begin(ctx context.Context, c *candidate, since time.Time) (context.Context, func(), error) {
	active, end := context.WithCancelCause(ctx)
	var keeper sync.WaitGroup
	keeper.Go(func() { end(c.keep(active, since)) })
	resign := sync.OnceFunc(func() {
		end(nil)
		keeper.Wait()
		ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), s.duration/5)
		defer cancel()
		if err := c.release(ctx); err != nil && !errors.Is(err, store.ErrDeposed) {
			s.log.Warn("kubernetes: cannot free the Lease, so it will expire", "cause", err)
		}
	})
	v := &stateSecrets{secrets: s.secrets, owner: c, active: active, end: end}
	if err := v.claim(active); err != nil {
		resign()
		return nil, nil, fmt.Errorf("claim the state: %w", err)
	}
	s.state.Store(v)
	return active, resign, nil
}

// Leader implements store.Store.
func (s *Store) Leader(ctx context.Context) (string, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if time.Since(s.fetched) < leaderTime {
		return s.leader, nil
	}
	lease, err := s.leases.get(ctx, leaseName)
	if err != nil {
		return "", fmt.Errorf("read the Lease: %w", err)
	}
	s.leader, s.fetched = lease.Annotations[annotationURL], time.Now()
	if holder(lease) == "" {
		s.leader = ""
	}
	return s.leader, nil
}

// Load implements store.Store.
func (s *Store) Load(ctx context.Context) (*store.State, error) {
	data, err := s.state.Load().read(ctx)
	var state *store.State
	if data != nil {
		state, err = store.Decode(data, nil)
	}
	if errors.Is(err, envelope.ErrDamaged) {
		s.log.Error("starting without the stored state", "secret", stateName, "cause", err)
		return nil, nil
	}
	if err != nil {
		return nil, fmt.Errorf("read Secret %s/%s: %w", s.secrets.namespace, stateName, err)
	}
	return state, nil
}

// Save implements store.Store.
func (s *Store) Save(ctx context.Context, state *store.State) error {
	data, err := store.Encode(state)
	if err == nil {
		err = s.state.Load().write(ctx, data)
	}
	if err != nil {
		return fmt.Errorf("write Secret %s/%s: %w", s.secrets.namespace, stateName, err)
	}
	return nil
}
