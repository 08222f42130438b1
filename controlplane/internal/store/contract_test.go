package store_test

import (
	"context"
	"errors"
	"log/slog"
	"net"
	"net/http"
	"net/netip"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"fairlead/controlplane/internal/kubeclient"
	"fairlead/controlplane/internal/store"
	storeconsul "fairlead/controlplane/internal/store/consul"
	"fairlead/controlplane/internal/store/dir"
	storekube "fairlead/controlplane/internal/store/kube"
	"fairlead/internal/config"
	"fairlead/internal/consul"
	"fairlead/internal/consul/consultest"
	"fairlead/internal/decide"
	"fairlead/internal/envelope"
	"fairlead/internal/lab/kubelab"
	"fairlead/internal/lab/labtest"
	"fairlead/internal/site"
	"fairlead/internal/snapshot"
)

// backing is a place for state. Each call of open returns the store of another conductor, or of a restarted one.
type backing struct {
	open func(name string) store.Store
	// damage spoils what is stored.
	damage func()
}

var quiet = slog.New(slog.DiscardHandler)

func inDirectory(t *testing.T) backing {
	path := t.TempDir()
	return backing{
		open:   func(string) store.Store { return dir.New(path, quiet) },
		damage: func() { labtest.Must(t, os.Truncate(filepath.Join(path, "conductor.json"), 40)) },
	}
}

func inConsul(t *testing.T) backing {
	server := consultest.New(t, labtest.Namespace(t), "server", netip.MustParseAddr("127.0.0.1"), nil)
	server.Start()
	server.Await()
	listener, err := new(net.ListenConfig).Listen(t.Context(), "tcp", "127.0.0.1:0")
	labtest.Must(t, err)
	address := server.Proxy(listener).URL
	return backing{
		open: func(string) store.Store {
			client, err := consul.NewClient(config.Consul{Address: address, Prefix: "site", SessionTTL: labtest.Patience})
			labtest.Must(t, err)
			t.Cleanup(client.Close)
			return storeconsul.New(client, quiet)
		},
		damage: func() {
			request, err := http.NewRequestWithContext(t.Context(), http.MethodPut, address+"/v1/kv/site/manifest", strings.NewReader("{"))
			labtest.Must(t, err)
			answer, err := http.DefaultClient.Do(request)
			labtest.Must(t, err)
			labtest.Must(t, answer.Body.Close())
		},
	}
}

func inKubernetes(t *testing.T) backing {
	kubelab.Need(t)
	ctx, cancel := context.WithTimeout(t.Context(), 3*labtest.Patience)
	defer cancel()
	cluster, err := kubelab.Start(ctx, nil, netip.Addr{})
	labtest.Must(t, err)
	t.Cleanup(cluster.Close)
	return backing{
		open: func(name string) store.Store {
			client, err := kubeclient.New(&config.Kubernetes{Kubeconfig: cluster.Conductor, Namespace: kubelab.Namespace}, quiet)
			labtest.Must(t, err)
			return storekube.New(client, name, time.Hour, quiet)
		},
		damage: func() {
			path := "/api/v1/namespaces/" + kubelab.Namespace + "/secrets/fairlead-state"
			labtest.Must(t, cluster.Do(t.Context(), http.MethodPatch, path, `{"data": {"data": "AAAA"}}`, nil))
		},
	}
}

// sample returns a state with something in every field.
func sample(t *testing.T, sequence uint64) *store.State {
	spec, err := config.ParseServices("services.yaml", []byte("services: {name: web, addresses: 192.0.2.1, ports: 80, engine: xdp, table: adaptive, backends: 10.0.0.1}"))
	labtest.Must(t, err)
	intent := site.Intent{File: spec, OnDisk: site.FileStamp{Checksum: "sum"}, Contributions: map[site.Source]site.Contribution{site.FromConsul: {}}}
	s := decide.Next(nil, decide.Inputs{Intent: &intent, Spec: spec}, time.Now())
	s.Sequence = sequence
	return &store.State{Intent: intent, Snapshot: s, Agents: []decide.KnownAgent{{Name: "lb1"}}, History: []snapshot.Summary{s.Summary()}}
}

func TestEveryStoreKeepsTheContract(t *testing.T) {
	for name, start := range map[string]func(*testing.T) backing{"directory": inDirectory, "Consul": inConsul, "Kubernetes": inKubernetes} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			testContract(t, start(t))
		})
	}
}

func testContract(t *testing.T, b backing) {
	lead := func(name string, want *store.State) (store.Store, context.Context, func()) {
		t.Helper()
		s := b.open(name)
		active, resign, err := s.Lead(t.Context(), "http://"+name)
		labtest.Must(t, err)
		t.Cleanup(resign)
		got, err := s.Load(t.Context())
		if err != nil || !envelope.Same(got, want) {
			t.Fatalf("conductor %s did not find what was last saved: %v", name, err)
		}
		return s, active, resign
	}

	first, active, resign := lead("a", nil)
	last := sample(t, 2)
	labtest.Must(t, first.Save(t.Context(), sample(t, 1)))
	labtest.Must(t, first.Save(t.Context(), last))
	if url, err := b.open("b").Leader(t.Context()); err != nil || (url == "http://a") != first.Shared() {
		t.Errorf("a standby takes %q for the active conductor: %v", url, err)
	}
	resign()
	if err := first.Save(t.Context(), sample(t, 3)); active.Err() == nil || !errors.Is(err, store.ErrDeposed) {
		t.Errorf("after resigning, the term goes on or a write gives %v", err)
	}

	_, _, resign = lead("b", last)
	resign()
	b.damage()
	third, _, resign := lead("c", nil)
	labtest.Must(t, third.Save(t.Context(), last))
	resign()
	lead("d", last)
}
