package e2e

import (
	"cmp"
	"fmt"
	"go/constant"
	"go/types"
	"maps"
	"net/http"
	"net/netip"
	"os/exec"
	"reflect"
	"regexp"
	"slices"
	"strings"
	"sync"
	"testing"

	"golang.org/x/exp/apidiff"
	"golang.org/x/tools/go/packages"

	"fairlead/internal/api"
	"fairlead/internal/lab"
	"fairlead/internal/lab/labtest"
)

// These tests take every name from the release itself, so no list has to be kept by hand.

type nameSet = map[string]bool

func missing(released, today nameSet) []string {
	return slices.DeleteFunc(slices.Sorted(maps.Keys(released)), func(name string) bool { return today[name] })
}

// wantKept fails the test if a name is gone. It takes a name that the release is known to have, to prove that the
// release was read.
func wantKept(t *testing.T, released, today nameSet, known string) {
	t.Helper()
	if !released[known] {
		t.Fatalf("%q is not among the %d names found in the release", known, len(released))
	}
	for _, name := range missing(released, today) {
		t.Errorf("gone since the release: %s", name)
	}
	t.Logf("%d names", len(released))
}

func printedBy(t *testing.T, path string, args ...string) string {
	t.Helper()
	out, err := exec.CommandContext(t.Context(), path, args...).Output()
	labtest.Must(t, err)
	return string(out)
}

var (
	commandList = regexp.MustCompile(`(?m)^.*Commands:\n((?:  .*\n)+)`)
	flagLine    = regexp.MustCompile(`(?m)^ +(?:(-\w), )?(--[\w-]+)`)
)

// addCommands adds a command, its flags and the commands below it, as its help lists them.
func addCommands(t *testing.T, names nameSet, path string, command ...string) {
	t.Helper()
	help := printedBy(t, path, append(slices.Clone(command), "--help")...)
	name := strings.Join(command, " ")
	names[name] = true
	_, flags, _ := strings.Cut(help, "\nFlags:\n")
	for _, flag := range flagLine.FindAllStringSubmatch(flags, -1) {
		names[name+" "+flag[2]] = true
		names[name+" "+cmp.Or(flag[1], flag[2])] = true
	}
	for _, list := range commandList.FindAllStringSubmatch(help, -1) {
		for line := range strings.Lines(list[1]) {
			addCommands(t, names, path, append(slices.Clone(command), strings.Fields(line)[0])...)
		}
	}
}

func TestReleaseKeepsItsCommandsAndFlags(t *testing.T) {
	t.Parallel()
	released, today := nameSet{}, nameSet{}
	addCommands(t, released, releasePath(t))
	addCommands(t, today, programPath(t))
	wantKept(t, released, today, "filter add --rate")
}

// addSchemaKeys adds the keys that a JSON Schema allows, and the words that it allows as values.
func addSchemaKeys(names nameSet, path string, schema any) {
	switch schema := schema.(type) {
	case []any:
		for _, choice := range schema {
			addSchemaKeys(names, path, choice)
		}
	case map[string]any:
		properties, _ := schema["properties"].(map[string]any)
		for key, value := range properties {
			names[path+"."+key] = true
			addSchemaKeys(names, path+"."+key, value)
		}
		words, _ := schema["enum"].([]any)
		for _, word := range words {
			names[fmt.Sprint(path, ": ", word)] = true
		}
		for _, keyword := range []string{"anyOf", "oneOf", "allOf", "items", "additionalProperties"} {
			addSchemaKeys(names, path, schema[keyword])
		}
	}
}

func TestReleaseKeepsItsConfigKeys(t *testing.T) {
	t.Parallel()
	released, today := nameSet{}, nameSet{}
	for _, kind := range []string{"services", "agent", "conductor"} {
		addSchemaKeys(released, kind, decode[any](t, printedBy(t, releasePath(t), "schema", kind)))
		addSchemaKeys(today, kind, decode[any](t, printedBy(t, programPath(t), "schema", kind)))
	}
	wantKept(t, released, today, "services.services.health.rise")
}

// loadedSources holds, for each directory, the function that loads it once.
var loadedSources sync.Map

// loadSource returns the type-checked packages of the module in dir.
func loadSource(t *testing.T, dir string) []*packages.Package {
	t.Helper()
	load, _ := loadedSources.LoadOrStore(dir, sync.OnceValues(func() ([]*packages.Package, error) {
		mode := packages.NeedName | packages.NeedTypes | packages.NeedSyntax | packages.NeedTypesInfo
		return packages.Load(&packages.Config{Dir: dir, Mode: mode, BuildFlags: []string{"-buildvcs=false"}}, "./...")
	}))
	pkgs, err := load.(func() ([]*packages.Package, error))()
	labtest.Must(t, err)
	for _, p := range pkgs {
		if len(p.Errors) > 0 {
			t.Fatal(p.Errors)
		}
	}
	// The lab and the simulator are for development only.
	return slices.DeleteFunc(slices.Clone(pkgs), func(p *packages.Package) bool {
		return strings.HasPrefix(p.PkgPath, "fairlead/internal/lab") || strings.HasPrefix(p.PkgPath, "fairlead/internal/sim")
	})
}

