package config

import (
	"slices"
	"strings"

	"go.yaml.in/yaml/v3"
)

// form is what a node is, as messages call it.
type form string

const (
	formAbsent  form = ""
	formBlank   form = "nothing" // a key and no more, as in a file that was cut short
	formNull    form = "null"
	formScalar  form = "a single value"
	formList    form = "a list"
	formMapping form = "a set of keys"
)

// node is a value with aliases and merges resolved. Scalars stay text, so that YAML's guesses at types
// (010 as octal, 65000:10 as base 60, no as false) never apply.
type node struct {
	form  form
	line  int
	text  string
	items []*node
	pairs []pair
	// size and depth are those of the node with every alias written out.
	size, depth int
	// failed says that reading the value, or a part of it, gave an error.
	failed bool
	// excused are the keys of a mapping that were reported as missing or misspelt.
	excused []string
}

type pair struct {
	key   string
	line  int
	value *node
}

func (n *node) get(key string) *node {
	for _, p := range n.pairs {
		if p.key == key {
			return p.value
		}
	}
	return nil
}

// has reports whether a key is written. One that was reported as missing or misspelt counts, so that one slip
// makes one error.
func (n *node) has(key string) bool { return n.get(key) != nil || slices.Contains(n.excused, key) }

// find returns a key's value, with the line of the key. For a key that is not written, it returns an absent
// value on n's own line.
func (n *node) find(key string) *node {
	for _, p := range n.pairs {
		if p.key == key {
			value := *p.value
			value.line = p.line
			return &value
		}
	}
	return &node{line: n.line, failed: slices.Contains(n.excused, key) || n.failed && n.form != formMapping}
}

// item returns an item of a list. Any other value stands for a list of itself.
func (n *node) item(i int) *node {
	if i < len(n.items) {
		return n.items[i]
	}
	return n
}

type treeBuilder struct {
	*findings
	anchors map[*yaml.Node]*node
	// merged counts the keys that merges have copied.
	merged int
}

// buildTree returns nil if the document is too malformed or too large to go on with.
func (f *findings) buildTree(root *yaml.Node) *node {
	b := treeBuilder{findings: f, anchors: map[*yaml.Node]*node{}}
	return b.build(root, 1)
}

func (b *treeBuilder) build(y *yaml.Node, depth int) *node {
	if depth > maxDepth {
		b.errorf(y.Line, "values are nested more than %d deep", maxDepth)
		return nil
	}
	if y.Kind == yaml.AliasNode {
		return b.alias(y)
	}
	if y.Style&yaml.TaggedStyle != 0 && !slices.Contains([]string{"!!str", "!!int", "!!float", "!!bool", "!!null", "!!seq", "!!map"}, y.ShortTag()) {
		b.errorf(y.Line, "the YAML tag %s is not supported; write the value out", quote(y.Tag))
		return nil
	}
	n := &node{line: y.Line, size: 1, depth: 1}
	ok := true
	switch {
	case y.Kind == yaml.SequenceNode:
		ok = b.list(n, y, depth)
	case y.Kind == yaml.MappingNode:
		ok = b.mapping(n, y, depth)
	case y.ShortTag() != "!!null":
		n.form, n.text = formScalar, scalarText(y)
	case y.Value == "":
		n.form = formBlank
	default:
		n.form = formNull
	}
	if !ok {
		return nil
	}
	if y.Anchor != "" {
		b.anchors[y] = n
	}
	return n
}

func scalarText(y *yaml.Node) string {
	if strings.ContainsRune(y.Value, variableOpen) {
		return strings.TrimSpace(showVariables.Replace(y.Value))
	}
	return strings.TrimSpace(y.Value)
}

func (b *treeBuilder) alias(y *yaml.Node) *node {
	target := b.anchors[y.Alias]
	if target == nil {
		b.errorf(y.Line, "alias %s must come after the end of the value that it stands for", quote(y.Value))
		return nil
	}
	use := *target
	use.line = y.Line
	return &use
}

// child builds y and counts it towards its parent's limits.
func (b *treeBuilder) child(parent *node, y *yaml.Node, depth int) *node {
	n := b.build(y, depth+1)
	if n == nil {
		return nil
	}
	// A long text costs time at each use, so it counts for more than one value.
	parent.size += n.size + len(n.text)/64
	parent.depth = max(parent.depth, n.depth+1)
	switch {
	case parent.size > maxNodes || b.merged > maxNodes:
		b.errorf(y.Line, "with aliases written out the file has more than %d values; share backends through groups instead", maxNodes)
	case parent.depth > maxDepth:
		b.errorf(y.Line, "values are nested more than %d deep", maxDepth)
	default:
		return n
	}
	return nil
}

func (b *treeBuilder) list(n *node, y *yaml.Node, depth int) bool {
	n.form = formList
	for _, item := range y.Content {
		child := b.child(n, item, depth)
		if child == nil {
			return false
		}
		n.items = append(n.items, child)
	}
	return true
}

func (b *treeBuilder) mapping(n *node, y *yaml.Node, depth int) bool {
	n.form = formMapping
	seen := map[string]int{}
	var merges []*node
	for i := 0; i+1 < len(y.Content); i += 2 {
		key := b.child(n, y.Content[i], depth)
		if key == nil {
			return false
		}
		if key.form != formScalar {
			b.errorf(key.line, "a key must be a word, not %s; is this a template that was not filled in?", key.form)
			return false
		}
		value := b.child(n, y.Content[i+1], depth)
		if value == nil {
			return false
		}
		if value.form == formBlank {
			value.line = key.line
		}
		if first, repeated := seen[key.text]; repeated {
			b.errorf(key.line, "key %s is repeated; it is first set on line %d, so remove one", quote(key.text), first)
			continue
		}
		seen[key.text] = key.line
		switch {
		case key.text != "<<":
			n.pairs = append(n.pairs, pair{key.text, key.line, value})
		case value.form == formList:
			merges = value.items
		default:
			merges = []*node{value}
		}
	}
	b.merge(n, merges, seen)
	// YAML reads an unquoted `2001:db8::` as the key `2001:db8:` with no value.
	if len(n.pairs) == 1 && n.pairs[0].value.form == formBlank && strings.HasSuffix(n.pairs[0].key, ":") {
		n.form, n.text, n.pairs = formScalar, n.pairs[0].key+":", nil
	}
	return true
}

// merge gives n the keys of sources that it lacks. Earlier sources win, as YAML has it.
func (b *treeBuilder) merge(n *node, sources []*node, seen map[string]int) {
	for _, source := range sources {
		if source.form != formMapping {
			b.errorf(source.line, `"<<" merges a set of keys, not %s`, source.form)
		}
		b.merged += len(source.pairs)
		for _, p := range source.pairs {
			if _, set := seen[p.key]; !set {
				seen[p.key] = p.line
				n.pairs = append(n.pairs, p)
			}
		}
	}
}
