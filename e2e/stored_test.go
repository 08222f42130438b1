package e2e

import (
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"net/http"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	capi "github.com/hashicorp/consul/api"

	"fairlead/internal/lab"
	"fairlead/internal/lab/kubelab"
	"fairlead/internal/lab/labtest"
)

const (
	// century keeps a fixture's drains and rules in force whenever it is opened.
	century = "876000h"
	// late names the service that a source fills in only after the state has been opened.
	late = "late"
)

// storeSite is a site whose conductor keeps its state in one kind of store.
type storeSite struct {
	*testSite
	// services are those of the applied file that take their backends from the source.
	services []lab.Service
	// fill puts services into the source beside the store: the catalog or the cluster.
	fill func()
	// addLate makes the source give a backend to the service late. It is nil for a store with no source.
	addLate func()
	// dump returns all that the store holds, and load puts that into an empty one.
	dump func() any
	load func(text string)
}

var stores = map[string]func(*testing.T) storeSite{"directory": directoryStore, "consul": consulStore, "kubernetes": kubernetesStore}

// With FAIRLEAD_RECORD=NAME, this test first has the program write a new folder of fixtures.
func TestStoredStateOpensWhole(t *testing.T) {
	t.Parallel()
	const root = "../testdata/state"
	for kind, newStore := range stores {
		t.Run(kind, func(t *testing.T) {
			t.Parallel()
			if name := os.Getenv("FAIRLEAD_RECORD"); name != "" {
				t.Run("record", func(t *testing.T) { newStore(t).record(filepath.Join(root, name, kind)) })
			}
			releases, err := os.ReadDir(root)
			labtest.Must(t, err)
			for _, release := range releases {
				t.Run(release.Name(), func(t *testing.T) { newStore(t).open(filepath.Join(root, release.Name(), kind)) })
			}
		})
	}
}

// record leaves a site in mid-change, and writes its store, its files and its answers to a new directory.
func (s storeSite) record(dir string) {
	s.addBalancers("lb1", "lb2")
	backends := s.addBackends("a", "b", "c")
	web := lab.Service{Name: "web", Keys: lab.Keys{"health": "none"}}
	s.start(web)
	filed := readText(s.t, s.ServicesFile())
	s.fill()

	applied := lab.Service{Name: "applied", VIPs: []netip.Addr{otherVIP}, Weights: map[string]int{"b": 3}, Keys: adaptive()}
	maps.Copy(applied.Keys, web.Keys)
	s.ServicesKeys = lab.Keys{"filter": "[{name: ntp, protocol: udp, source_ports: 123}]"}
	path := s.writeFile("applied.yaml", s.ServicesYAML(append(s.services, web, applied)...))
	s.run(0, "apply", "--wait", path)
	s.awaitServing()
	s.dialTo(backends[0], lab.VIP4)
	s.dialTo(backends[0], otherVIP)
	s.dialTo(backends[2], otherVIP)
	s.run(0, "drain", "a", "--reason", "kernel", "--deadline", century)
	s.awaitOut(backends[0])
	s.run(0, "drain", "lb2", "--service", "web", "--reason", "cable")
	s.run(0, "stage", "applied", "canary", "--canary", "lb1")
	s.run(0, "filter", "add", "syn", "--flags", "syn", "--not-flags", "ack", "--rate", "50000", "--for", century)
	s.ready()

	// With the agents gone, the state stands still.
	for _, h := range slices.Concat(s.Balancers(), backends) {
		h.Kill()
	}
	s.must(s.Conductor.Stop(s.ctx()))
	stored := s.dump()
	s.startConductor()
	var flows strings.Builder
	for _, svc := range s.status().Services {
		for port := 40000; port < 40040 && svc.Name != late; port++ {
			vip := svc.Addresses[port%len(svc.Addresses)].Addr()
			fmt.Fprintf(&flows, "%v %v\n", netip.AddrPortFrom(s.Client.AddressFor(vip), uint16(port)), netip.AddrPortFrom(vip, lab.HTTPPort))
		}
	}
	s.must(os.MkdirAll(filepath.Dir(dir), 0o755), os.Mkdir(dir, 0o755))
	for name, text := range map[string]string{
		"services.yaml": filed, "applied.yaml": readText(s.t, path), "flows.txt": flows.String(),
		"store.json": s.encode(stored), "answers.json": s.encode(s.answers(flows.String())),
	} {
		s.must(os.WriteFile(filepath.Join(dir, name), []byte(text), 0o644))
	}
}

