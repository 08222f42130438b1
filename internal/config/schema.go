package config

import (
	"fmt"
	"slices"
	"strings"

	"fairlead/internal/site"
)

// decoder reads one file's tree.
type decoder struct {
	findings
	// dir is what paths are relative to.
	dir string
	// lookupEnv is nil where variables are not allowed.
	lookupEnv func(string) (string, bool)
	// readFile reads the files that keys name.
	readFile func(path string, limit int64) ([]byte, error)
	// otherHost makes warnings of the variables and files that this host lacks.
	otherHost bool
	// lacking is set once such a thing has been reported as an error.
	lacking bool
}

// lacks reports something that this host does not have, and another may.
func (d *decoder) lacks(line int, format string, args ...any) {
	if d.otherHost {
		d.warnf(line, "not checked: "+format, args...)
		return
	}
	d.lacking = true
	d.errorf(line, format, args...)
}

// shape describes a value without its Go type: enough to derive a schema or check the reference.
type shape struct {
	// scalar is the type of a single value ("string", "integer", "boolean", "duration"), or "" if none is taken.
	scalar   string
	choices  []string
	min, max uint64
	// items is set for a list, and entries for a mapping whose keys the user names.
	items, entries *shape
	keys           []keyInfo
}

// keyInfo describes a key.
type keyInfo struct {
	name, doc string
	shape     shape
	required  bool
	// fallback is the default as it would be written in a file; "{}" stands for an object's own defaults.
	fallback string
}

// kind is a type of value. Its read reports what is wrong, under the key's name, and then returns false.
type kind[T any] struct {
	shape shape
	read  func(d *decoder, name string, n *node) (T, bool)
}

// decode reads a value, and marks its node if that fails.
func (k kind[T]) decode(d *decoder, name string, n *node) T {
	value, ok := k.read(d, name, n)
	n.failed = !ok
	return value
}

// key is a key of an object that is read into an S.
type key[S any] struct {
	keyInfo
	set func(d *decoder, n *node, into *S) bool
}

// field declares an optional key whose value goes where at points.
func field[S, T any](name string, k kind[T], at func(*S) *T, doc string) key[S] {
	return key[S]{keyInfo{name: name, doc: doc, shape: k.shape}, func(d *decoder, n *node, into *S) bool {
		*at(into) = k.decode(d, name, n)
		return !n.failed
	}}
}

func (k key[S]) must() key[S] {
	k.required = true
	return k
}

func (k key[S]) or(fallback string) key[S] {
	k.fallback = fallback
	return k
}

// object declares a mapping with fixed keys.
type object[S any] struct {
	// noun labels messages, with the value of the key "name" if there is one. It defaults to the object's key.
	noun string
	// short is the key that a single value stands for, if any.
	short string
	keys  []key[S]
	// rules checks what spans keys, and fills in defaults that depend on others. It also runs when some key
	// was bad, so that one pass finds every error; such a key's field may be zero.
	rules func(d *decoder, s *S, at *node)
}

func (o object[S]) kind() kind[S] {
	var s shape
	for _, k := range o.keys {
		s.keys = append(s.keys, k.keyInfo)
	}
	if o.short != "" {
		s.scalar = "string"
	}
	return kind[S]{s, func(d *decoder, name string, n *node) (S, bool) {
		if n.form == formScalar && o.short != "" {
			n = &node{form: formMapping, line: n.line, pairs: []pair{{o.short, n.line, n}}}
		}
		if n.form != formMapping {
			d.mismatch(name, n, "keys such as "+o.keys[0].name)
			var none S
			return none, false
		}
		defer d.enter(o.label(name, n))()
		return o.read(d, n)
	}}
}

func (o object[S]) label(key string, n *node) string {
	if o.noun == "" {
		return key
	}
	if name := n.get("name"); name != nil && name.text != "" {
		return o.noun + " " + quote(name.text)
	}
	return o.noun
}

func (o object[S]) read(d *decoder, n *node) (s S, ok bool) {
	n.excused, ok = o.refuseStrangers(d, n)
	for _, k := range o.keys {
		value := n.get(k.name)
		switch {
		case value != nil:
			ok = k.set(d, value, &s) && ok
		case k.required:
			ok = false
			if !n.has(k.name) {
				n.excused = append(n.excused, k.name)
				d.errorf(n.line, "key %q is missing; add it to give %s", k.name, k.doc)
			}
		case k.fallback == "{}":
			k.set(d, &node{form: formMapping, line: n.line}, &s)
		case k.fallback != "":
			k.set(d, defaultNode(k.fallback, n.line), &s)
		}
	}
	if o.rules != nil {
		o.rules(d, &s, n)
	}
	return s, ok
}

// defaultNode reads a default: one value, or a list of them such as "[a, b]".
func defaultNode(text string, line int) *node {
	inner, isList := strings.CutPrefix(text, "[")
	if !isList {
		return &node{form: formScalar, line: line, text: text}
	}
	n := &node{form: formList, line: line}
	for item := range strings.SplitSeq(strings.TrimSuffix(inner, "]"), ", ") {
		n.items = append(n.items, defaultNode(item, line))
	}
	return n
}

// refuseStrangers reports the keys that o does not take, and returns those that they were probably meant to be.
func (o object[S]) refuseStrangers(d *decoder, n *node) (meant []string, ok bool) {
	ok = true
	for _, p := range n.pairs {
		i := slices.IndexFunc(o.keys, func(k key[S]) bool { return k.name == p.key })
		switch {
		case i >= 0, len(d.scope) == 0 && isExtension(p.key):
			continue
		case d.full():
		default:
			name, wayOut := o.guess(p.key)
			d.errorf(p.line, "unknown key %s; %s", quote(p.key), wayOut)
			meant = append(meant, name)
		}
		ok = false
	}
	return meant, ok
}