func publicModule(t *testing.T, dir string) *apidiff.Module {
	t.Helper()
	module := &apidiff.Module{Path: "fairlead"}
	for _, p := range loadSource(t, dir) {
		if p.Name != "main" && !strings.Contains(p.PkgPath, "/internal/") {
			module.Packages = append(module.Packages, p.Types)
		}
	}
	return module
}

func TestReleaseKeepsItsGoNames(t *testing.T) {
	t.Parallel()
	released := publicModule(t, releaseDir(t))
	labtest.Must(t, atLeast("public packages", len(released.Packages), 5))
	for _, change := range apidiff.ModuleChanges(released, publicModule(t, "..")).Changes {
		// No other module can have used a signature that names an internal type, so such a one may change.
		if !change.Compatible && !strings.Contains(change.Message, "/internal/") {
			t.Error(change.Message)
		}
	}
}

// addJSONPaths adds the path of every key that encoding/json can write for a type, which lies within the outer ones.
func addJSONPaths(names nameSet, prefix string, t types.Type, outer []types.Type) {
	if slices.Contains(outer, t) {
		return
	}
	outer = append(outer, t)
	for _, method := range []string{"MarshalJSON", "MarshalText"} {
		if found, _, _ := types.LookupFieldOrMethod(t, true, nil, method); found != nil {
			return
		}
	}
	switch t := t.Underlying().(type) {
	case interface{ Elem() types.Type }: // a pointer, slice, array or map
		addJSONPaths(names, prefix, t.Elem(), outer)
	case *types.Struct:
		for i := range t.NumFields() {
			field := t.Field(i)
			key, _, _ := strings.Cut(reflect.StructTag(t.Tag(i)).Get("json"), ",")
			if key == "" && field.Embedded() {
				addJSONPaths(names, prefix, field.Type(), outer)
			} else if key != "-" && field.Exported() {
				path := prefix + "." + cmp.Or(key, field.Name())
				names[path] = true
				addJSONPaths(names, path, field.Type(), outer)
			}
		}
	}
}

// jsonStructs returns the structs that have JSON tags, anonymous ones too, by their place in the source.
func jsonStructs(t *testing.T, dir string) map[string]*types.Struct {
	t.Helper()
	structs := map[string]*types.Struct{}
	for _, p := range loadSource(t, dir) {
		for expression, info := range p.TypesInfo.Types {
			if s, ok := info.Type.(*types.Struct); ok && info.IsType() && strings.Contains(s.String(), `json:\"`) {
				structs[strings.TrimPrefix(p.Fset.Position(expression.Pos()).String(), dir+"/")] = s
			}
		}
	}
	return structs
}

func jsonPaths(s *types.Struct) nameSet {
	paths := nameSet{}
	addJSONPaths(paths, "", s, nil)
	return paths
}

// Types may be renamed and moved, so each message of the release needs only some type of today with all its keys.
// This sees the keys that a running site seldom prints.
func TestReleaseKeepsTheJSONKeysOfItsTypes(t *testing.T) {
	t.Parallel()
	var today []nameSet
	for _, s := range jsonStructs(t, "..") {
		today = append(today, jsonPaths(s))
	}
	released := jsonStructs(t, releaseDir(t))
	labtest.Must(t, atLeast("types with JSON keys", len(released), 50))
	for place, s := range released {
		// A daemon's private types are stored, not shown. They may change as long as testdata/state still opens.
		if strings.HasPrefix(place, "agent/internal/") || strings.HasPrefix(place, "controlplane/internal/") {
			continue
		}
		paths := jsonPaths(s)
		nearest := slices.MinFunc(today, func(a, b nameSet) int { return len(missing(paths, a)) - len(missing(paths, b)) })
		if gone := missing(paths, nearest); len(gone) > 0 {
			t.Errorf("no type has all keys of the release's %s; the nearest lacks %v", place, gone)
		}
	}
}

// constantKeys returns the JSON keys that some type of the release writes even when they are empty. The others, and
// the keys of maps, come and go with timing.
func constantKeys(t *testing.T) nameSet {
	t.Helper()
	keys := nameSet{}
	for _, s := range jsonStructs(t, releaseDir(t)) {
		for i := range s.NumFields() {
			key, options, _ := strings.Cut(reflect.StructTag(s.Tag(i)).Get("json"), ",")
			keys[key] = keys[key] || !strings.Contains(options, "omit")
		}
	}
	return keys
}

