package kube

import (
	"context"
	"crypto/rand"
	"errors"
	"log/slog"
	"net/http"
	"strings"
	"testing"
	"time"

	"fairlead/controlplane/internal/kubeclient"
	"fairlead/controlplane/internal/store"
	"fairlead/internal/config"
	"fairlead/internal/lab/kubelab"
	"fairlead/internal/lab/labtest"
	"fairlead/internal/site"
	"fairlead/internal/snapshot"
)

const (
	secretsPath = "/api/v1/namespaces/" + kubelab.Namespace + "/secrets"
	leasePath   = "/apis/coordination.k8s.io/v1/namespaces/" + kubelab.Namespace + "/leases/" + leaseName
	// forever is a lease time that no test waits for. Its holder does not look at the Lease again, as if paused.
	forever = 2 * time.Hour
)

func TestMain(m *testing.M) {
	m.Run()
	kubelab.CloseShared()
}

var quiet = slog.New(slog.DiscardHandler)

// connect returns a client with the rights that the manifests give.
func connect(t *testing.T) *kubeclient.Client {
	t.Helper()
	client, err := kubeclient.New(&config.Kubernetes{Kubeconfig: kubelab.Shared(t).Conductor, Namespace: kubelab.Namespace}, quiet)
	labtest.Must(t, err)
	return client
}

// tenure is a store that leads.
type tenure struct {
	*Store
	active context.Context
	resign func()
}

func lead(t *testing.T, place string, leaseTime time.Duration) tenure {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), labtest.Patience)
	t.Cleanup(cancel)
	s := New(connect(t), place, leaseTime, slog.New(slog.NewTextHandler(t.Output(), nil)))
	active, resign, err := s.Lead(ctx, "http://"+place)
	labtest.Must(t, err)
	t.Cleanup(resign)
	return tenure{s, active, resign}
}

func stateOf(text string) *store.State {
	return &store.State{Intent: site.Intent{File: &site.Spec{}}, Snapshot: &snapshot.Snapshot{Reason: text}}
}

func (s tenure) save(t *testing.T, text string) {
	t.Helper()
	labtest.Must(t, s.Save(t.Context(), stateOf(text)))
}

func (s tenure) want(t *testing.T, text string) {
	t.Helper()
	state, err := s.Load(t.Context())
	labtest.Must(t, err)
	if state == nil || state.Snapshot.Reason != text {
		t.Fatalf("the state is not the one saved, %.20q", text)
	}
}

// large returns text that takes three Secrets.
func large() string {
	var text strings.Builder
	for text.Len() < 3<<20 {
		text.WriteString(rand.Text())
	}
	return text.String()
}

func parts(t *testing.T) (names []string) {
	t.Helper()
	var list struct {
		Items []struct{ Metadata struct{ Name string } }
	}
	labtest.Must(t, kubelab.Shared(t).Do(t.Context(), http.MethodGet, secretsPath+"?labelSelector="+labelPart, "", &list))
	for _, item := range list.Items {
		names = append(names, item.Metadata.Name)
	}
	return names
}

// The subtests share the one Lease, so they run in turn.
func TestStore(t *testing.T) {
	t.Parallel()
	t.Run("a standby leaves a live Lease alone", func(t *testing.T) {
		a := lead(t, "a", forever)
		rival := &candidate{leases: a.leases, name: leaseName, id: "b", place: "b", inherits: true}
		if won, err := rival.acquire(t.Context()); won || err != nil {
			t.Fatalf("a standby took a live Lease: %v, %v", won, err)
		}
	})

	t.Run("a paused conductor is fenced off", func(t *testing.T) {
		paused := lead(t, "a", forever)
		paused.save(t, "before")
		labtest.Must(t, kubelab.Shared(t).Do(t.Context(), http.MethodPatch, leasePath, `{"spec": {"leaseDurationSeconds": 1}}`, nil))
		successor := lead(t, "b", LeaseTime*4)
		if err := paused.Save(t.Context(), stateOf(large())); !errors.Is(err, store.ErrDeposed) || paused.active.Err() == nil {
			t.Fatalf("the write after the pause gave %v", err)
		}
		paused.resign()
		if url, err := successor.Leader(t.Context()); url != "http://b" {
			t.Errorf("the leader is %q, %v", url, err)
		}
		successor.resign()
		lead(t, "c", forever).want(t, "before")
		if left := parts(t); left != nil {
			t.Errorf("the refused write left %v", left)
		}
	})

	t.Run("a restart does not wait for its own Lease", func(t *testing.T) {
		lead(t, "a", forever).save(t, "killed")
		lead(t, "a", forever).want(t, "killed")
	})

	t.Run("a lost Lease ends the term", func(t *testing.T) {
		a := lead(t, "a", LeaseTime)
		labtest.Must(t, kubelab.Shared(t).Do(t.Context(), http.MethodDelete, leasePath, "", nil))
		<-a.active.Done()
		if cause := context.Cause(a.active); !strings.Contains(cause.Error(), "renew the Lease") {
			t.Errorf("the term ended with %v", cause)
		}
	})

	t.Run("others' edits do not depose", func(t *testing.T) {
		a := lead(t, "a", forever)
		labtest.Must(t, kubelab.Shared(t).Do(t.Context(), http.MethodPatch, secretsPath+"/"+stateName, `{"metadata": {"labels": {"backup": "yes"}}}`, nil))
		a.save(t, "labelled")
		labtest.Must(t, kubelab.Shared(t).Do(t.Context(), http.MethodDelete, secretsPath+"/"+stateName, "", nil))
		a.save(t, "deleted")
		lead(t, "a", forever).want(t, "deleted")
	})

	t.Run("a large state", func(t *testing.T) {
		a, text := lead(t, "a", forever), large()
		a.save(t, large())
		a.save(t, text)
		names := parts(t)
		if len(names) != 2 {
			t.Fatalf("the parts are %v, want the last write's two", names)
		}
		a = lead(t, "a", forever)
		a.want(t, text)
		labtest.Must(t, kubelab.Shared(t).Do(t.Context(), http.MethodDelete, secretsPath+"/"+names[1], "", nil))
		if state, err := a.Load(t.Context()); state != nil || err != nil {
			t.Errorf("without a part, Load gave a state, or the error %v", err)
		}
		a.save(t, "small")
		if left := parts(t); left != nil {
			t.Errorf("a small state left %v", left)
		}
	})
}
