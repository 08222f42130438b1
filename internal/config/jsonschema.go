package config

import (
	"encoding/json"
	"fmt"
	"regexp"
	"slices"
	"strconv"
	"strings"
)

// jsonSchema is the part of JSON Schema, draft 7, that shapes need. Editors know that draft best.
type jsonSchema struct {
	Dialect     string                `json:"$schema,omitempty"`
	Title       string                `json:"title,omitempty"`
	Description string                `json:"description,omitempty"`
	Default     json.RawMessage       `json:"default,omitempty"`
	AnyOf       []jsonSchema          `json:"anyOf,omitempty"`
	Type        string                `json:"type,omitempty"`
	Enum        []string              `json:"enum,omitempty"`
	Pattern     string                `json:"pattern,omitempty"`
	Minimum     *uint64               `json:"minimum,omitempty"`
	Maximum     *uint64               `json:"maximum,omitempty"`
	Items       *jsonSchema           `json:"items,omitempty"`
	MinItems    uint64                `json:"minItems,omitempty"`
	Required    []string              `json:"required,omitempty"`
	Properties  map[string]jsonSchema `json:"properties,omitempty"`
	Patterned   map[string]jsonSchema `json:"patternProperties,omitempty"`
	Additional  *bool                 `json:"additionalProperties,omitempty"`
}

func fileShapes() map[Kind]shape {
	return map[Kind]shape{
		KindServices:  servicesFile.kind().shape,
		KindAgent:     agentFile.kind().shape,
		KindConductor: conductorFile.kind().shape,
	}
}

// Schema returns the JSON Schema of a kind of file. It is looser than Check, which also knows the rules that span keys.
func Schema(kind Kind) ([]byte, error) {
	s, known := fileShapes()[kind]
	if !known {
		return nil, fmt.Errorf("the kind of file %s is unknown; %s", quote(string(kind)),
			suggest(string(kind), []string{string(KindServices), string(KindAgent), string(KindConductor)}))
	}
	root := s.schema()
	root.Dialect, root.Title = "http://json-schema.org/draft-07/schema#", fmt.Sprintf("Fairlead %s file", kind)
	root.Patterned = map[string]jsonSchema{`^(x-|\$schema$)`: {}}
	return json.MarshalIndent(root, "", "  ")
}

func (s shape) schema() jsonSchema {
	forms := s.scalarForms()
	switch {
	case s.items != nil:
		item := s.items.schema()
		forms = append(forms, jsonSchema{Type: "array", Items: &item, MinItems: s.min}, item)
	case s.entries != nil:
		forms = append(forms, jsonSchema{Type: "object", Patterned: map[string]jsonSchema{".": s.entries.schema()}})
	case len(s.keys) > 0:
		forms = append(forms, objectSchema(s.keys))
	}
	if len(forms) == 1 {
		return forms[0]
	}
	return jsonSchema{AnyOf: forms}
}

// scalarForms lists the usual spelling of a single value, and then the others that files may use.
func (s shape) scalarForms() []jsonSchema {
	text, number, boolean := jsonSchema{Type: "string"}, jsonSchema{Type: "number"}, jsonSchema{Type: "boolean"}
	switch {
	case s.scalar == "":
		return nil
	case s.scalar == "integer":
		return []jsonSchema{{Type: "integer", Minimum: &s.min, Maximum: &s.max}, {Type: "string", Pattern: `\d|\$\{`}}
	case s.scalar == "boolean":
		return []jsonSchema{boolean, {Type: "integer", Minimum: new(uint64(0)), Maximum: new(uint64(1))}, anyCase(trueWords, falseWords)}
	case s.scalar == "duration" && len(s.choices) > 0:
		return []jsonSchema{text, number, boolean}
	case len(s.choices) > 0 && len(s.keys) > 0: // A word that is short for keys may also turn them off.
		return []jsonSchema{{Enum: s.choices}, anyCase(s.choices, falseWords), boolean}
	case len(s.choices) > 0:
		return []jsonSchema{{Enum: s.choices}, anyCase(s.choices)}
	}
	return []jsonSchema{text, number}
}

// anyCase matches the words, or a variable. JSON Schema's patterns have no flag for case.
func anyCase(lists ...[]string) jsonSchema {
	words := strings.Join(slices.Concat(lists...), "|")
	words = letter.ReplaceAllStringFunc(words, func(l string) string { return "[" + l + strings.ToUpper(l) + "]" })
	return jsonSchema{Type: "string", Pattern: `^(` + words + `)$|\$\{`}
}

var letter = regexp.MustCompile(`[a-z]`)

func objectSchema(keys []keyInfo) jsonSchema {
	object := jsonSchema{Type: "object", Properties: map[string]jsonSchema{}, Additional: new(false)}
	for _, k := range keys {
		property := k.shape.schema()
		property.Description = strings.ToUpper(k.doc[:1]) + k.doc[1:] + "."
		if k.fallback != "" && k.fallback != "{}" {
			property.Default = defaultJSON(defaultNode(k.fallback, 0))
		}
		if k.required {
			object.Required = append(object.Required, k.name)
		}
		object.Properties[k.name] = property
	}
	return object
}

func defaultJSON(n *node) json.RawMessage {
	if n.form == formList {
		var items []string
		for _, item := range n.items {
			items = append(items, string(defaultJSON(item)))
		}
		return json.RawMessage("[" + strings.Join(items, ",") + "]")
	}
	if json.Valid([]byte(n.text)) {
		return json.RawMessage(n.text)
	}
	return json.RawMessage(strconv.Quote(n.text))
}