func (s *testSite) encode(value any) string {
	s.t.Helper()
	text, err := json.Marshal(value)
	s.must(err)
	return string(text) + "\n"
}

// startConductor starts the conductor, and waits until it answers.
func (s *testSite) startConductor() {
	s.t.Helper()
	s.must(s.Conductor.Start(s.ctx()))
	s.await(func() error { return s.fairlead("status").Err() })
}

// answers returns what the conductor says of the site.
func (s storeSite) answers(flows string) map[string]any {
	s.t.Helper()
	lookup := s.Conductor.FairleadWithInput(s.ctx(), flows, "lookup", "--json", "--conductor", s.Conductor.Socket())
	s.must(lookup.Err())
	var lookups []any
	for line := range strings.Lines(lookup.Stdout) {
		lookups = append(lookups, decode[any](s.t, line))
	}
	return map[string]any{
		"status":   decode[any](s.t, s.run(0, "status", "--json").Stdout),
		"filter":   decode[any](s.t, s.run(0, "filter", "list", "--json").Stdout),
		"plan":     decode[any](s.t, s.run(0, "plan", "--json", "applied.yaml").Stdout),
		"snapshot": decode[map[string]any](s.t, s.encodedSnapshot())["body"],
		"lookup":   lookups,
	}
}

// open loads a fixture, and checks that today's conductor answers as the one that wrote it did.
func (s storeSite) open(dir string) {
	read := func(name string) string { return readText(s.t, filepath.Join(dir, name)) }
	s.writeFile("services.yaml", read("services.yaml"))
	s.writeFile("applied.yaml", read("applied.yaml"))
	s.load(read("store.json"))
	// Giving up on the absent agents would be a change.
	s.Conductor.Keys = lab.Keys{"agent_timeout": "1h", "kubernetes": s.Conductor.Keys["kubernetes"]}
	s.startConductor()
	want := decode[any](s.t, read("answers.json"))
	s.must(sameAnswer("", want, s.answers(read("flows.txt"))))
	if s.addLate == nil {
		return
	}

	// Once the source has been heard, all that it gave before must still be the same.
	s.addLate()
	s.await(func() error {
		for _, svc := range s.status().Services {
			if strings.HasSuffix(svc.Name, late) && len(svc.Backends) > 0 {
				return nil
			}
		}
		return errors.New("the conductor has not heard from its source")
	})
	s.must(sameAnswer("", want, s.answers(read("flows.txt"))))
}

// changeable are the parts of the answers that tell of one run of a conductor, or are prose, or are compressed.
var changeable = []string{
	".snapshot.sequence", ".snapshot.origin", ".snapshot.created", ".snapshot.reason", ".snapshot.services.slots", ".plan.sequence",
	".status.snapshot", ".status.settled", ".status.history", ".status.warnings", ".status.agents.seen", ".status.drains.waiting",
	".status.services.waiting", ".status.services.backends.health",
}

// sameAnswer compares JSON values. Today's may have more keys, and anything of the service late.
func sameAnswer(path string, want, got any) error {
	if slices.Contains(changeable, path) {
		return nil
	}
	var errs []error
	switch want := want.(type) {
	case map[string]any:
		got, _ := got.(map[string]any)
		for key := range want {
			errs = append(errs, sameAnswer(path+"."+key, want[key], got[key]))
		}
	case []any:
		got, _ := got.([]any)
		want, got = withoutLate(want), withoutLate(got)
		if len(got) != len(want) {
			return fmt.Errorf("%s is %v, and was %v", path, got, want)
		}
		for i := range want {
			errs = append(errs, sameAnswer(path, want[i], got[i]))
		}
	default:
		if got != want {
			return fmt.Errorf("%s is %v, and was %v", path, got, want)
		}
	}
	return errors.Join(errs...)
}

func withoutLate(items []any) []any {
	return slices.DeleteFunc(slices.Clone(items), func(item any) bool {
		object, _ := item.(map[string]any)
		name, _ := object["name"].(string)
		return strings.HasSuffix(name, late)
	})
}

