package controlplane

import (
	"bytes"
	"encoding"
	"encoding/json"
	"flag"
	"net/http"
	"os"
	"path"
	"reflect"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/getkin/kin-openapi/openapi3"
	"github.com/getkin/kin-openapi/openapi3gen"
	"sigs.k8s.io/yaml"

	"fairlead/internal/access"
	"fairlead/internal/api"
	"fairlead/internal/lab/labtest"
	"fairlead/internal/report"
	"fairlead/internal/site"
)

const openAPIFile = "../docs/openapi.yaml"

var update = flag.Bool("update", false, "write "+openAPIFile)

// operation is what the handlers cannot say of a route.
type operation struct {
	id, summary string
	query       []string
	// text is the media type of an answer that is not JSON.
	text string
}

var following = []string{"agent", "view", "checksum", "sequence", "origin", "site", "wait"}

var operations = map[string]operation{
	api.RoutePage:          {id: "page", summary: "The status page. It also takes the token as a browser's password.", query: []string{"service", "part", "q", "list", "page"}, text: "text/html"},
	api.RouteMetrics:       {id: "metrics", summary: "Metrics for Prometheus.", text: "text/plain"},
	api.RouteLive:          {id: "live", summary: "Fails if only a restart can help.", text: "text/plain"},
	api.RouteReady:         {id: "ready", summary: "Passes once the conductor serves.", text: "text/plain"},
	api.RouteStatus:        {id: "status", summary: "The site's services, backends and agents."},
	api.RouteProgress:      {id: "progress", summary: "How far changes and drains have come."},
	api.RouteFilter:        {id: "listRules", summary: "The filter's rules, with their counters."},
	api.RouteHistory:       {id: "history", summary: "Who has changed what, newest first."},
	api.RouteExport:        {id: "export", summary: "A part, as a services file.", query: []string{"part"}},
	api.RoutePlan:          {id: "plan", summary: "What a services file would change."},
	api.RoutePlanPart:      {id: "planPart", summary: "The same as /v1/plan, on a route that conductors without parts lack."},
	api.RouteApply:         {id: "apply", summary: "Replaces a part. If the guard refuses, the answer has refusals, and applied is false."},
	api.RouteApplyPart:     {id: "applyPart", summary: "The same as /v1/apply, on a route that conductors without parts lack. Those would take the file for the whole site."},
	api.RouteRollback:      {id: "rollback", summary: "Applies an earlier revision of a part, by default the one before its last."},
	api.RouteAddBackend:    {id: "addBackend", summary: "Adds a backend to a service, or changes it. It is safe to repeat."},
	api.RouteRemoveBackend: {id: "removeBackend", summary: "Removes a backend from a service. It is safe to repeat."},
	api.RouteDrain:         {id: "drain", summary: "Starts a drain, or moves its deadline."},
	api.RouteUndrain:       {id: "undrain", summary: "Lifts the drains that match."},
	api.RouteForget:        {id: "forget", summary: "Stops waiting for a host that is gone, and drops its drains."},
	api.RouteStage:         {id: "stage", summary: "Says which balancers announce a service."},
	api.RoutePlanStage:     {id: "planStage", summary: "What a change of stage would put at risk."},
	api.RouteRekey:         {id: "rekey", summary: "Starts to change the site's hash key."},
	api.RouteAddRule:       {id: "addRule", summary: "Adds a rule to the filter, or replaces one that was added."},
	api.RouteRemoveRule:    {id: "removeRule", summary: "Removes a rule that was added."},
	api.RouteReport:        {id: "report", summary: "An agent's state."},
	api.RouteReports:       {id: "reports", summary: "Upgrades the connection to " + api.StreamProtocol + ", on which an agent sends each report as a line of JSON."},
	api.RouteSnapshot:      {id: "snapshot", summary: "The snapshot, or what has changed in an agent's view. Status 204 says that nothing has; 409 and 428 ask for an offer.", query: following},
	api.RouteOffer:         {id: "offer", summary: "Offers an agent's snapshot to a conductor that has lost state, and answers as /v1/snapshot does.", query: following},
}

// stored is how snapshots and views travel.
type stored struct {
	Kind     string   `json:"kind"`
	Format   int      `json:"format"`
	Checksum string   `json:"checksum"`
	Body     struct{} `json:"body"`
}

func (jsonRoute[Request, Response]) messages() (request, response reflect.Type) {
	return reflect.TypeFor[Request](), reflect.TypeFor[Response]()
}