// addPrintedPaths adds the paths in a JSON value that consist of the given keys.
func addPrintedPaths(names, keys nameSet, path string, value any) {
	switch value := value.(type) {
	case []any:
		for _, item := range value {
			addPrintedPaths(names, keys, path, item)
		}
	case map[string]any:
		for key, item := range value {
			if keys[key] {
				names[path+"."+key] = true
				addPrintedPaths(names, keys, path+"."+key, item)
			}
		}
	}
}

var routePattern = regexp.MustCompile(`^(GET|POST|PUT|DELETE) /`)

// releasedRoutes returns the release's constants that are patterns for http.ServeMux.
func releasedRoutes(t *testing.T) nameSet {
	t.Helper()
	routes := nameSet{}
	for _, p := range loadSource(t, releaseDir(t)) {
		for _, info := range p.TypesInfo.Types {
			if info.Value != nil && info.Value.Kind() == constant.String && routePattern.MatchString(constant.StringVal(info.Value)) {
				routes[strings.TrimSuffix(constant.StringVal(info.Value), "{$}")] = true
			}
		}
	}
	return routes
}

// awaitRest waits until no table is changing, so that two sites print the same keys.
func (s *testSite) awaitRest() {
	s.t.Helper()
	s.await(func() error {
		for _, svc := range s.status().Services {
			if svc.Phase != "" || slices.ContainsFunc(svc.Backends, func(b api.BackendStatus) bool { return b.State == api.Draining }) {
				return fmt.Errorf("the table of %s is changing", svc.Name)
			}
		}
		return s.Ready(s.t.Context())
	})
}

// surface runs a site of one program, and returns the routes that it serves and the JSON keys that it prints.
func surface(t *testing.T, path string) nameSet {
	t.Helper()
	const metrics = "127.0.0.1:9100"
	s := newSite(t, lab.Options{Fairlead: path, AgentKeys: lab.Keys{"metrics": metrics}, ConductorKeys: lab.Keys{"metrics": metrics}})
	lb := s.addBalancers("lb")[0]
	s.addBackends("a", "b")
	s.start(lab.Service{Name: "web"})
	s.must(s.WriteServices(lab.Service{Name: "web"}, lab.Service{Name: "more", VIPs: []netip.Addr{otherVIP}, Keys: adaptive()}))

	names, keys := nameSet{}, constantKeys(t)
	for _, command := range []string{
		"plan services.yaml", "apply services.yaml --wait", "drain a", "stage web standby", "filter add ntp --protocol udp",
		"filter list", "status", "filter remove ntp", "undrain a", "lookup 203.0.113.2:40000 192.0.2.10:80",
	} {
		addPrintedPaths(names, keys, command+": ", decode[any](t, s.run(0, strings.Fields(command+" --json")...).Stdout))
		s.awaitRest()
	}
	for _, command := range []string{"version", "check services.yaml", "doctor -c lb.yaml"} {
		addPrintedPaths(names, keys, command+": ", decode[any](t, lb.Fairlead(s.ctx(), strings.Fields(command+" --json")...).Stdout))
	}

	for server, client := range map[string]*http.Client{
		"conductor":           s.httpClient(s.Conductor, "unix", s.Conductor.Socket()),
		"agent":               s.httpClient(lb, "unix", lb.StateDir()+"/agent.sock"),
		"conductor's metrics": s.httpClient(s.Conductor, "tcp", metrics),
		"agent's metrics":     s.httpClient(lb, "tcp", metrics),
	} {
		for route := range releasedRoutes(t) {
			// A route that exists refuses this body as a bad request, and changes nothing.
			code, answer, err := request(s.ctx(), client, route, "not JSON")
			s.must(err)
			if code == http.StatusNotFound || code == http.StatusMethodNotAllowed {
				continue
			}
			names[server+": "+route] = true
			if strings.HasPrefix(answer, "{") {
				addPrintedPaths(names, keys, server+": "+route+": ", decode[any](t, answer))
			}
		}
	}
	return names
}

func TestReleaseKeepsItsRoutesAndTheJSONKeysThatItPrints(t *testing.T) {
	t.Parallel()
	released := surface(t, releasePath(t))
	if !released["agent's metrics: GET /metrics"] || !released["conductor: POST /v1/drain"] {
		t.Fatalf("the release's routes were not found in %v", released)
	}
	wantKept(t, released, surface(t, programPath(t)), "status: .agents.applied.origin")
}
