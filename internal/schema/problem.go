// Package schema reads YAML and JSON files into Go values by tables of keys, and reports every problem with its
// line. It knows nothing of what the files mean.
//
// A file's bytes become text (text.go), the text a tree with aliases and merges resolved (parse.go, tree.go), and
// the tree a value of some Kind (kinds.go, scalars.go).
package schema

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

	maxEntries  = 600_000   // as written; each may take a kilobyte while the file is read
	maxNodes    = 4_000_000 // after aliases are expanded
	maxDepth    = 32
	maxProblems = 100 // errors and warnings each
	maxQuoted   = 130 // bytes of a user's text in a message
)

// Problem is an error or a warning, with its place.
type Problem struct {
	File string `json:"file"`
	// Line counts from 1. It is 0 only for a file that could not be opened.
	Line    int    `json:"line"`
	Message string `json:"message"`
}

func (p Problem) String() string {
	switch {
	case p.File == "":
		return p.Message
	case p.Line == 0:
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

// Decoder reads one file, and collects its problems.
type Decoder struct {
	// File is what messages call the file.
	File string
	// LookupEnv is nil where variables are not allowed.
	LookupEnv func(string) (string, bool)
	// ReadFile reads one byte more than limit at most, so that the caller can tell a file that is too large.
	ReadFile func(path string, limit int64) ([]byte, error)
	// OtherHost makes warnings of the variables and files that this host lacks.
	OtherHost bool
	// Lacking is set once such a thing has been reported as an error.
	Lacking bool

	// scope names what is being read, outermost first.
	scope            []string
	errors, warnings []Problem
	// failures counts the values that could not be read, whether or not a new error is shown for each.
	failures int
	cause    error
}

// Full reports whether there are so many errors that reading on would only cost time and memory.
func (d *Decoder) Full() bool { return len(d.errors) > maxProblems || d.failures > 100*maxProblems }

// Errorf reports an error, after the labels of the values that are being read.
func (d *Decoder) Errorf(line int, format string, args ...any) {
	d.failures++
	d.add(&d.errors, line, format, args...)
}

// Warnf reports a warning likewise.
func (d *Decoder) Warnf(line int, format string, args ...any) {
	d.add(&d.warnings, line, format, args...)
}

// lacks reports something that this host does not have, and another may.
func (d *Decoder) lacks(line int, format string, args ...any) {
	if d.OtherHost {
		d.failures++
		d.Warnf(line, "not checked: "+format, args...)
		return
	}
	d.Lacking = true
	d.Errorf(line, format, args...)
}

func (d *Decoder) add(to *[]Problem, line int, format string, args ...any) {
	if len(*to) > maxProblems {
		return
	}
	p := Problem{d.File, line, strings.Join(append(slices.Clip(d.scope), fmt.Sprintf(format, args...)), ": ")}
	if len(*to) == maxProblems {
		p.Message = fmt.Sprintf("there are more; only the first %d are shown", maxProblems)
	}
	// What an anchor holds is read once for each use.
	if !slices.Contains(*to, p) {
		*to = append(*to, p)
	}
}

// enter adds a label to the messages that follow, until the result is called.
func (d *Decoder) enter(label string) (leave func()) {
	d.scope = append(d.scope, label)
	return func() { d.scope = d.scope[:len(d.scope)-1] }
}

// Problems returns the errors and the warnings, each in the order of their lines.
func (d *Decoder) Problems() (errors, warnings []Problem) {
	return byLine(d.errors), byLine(d.warnings)
}

// Err returns the errors as an *Error, or nil.
func (d *Decoder) Err() error {
	if len(d.errors) == 0 {
		return nil
	}
	return &Error{Problems: byLine(d.errors), cause: d.cause}
}

func byLine(problems []Problem) []Problem {
	slices.SortStableFunc(problems[:min(len(problems), maxProblems)], func(a, b Problem) int { return cmp.Compare(a.Line, b.Line) })
	return problems
}

// Quote makes a user's text safe and short enough for a message.
func Quote(text string) string {
	if len(text) > maxQuoted {
		return fmt.Sprintf("%q...", strings.ToValidUTF8(text[:maxQuoted], ""))
	}
	return fmt.Sprintf("%q", text)
}

// Closest returns the choice that word is most likely a slip for, or "".
func Closest(word string, choices []string) string {
	if len(word) > maxQuoted {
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

// Suggest is the way out for a word that is none of the choices.
func Suggest(word string, choices []string) string {
	if best := Closest(word, choices); best != "" {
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
