// Package config reads the three kinds of configuration file: services, agent and conductor.
//
// A file goes through three steps: its bytes become text (text.go), the text a tree with aliases and merges
// resolved (tree.go), and the tree a result, by tables of keys (keys_*.go). To add a key, add a field to the
// result, a line to its table and a row to docs/configuration.md.
package config

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"github.com/agnivade/levenshtein"
)

// Limits on input, all far above real use.
const (
	// MaxFileSize is the size in bytes of the largest file that is read.
	MaxFileSize = 8 << 20

	maxDepth      = 32
	maxNodes      = 4_000_000 // after aliases are expanded
	maxProblems   = 100       // errors and warnings each
	maxNameLength = 128
	maxSecretSize = 4096
)

// Problem is an error or a warning, with its place.
type Problem struct {
	File string `json:"file"`
	// Line counts from 1. It is 0 only for a file that could not be opened.
	Line    int    `json:"line"`
	Message string `json:"message"`
}

func (p Problem) String() string {
	if p.Line == 0 {
		return p.File + ": " + p.Message
	}
	return fmt.Sprintf("%s:%d: %s", p.File, p.Line, p.Message)
}

// Error is everything that is wrong with a file. It prints as one `file:line: cause` a line.
type Error struct {
	Problems []Problem
	cause    error
}

func (e *Error) Error() string {
	lines := make([]string, len(e.Problems))
	for i, p := range e.Problems {
		lines[i] = p.String()
	}
	return strings.Join(lines, "\n")
}

// Unwrap returns the reason why the file could not be opened, if that is what went wrong.
func (e *Error) Unwrap() error { return e.cause }

// findings collects the problems of one file.
type findings struct {
	file string
	// scope names what is being read, outermost first, such as `service "web"`.
	scope            []string
	errors, warnings []Problem
	cause            error
	// failures counts the errors, with those that repeat another or are not shown.
	failures int
}

// full reports whether there are so many errors that reading on would only cost time and memory.
func (f *findings) full() bool { return len(f.errors) > maxProblems || f.failures > 100*maxProblems }

func (f *findings) errorf(line int, format string, args ...any) {
	f.failures++
	f.add(&f.errors, line, format, args...)
}

func (f *findings) warnf(line int, format string, args ...any) {
	f.add(&f.warnings, line, format, args...)
}

func (f *findings) add(to *[]Problem, line int, format string, args ...any) {
	if len(*to) > maxProblems {
		return
	}
	p := Problem{f.file, line, strings.Join(append(slices.Clip(f.scope), fmt.Sprintf(format, args...)), ": ")}
	if len(*to) == maxProblems {
		p.Message = fmt.Sprintf("there are more; only the first %d are shown", maxProblems)
	}
	// What an anchor holds is read once for each use.
	if !slices.Contains(*to, p) {
		*to = append(*to, p)
	}
}

// enter adds a label to the messages that follow, until the result is called.
func (f *findings) enter(label string) (leave func()) {
	f.scope = append(f.scope, label)
	return func() { f.scope = f.scope[:len(f.scope)-1] }
}

func (f *findings) err() error {
	if len(f.errors) == 0 {
		return nil
	}
	return &Error{Problems: byLine(f.errors), cause: f.cause}
}

func byLine(problems []Problem) []Problem {
	slices.SortStableFunc(problems[:min(len(problems), maxProblems)], func(a, b Problem) int { return cmp.Compare(a.Line, b.Line) })
	return problems
}

// quote makes a user's text safe and short enough for a message.
func quote(text string) string {
	const longest = maxNameLength + 2
	if len(text) > longest {
		return fmt.Sprintf("%q...", strings.ToValidUTF8(text[:longest], ""))
	}
	return fmt.Sprintf("%q", text)
}

// closest returns the choice that word is most likely a slip for, or "".
func closest(word string, choices []string) string {
	if len(word) > maxNameLength {
		return ""
	}
	word = strings.ToLower(word)
	best, bestDistance := "", max(2, len(word)/3)+1
	for _, choice := range choices {
		lower := strings.ToLower(choice)
		distance := levenshtein.ComputeDistance(word, lower)
		if min(len(word), len(lower)) >= 4 && (strings.HasPrefix(lower, word) || strings.HasPrefix(word, lower)) {
			distance = min(distance, 2)
		}
		if distance < bestDistance && distance < len(lower) {
			best, bestDistance = choice, distance
		}
	}
	return best
}

// suggest is the way out for a word that is none of the choices.
func suggest(word string, choices []string) string {
	if best := closest(word, choices); best != "" {
		return fmt.Sprintf("did you mean %q?", best)
	}
	return "use " + alternatives(choices)
}

func alternatives(choices []string) string {
	const most = 20
	if len(choices) > most {
		return strings.Join(choices[:most], ", ") + " or another"
	}
	last := len(choices) - 1
	if last < 1 {
		return strings.Join(choices, "")
	}
	return strings.Join(choices[:last], ", ") + " or " + choices[last]
}