func directoryStore(t *testing.T) storeSite {
	s := newSite(t, lab.Options{})
	path := filepath.Join(s.Conductor.StateDir(), "conductor.json")
	return storeSite{
		testSite: s,
		fill:     func() {},
		dump:     func() any { return json.RawMessage(readText(t, path)) },
		load: func(text string) {
			s.must(os.Mkdir(filepath.Dir(path), 0o700), os.WriteFile(path, []byte(text), 0o600))
		},
	}
}

func consulStore(t *testing.T) storeSite {
	s := newConsulSite(t, nil)
	s.consul.Start()
	s.consul.Await()
	register := func(service, node, address string) {
		_, err := s.consul.API.Catalog().Register(&capi.CatalogRegistration{
			Node: node, Address: address, Service: &capi.AgentService{Service: service, Port: lab.HTTPPort},
		}, nil)
		s.must(err)
	}
	fill := func() {
		register("www", "x", "198.51.100.100")
		register("www", "y", "198.51.100.101")
	}
	fromCatalog := func(name, service, vip string) lab.Service {
		return lab.Service{Name: name, VIPs: []netip.Addr{netip.MustParseAddr(vip)}, Keys: lab.Keys{"backends": "", "consul": service, "health": "none"}}
	}
	return storeSite{
		testSite: s.testSite,
		services: []lab.Service{fromCatalog("catalog", "www", "192.0.2.30"), fromCatalog(late, late, "192.0.2.31")},
		fill:     fill,
		addLate:  func() { register(late, "z", "198.51.100.102") },
		dump: func() any {
			pairs, _, err := s.consul.API.KV().List("fairlead/", nil)
			s.must(err)
			return pairs
		},
		load: func(text string) {
			fill()
			for _, pair := range decode[capi.KVPairs](t, text) {
				_, err := s.consul.API.KV().Put(pair, nil)
				s.must(err)
			}
		},
	}
}

func kubernetesStore(t *testing.T) storeSite {
	s := newKubeSite(t, "192.0.2.64/28")
	s.Conductor.Keys["services"] = "services.yaml"
	// The nodes run no kube-proxy to check.
	s.Conductor.Keys["kubernetes"] = strings.Replace(s.Conductor.Keys["kubernetes"], "{", "{proxy_health_port: 0, ", 1)
	addService := func(name string) {
		s.user.CreateService(name, "", "ports: [{port: 80}]")
		s.user.SetSlice(name, name, "{port: 80}", kubelab.Endpoint{Node: "n1", Address: netip.MustParseAddr("10.244.0.2")})
		s.user.AwaitAddresses(name)
	}
	collections := []string{
		"/api/v1/nodes", s.user.Path("services"), "/apis/discovery.k8s.io/v1/namespaces/shop/endpointslices",
		"/api/v1/namespaces/fairlead/secrets", "/apis/coordination.k8s.io/v1/namespaces/fairlead/leases",
	}
	type object = map[string]any
	return storeSite{
		testSite: s.testSite,
		fill: func() {
			s.user.CreateNode("n1", "", netip.MustParseAddr("198.51.100.100"))
			s.user.CreateNode("n2", "", netip.MustParseAddr("198.51.100.101"))
			// The second Service keeps the pool's second address, which a fresh allocation would not give it.
			addService("gone")
			addService("cluster")
			s.user.Delete("services/gone")
			s.await(func() error { return atLeast("Services deleted", 2-len(s.user.Services()), 1) })
		},
		addLate: func() { addService(late) },
		dump: func() any {
			objects := map[string][]object{}
			for _, path := range collections {
				var list struct{ Items []object }
				s.must(s.user.Do(s.ctx(), http.MethodGet, path, "", &list))
				objects[path] = list.Items
			}
			return objects
		},
		load: func(text string) {
			objects := decode[map[string][]object](t, text)
			for _, path := range collections {
				for _, o := range objects[path] {
					metadata := o["metadata"].(object)
					delete(metadata, "resourceVersion")
					s.must(s.user.Do(s.ctx(), http.MethodPost, path, s.encode(o), nil))
					// Creating a Service drops its status.
					if path == s.user.Path("services") {
						s.user.Patch(fmt.Sprint("services/", metadata["name"], "/status"), s.encode(object{"status": o["status"]}))
					}
				}
			}
		},
	}
}