// messages returns the types of a route's JSON.
func messages(route string) (request, response reflect.Type) {
	if typed, ok := new(conductor).routes()[route].(interface{ messages() (_, _ reflect.Type) }); ok {
		return typed.messages()
	}
	if route == api.RouteExport {
		return nil, reflect.TypeFor[api.Export]()
	}
	return reflect.TypeFor[stored](), reflect.TypeFor[stored]()
}

// asEncoded corrects the schemas of the types that encoding/json treats otherwise than their kind says.
func asEncoded(_ string, t reflect.Type, _ reflect.StructTag, schema *openapi3.Schema) error {
	switch {
	case t == reflect.TypeFor[time.Time]():
	case t == reflect.TypeFor[time.Duration]():
		schema.Description = "Nanoseconds."
	case t.Implements(reflect.TypeFor[encoding.TextMarshaler]()):
		*schema = *openapi3.NewStringSchema()
	case t.Kind() == reflect.Slice || t.Kind() == reflect.Map:
		schema.Nullable = true
	case t.Kind() == reflect.Struct:
		schema.Type = &openapi3.Types{openapi3.TypeObject}
	}
	return nil
}

func describeAPI(t *testing.T) *openapi3.T {
	doc := &openapi3.T{
		OpenAPI: "3.0.3", Paths: openapi3.NewPaths(), Security: openapi3.SecurityRequirements{{"token": {}}},
		Info: &openapi3.Info{Title: "Fairlead's conductor", Version: "1", Description: "x-roles lists the roles that may use a route. " +
			"A client certificate can take the place of the token, and the conductor's socket needs neither. Later releases may add keys to any answer."},
		Components: &openapi3.Components{Schemas: openapi3.Schemas{}, SecuritySchemes: openapi3.SecuritySchemes{
			"token": {Value: openapi3.NewSecurityScheme().WithType("http").WithScheme("bearer")},
		}},
	}
	content := func(message reflect.Type) openapi3.Content {
		name := path.Base(message.String())
		schema, err := openapi3gen.NewSchemaRefForValue(reflect.New(message).Elem().Interface(), nil, openapi3gen.SchemaCustomizer(asEncoded))
		labtest.Must(t, err)
		doc.Components.Schemas[name] = schema
		return openapi3.NewContentWithJSONSchemaRef(openapi3.NewSchemaRef("#/components/schemas/"+name, nil))
	}
	doc.Components.Responses = openapi3.ResponseBodies{"refusal": {Value: openapi3.NewResponse().WithContent(content(reflect.TypeFor[api.Error]())).WithDescription(
		"400: not valid. 401: no known caller. 403: beyond the caller's rights. 404: no such name. 412: refused by a guard, or by if_revision. " +
			"413: too large. 429: too many requests. 502, 503: no active conductor, or the change cannot be stored.")}}
	for _, route := range allRoutes() {
		about, listed := operations[route]
		if !listed {
			t.Fatalf("operations lacks %s", route)
		}
		method, where, _ := strings.Cut(strings.TrimSuffix(route, "{$}"), " ")
		roles := slices.DeleteFunc(slices.Clone(access.Roles), func(role access.Role) bool { return !api.Opens(role, route) })
		op := &openapi3.Operation{OperationID: about.id, Summary: about.summary, Extensions: map[string]any{"x-roles": roles}}
		for _, name := range about.query {
			op.AddParameter(openapi3.NewQueryParameter(name).WithSchema(openapi3.NewStringSchema()))
		}
		request, response := messages(route)
		if method == http.MethodPost {
			op.RequestBody = &openapi3.RequestBodyRef{Value: openapi3.NewRequestBody().WithRequired(true).WithContent(content(request))}
		}
		answer := openapi3.Content{about.text: openapi3.NewMediaType()}
		if about.text == "" {
			answer = content(response)
		}
		if route == api.RouteReports {
			content(reflect.TypeFor[report.Update]())
			op.AddResponse(http.StatusSwitchingProtocols, openapi3.NewResponse().WithDescription(
				"Each line is a report.Update, and is answered by a report.Receipt. The conductor hangs up on one that it refuses; /v1/report says why."))
		} else {
			op.AddResponse(http.StatusOK, openapi3.NewResponse().WithDescription("Done.").WithContent(answer))
		}
		op.Responses.Set("default", &openapi3.ResponseRef{Ref: "#/components/responses/refusal"})
		doc.AddOperation(where, method, op)
	}
	return doc
}

