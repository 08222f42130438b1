package config

import (
	"bytes"
	"encoding/json"
	"errors"
	"testing"

	"github.com/santhosh-tekuri/jsonschema/v6"
	"go.yaml.in/yaml/v3"
)

// schemaVerdict validates a file as an editor would: read by a plain YAML library.
func schemaVerdict(t *testing.T, kind Kind, text string) error {
	t.Helper()
	data, err := Schema(kind)
	if err != nil {
		t.Fatal(err)
	}
	compiler := jsonschema.NewCompiler()
	document, err := jsonschema.UnmarshalJSON(bytes.NewReader(data))
	if err := errors.Join(err, compiler.AddResource("urn:fairlead", document)); err != nil {
		t.Fatal(err)
	}
	schema, err := compiler.Compile("urn:fairlead")
	if err != nil {
		t.Fatal(err)
	}
	var file any
	if err := yaml.Unmarshal([]byte(text), &file); err != nil {
		t.Fatal(err)
	}
	data, err = json.Marshal(file)
	if err := errors.Join(err, json.Unmarshal(data, &file)); err != nil {
		t.Fatal(err)
	}
	return schema.Validate(file)
}

func TestSchemaTakesWhatCheckTakes(t *testing.T) {
	for _, name := range []string{"plain", "upper case", "quoted numbers", "yes", "one service", "defaults written", "merge keys", "alias"} {
		if err := schemaVerdict(t, KindServices, sameServices[name]); err != nil {
			t.Errorf("%s: %v", name, err)
		}
	}
	// Plain YAML takes a variable in square brackets only in quotes.
	quoted := edit(fullAgent, "[${NIC},", `["${NIC}",`, "port: ${RACK}", `port: "${RACK}"`)
	if err := errors.Join(schemaVerdict(t, KindAgent, quoted), schemaVerdict(t, KindConductor, plainConductor)); err != nil {
		t.Error(err)
	}
}

func TestSchemaMarksSlips(t *testing.T) {
	for _, name := range []string{
		"unknown key", "nested x- key", "unknown value", "missing key", "no ports", "negative weight", "bad boolean", "null weight",
		"many buckets", "health word",
	} {
		if schemaVerdict(t, KindServices, badServices[name].text) == nil {
			t.Errorf("%s passes", name)
		}
	}
}
