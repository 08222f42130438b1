package schema

import (
	"slices"
	"strings"

	"go.yaml.in/yaml/v3"
)

// Form is what a node is, as messages call it.
type Form string

// The forms.
const (
	FormAbsent  Form = ""
	formBlank   Form = "nothing" // a key and no more, as in a file that was cut short
	formNull    Form = "null"
	FormScalar  Form = "a single value"
	formList    Form = "a list"
	FormMapping Form = "a set of keys"
)

// Node is a value with aliases and merges resolved. Scalars stay text, so that YAML's guesses at types
// (010 as octal, 65000:10 as base 60, no as false) never apply.
type Node struct {
	Form Form
	// Key is the key that the value stands under, if any. Without one, KeyLine equals Line.
	Key           string
	KeyLine, Line int
	Text          string
	// Children are the items of a list, or the values of a mapping.
	Children []*Node
	// Failed says that reading the value, or a part of it, gave an error.
	Failed bool
	// excused are the keys of a mapping that were reported as missing or misspelt.
	excused []string
	// size and depth are those of the node with every alias written out.
	size, depth int
}

// Mapping returns a mapping with one key, whose value is text. It is what a single value may be short for.
func Mapping(key, text string, line int) *Node {
	return &Node{Form: FormMapping, Line: line, Children: []*Node{{Form: FormScalar, Key: key, KeyLine: line, Line: line, Text: text}}}
}

// Values returns a single value, or a list if there are several texts.
func Values(texts []string, line int) *Node {
	list := &Node{Form: formList, KeyLine: line, Line: line}
	for _, text := range texts {
		list.Children = append(list.Children, &Node{Form: FormScalar, KeyLine: line, Line: line, Text: text})
	}
	if len(texts) == 1 {
		return list.Children[0]
	}
	return list
}

// Find returns a key's value. For a key that is not written, it returns an absent value on n's own line.
func (n *Node) Find(key string) *Node {
	if i := slices.IndexFunc(n.Children, func(child *Node) bool { return child.Key == key }); i >= 0 && n.Form == FormMapping {
		return n.Children[i]
	}
	return &Node{KeyLine: n.Line, Line: n.Line, Failed: slices.Contains(n.excused, key) || n.Failed && n.Form != FormMapping}
}

// Has reports whether a key is written. One that was reported as missing or misspelt counts, so that one slip
// makes one error.
func (n *Node) Has(key string) bool {
	return n.Find(key).Form != FormAbsent || slices.Contains(n.excused, key)
}

// Item returns an item of a list. Any other value stands for a list of itself.
func (n *Node) Item(i int) *Node {
	if n.Form == formList {
		return n.Children[i]
	}
	return n
}

type treeBuilder struct {
	*Decoder
	anchors map[*yaml.Node]*Node
	// merged counts the keys that merges have copied.
	merged  int
	aborted bool
}

// abort reports that the document is too malformed or too large to go on with.
func (b *treeBuilder) abort(line int, format string, args ...any) {
	if !b.aborted {
		b.Errorf(line, format, args...)
	}
	b.aborted = true
}

var plainTags = []string{"!!str", "!!int", "!!float", "!!bool", "!!null", "!!seq", "!!map"}

func (b *treeBuilder) build(y *yaml.Node) *Node {
	n := &Node{size: 1, depth: 1}
	decoded, _, hasBadByte := strings.Cut(y.Value, "\ufffd")
	switch {
	case b.aborted:
	case hasBadByte:
		line := y.Line
		if y.Style&yaml.LiteralStyle != 0 {
			line += 1 + strings.Count(decoded, "\n")
		}
		b.abort(line, "%s has a byte that is not UTF-8; save the file as UTF-8", Quote(y.Value))
	case y.Kind == yaml.AliasNode && b.anchors[y.Alias] == nil:
		b.abort(y.Line, "alias %s must come after the end of the value that it stands for", Quote(y.Value))
	case y.Kind == yaml.AliasNode:
		*n = *b.anchors[y.Alias]
	case y.Style&yaml.TaggedStyle != 0 && !slices.Contains(plainTags, y.ShortTag()):
		b.abort(y.Line, "the YAML tag %s is not supported; write the value out", Quote(y.Tag))
	case y.Kind == yaml.SequenceNode:
		n.Form = formList
		for _, item := range y.Content {
			n.Children = append(n.Children, b.child(n, item))
		}
	case y.Kind == yaml.MappingNode:
		b.mapping(n, y)
	case y.ShortTag() != "!!null":
		n.Form, n.Text = FormScalar, showVariables.Replace(y.Value)
	case y.Value == "":
		n.Form = formBlank
	default:
		n.Form = formNull
	}
	n.KeyLine, n.Line = y.Line, y.Line
	if y.Anchor != "" {
		b.anchors[y] = n
	}
	return n
}

// child builds y and counts it towards its parent's limits.
func (b *treeBuilder) child(parent *Node, y *yaml.Node) *Node {
	n := b.build(y)
	// A long text costs time at each use, so it counts for more than one value.
	parent.size += n.size + len(n.Text)/64
	parent.depth = max(parent.depth, n.depth+1)
	switch {
	case parent.size > maxNodes || b.merged > maxNodes:
		b.abort(y.Line, "with aliases written out the file has more than %d values; use fewer aliases", maxNodes)
	case parent.depth > maxDepth:
		b.abort(y.Line, "values are nested more than %d deep", maxDepth)
	}
	return n
}

func (b *treeBuilder) mapping(n *Node, y *yaml.Node) {
	n.Form = FormMapping
	seen := map[string]int{}
	var merges []*Node
	for i := 0; i+1 < len(y.Content); i += 2 {
		key, value := b.child(n, y.Content[i]), b.child(n, y.Content[i+1])
		if b.aborted || key.Form != FormScalar {
			b.abort(key.Line, "a key must be a word, not %s; is this a template that was not filled in?", key.Form)
			return
		}
		value.Key, value.KeyLine = key.Text, key.Line
		if value.Form == formBlank {
			value.Line = key.Line
		}
		if first, repeated := seen[key.Text]; repeated {
			b.Errorf(key.Line, "key %s is repeated; it is first set on line %d, so remove one", Quote(key.Text), first)
			continue
		}
		seen[key.Text] = key.Line
		switch {
		case key.Text != "<<":
			n.Children = append(n.Children, value)
		case value.Form == formList:
			merges = value.Children
		default:
			merges = []*Node{value}
		}
	}
	b.merge(n, merges, seen)
	// YAML reads an unquoted `2001:db8::` as the key `2001:db8:` with no value.
	if len(n.Children) == 1 && n.Children[0].Form == formBlank && strings.HasSuffix(n.Children[0].Key, ":") {
		n.Form, n.Text, n.Children = FormScalar, n.Children[0].Key+":", nil
	}
}

// merge gives n the keys of sources that it lacks. Earlier sources win, as YAML has it.
func (b *treeBuilder) merge(n *Node, sources []*Node, seen map[string]int) {
	for _, source := range sources {
		if source.Form != FormMapping {
			b.Errorf(source.Line, `"<<" merges a set of keys, not %s`, source.Form)
			continue
		}
		b.merged += len(source.Children)
		for _, p := range source.Children {
			if _, set := seen[p.Key]; !set {
				seen[p.Key] = p.KeyLine
				n.Children = append(n.Children, p)
			}
		}
	}
}
