package site

import (
	"fmt"
	"strings"
)

// Section is a top-level key of a Spec.
type Section string

// The sections.
const (
	InServices Section = "services"
	InFilter   Section = "filter"
	InTunnel   Section = "tunnel"
)

// Whole stands in a Path for no one entry of a list.
const Whole = -1

// Path names a field of a Spec by the keys of a services file, such as services[2].backends[0].
type Path struct {
	Section Section
	// Index is that of the service or the rule, or Whole.
	Index int
	// Key is empty for the whole entry. A key inside another is written as "health.timeout".
	Key string
	// Item is the index in the list under Key, or Whole.
	Item int
}

func entryPath(section Section, index int) Path {
	return Path{Section: section, Index: index, Item: Whole}
}

func (p Path) key(key string) Path { return p.item(key, Whole) }

func (p Path) item(key string, item int) Path {
	p.Key, p.Item = key, item
	return p
}

func (p Path) String() string {
	text := string(p.Section)
	if p.Index != Whole {
		text += fmt.Sprintf("[%d]", p.Index)
	}
	if p.Key != "" {
		text += "." + p.Key
	}
	if p.Item != Whole {
		text += fmt.Sprintf("[%d]", p.Item)
	}
	return text
}

// Problem is one way in which a Spec is not valid.
type Problem struct {
	Path Path
	// Other is the field that Path clashes with. Its Section is empty if there is none.
	Other Path
	// Subject names the service, rule or section, and Cause says what is wrong with it and what to do.
	Subject, Cause string
}

func (p Problem) Error() string { return p.Subject + ": " + p.Cause }

// Problems is all that is wrong with a Spec.
type Problems []Problem

func (ps Problems) Error() string {
	lines := make([]string, len(ps))
	for i, p := range ps {
		lines[i] = p.Error()
	}
	return strings.Join(lines, "\n")
}