// isExtension reports whether a top-level key is the user's own, such as a place for anchors.
func isExtension(key string) bool { return strings.HasPrefix(key, "x-") || key == "$schema" }

func (o object[S]) guess(written string) (name, wayOut string) {
	var names []string
	for _, k := range o.keys {
		names = append(names, k.name)
	}
	if before, _, joined := strings.Cut(written, ":"); joined && slices.Contains(names, before) {
		return before, fmt.Sprintf("put a space after %q", before+":")
	}
	return closest(written, names), suggest(written, names)
}

func (d *decoder) mismatch(name string, n *node, want string) {
	switch n.form {
	case formBlank, formNull:
		d.errorf(n.line, "%s has no value; it needs %s", name, want)
	case formScalar:
		d.errorf(n.line, "%s needs %s, not the single value %s", name, want, quote(n.text))
	case formList, formMapping:
		d.errorf(n.line, "%s needs %s, not %s", name, want, n.form)
	}
}

// scalar declares a single value. An error of parse continues a sentence that starts with the key and the value.
func scalar[T any](s shape, parse func(text string) (T, error)) kind[T] {
	return kind[T]{s, func(d *decoder, name string, n *node) (none T, _ bool) {
		if n.form != formScalar {
			d.mismatch(name, n, string(formScalar))
			return none, false
		}
		text, ok := d.expand(n)
		if !ok {
			return none, false
		}
		value, err := parse(text)
		if err == nil {
			return value, true
		}
		origin := ""
		if text != n.text {
			origin = " (from " + quote(n.text) + ")"
		}
		d.errorf(n.line, "%s %s%s %v", name, quote(text), origin, err)
		return none, false
	}}
}

// refine declares a kind that is read as k and then converted or checked further.
func refine[A, B any](k kind[A], convert func(d *decoder, name string, at *node, a A) (B, bool)) kind[B] {
	return kind[B]{k.shape, func(d *decoder, name string, n *node) (none B, _ bool) {
		a, ok := k.read(d, name, n)
		if !ok {
			return none, false
		}
		return convert(d, name, n, a)
	}}
}

// convert declares a kind that is read as k and then changed, even if a part of it was bad.
func convert[A, B any](k kind[A], change func(A) B) kind[B] {
	return kind[B]{k.shape, func(d *decoder, name string, n *node) (B, bool) {
		a, ok := k.read(d, name, n)
		return change(a), ok
	}}
}

func pointer[T any](k kind[T]) kind[*T] {
	return convert(k, func(value T) *T { return &value })
}

// list declares a list, for which one value will do. Messages call an item by noun. Bad items keep their places.
func list[T any](noun string, item kind[T]) kind[[]T] {
	return kind[[]T]{shape{items: &item.shape}, func(d *decoder, name string, n *node) ([]T, bool) {
		items := n.items
		switch {
		case n.form == formBlank, n.form == formNull:
			d.mismatch(name, n, "at least one "+noun)
			return nil, false
		case n.form == formScalar && strings.Contains(n.text, ","):
			d.errorf(n.line, "%s %s is one value; for a list, put it in square brackets, with no quotes around the whole", name, quote(n.text))
			return nil, false
		case n.form != formList:
			items = []*node{n}
		}
		var out []T
		ok := true
		for _, n := range items {
			if d.full() {
				return out, false
			}
			out = append(out, item.decode(d, noun, n))
			ok = ok && !n.failed
		}
		return out, ok
	}}
}

// some declares a list that may not be empty.
func some[T any](noun string, item kind[T]) kind[[]T] {
	k := list(noun, item)
	return kind[[]T]{shape{items: &item.shape, min: 1}, func(d *decoder, name string, n *node) ([]T, bool) {
		if n.form == formList && len(n.items) == 0 {
			d.errorf(n.line, "%s is empty; it needs at least one %s", name, noun)
			return nil, false
		}
		return k.read(d, name, n)
	}}
}

// distinct refuses a list that holds a value twice.
func distinct[T comparable](k kind[[]T]) kind[[]T] {
	return refine(k, func(d *decoder, name string, at *node, items []T) ([]T, bool) {
		seen := map[T]bool{}
		for _, item := range items {
			if seen[item] {
				d.errorf(at.line, "%s lists %v twice; remove one", name, item)
				return nil, false
			}
			seen[item] = true
		}
		return items, true
	})
}

// named declares a mapping whose keys are names that the user chooses. A bad entry keeps its name.
func named[T any](noun string, entry kind[T]) kind[map[string]T] {
	return kind[map[string]T]{shape{entries: &entry.shape}, func(d *decoder, name string, n *node) (map[string]T, bool) {
		if n.form != formMapping {
			d.mismatch(name, n, "a key for each "+noun)
			return nil, false
		}
		out, allOK := map[string]T{}, true
		for _, p := range n.pairs {
			if err := site.CheckName(p.key); err != nil {
				d.errorf(p.line, "%s name %s %v", noun, quote(p.key), err)
				allOK = false
			}
			leave := d.enter(noun + " " + quote(p.key))
			out[p.key] = entry.decode(d, "it", p.value)
			leave()
			allOK = allOK && !p.value.failed
		}
		return out, allOK
	}}
}