func TestOpenAPIFileIsUpToDate(t *testing.T) {
	text, err := yaml.Marshal(describeAPI(t))
	labtest.Must(t, err)
	text = append([]byte("# Made from the conductor's routes by `make generate`.\n"), text...)
	if *update {
		labtest.Must(t, os.WriteFile(openAPIFile, text, 0o644))
	}
	if have, err := os.ReadFile(openAPIFile); err != nil || !bytes.Equal(have, text) || len(operations) != len(allRoutes()) {
		t.Errorf("%s is not what the routes give (%v); run: go generate ./controlplane", openAPIFile, err)
	}
}

// closeObjects makes a schema refuse the keys that it does not list.
func closeObjects(schema *openapi3.SchemaRef) {
	if schema == nil {
		return
	}
	closeObjects(schema.Value.Items)
	closeObjects(schema.Value.AdditionalProperties.Schema)
	for _, property := range schema.Value.Properties {
		schema.Value.AdditionalProperties.Has = new(false)
		closeObjects(property)
	}
}

func TestRealAnswersAreAsTheOpenAPIFileSays(t *testing.T) {
	doc, err := openapi3.NewLoader().LoadFromFile(openAPIFile)
	labtest.Must(t, err)
	labtest.Must(t, doc.Validate(t.Context()))
	for _, schema := range doc.Components.Schemas {
		closeObjects(schema)
	}
	c := startWithRoles(t)
	c.report("lb", site.RoleBalancer, announcing)
	c.report("a", site.RoleBackend, func(r *report.Report) { r.Run, r.Serial, r.Load = "run", 1, new(0.5) })
	offer, err := c.snapshot().Encode()
	labtest.Must(t, err)
	file, err := json.Marshal(proposal("shop", shopWith("cde")))
	labtest.Must(t, err)
	const edit, stage = `{"service": "shop", "name": "f", "address": "2001:db8::f", "weight": 2}`, `{"service": "web", "stage": "canary", "canary": ["lb"]}`
	requests := [][2]string{
		{api.RoutePlan, string(file)}, {api.RoutePlanPart, string(file)}, {api.RouteApplyPart, string(file)}, {api.RouteApply, string(file)},
		{api.RouteAddBackend, edit}, {api.RouteRemoveBackend, edit}, {api.RouteRollback, `{"part": "shop"}`},
		{api.RouteDrain, `{"host": "a", "within": 60000000000}`}, {api.RouteUndrain, `{"host": "b"}`}, {api.RouteForget, `{"host": "e"}`},
		{api.RoutePlanStage, stage}, {api.RouteStage, stage}, {api.RouteRekey, `{"force": true}`},
		{api.RouteAddRule, `{"rule": {"name": "one", "protocol": "tcp", "flags": "syn", "sources": ["203.0.113.0/24"], "payload": {"bytes": "17"}}}`},
		{api.RouteAddRule, `{"rule": {"name": "two", "protocol": "udp"}}`}, {api.RouteRemoveRule, `{"name": "two"}`},
		{api.RouteReport, `{"name": "b"}`}, {api.RouteOffer, string(offer)},
	}
	for _, route := range allRoutes() {
		if route != api.RouteReports && !slices.ContainsFunc(requests, func(r [2]string) bool { return r[0] == route }) {
			requests = append(requests, [2]string{route})
		}
	}
	for _, request := range requests {
		route, body := request[0], request[1]
		method, where, _ := strings.Cut(strings.TrimSuffix(route, "{$}"), " ")
		op := doc.Paths.Value(where).GetOperation(method)
		holds := func(content openapi3.Content, kind, text string) {
			t.Helper()
			var value any
			if media := content.Get(kind); media == nil {
				t.Errorf("%s: the file lacks the type %q", route, kind)
			} else if media.Schema != nil {
				labtest.Must(t, json.Unmarshal([]byte(text), &value))
				if err := media.Schema.Value.VisitJSON(value); err != nil {
					t.Errorf("%s: %.300v", route, err)
				}
			}
		}
		if body != "" {
			holds(op.RequestBody.Value.Content, "application/json", body)
		}
		answer, text := c.send(access.Admin, route, body)
		if answer.StatusCode != http.StatusOK {
			t.Fatalf("%s: %s %s", route, answer.Status, text)
		}
		holds(op.Responses.Status(http.StatusOK).Value.Content, answer.Header.Get("Content-Type"), text)
	}
}
