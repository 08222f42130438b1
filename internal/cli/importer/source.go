package importer

import (
	"errors"
	"io"
	"iter"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"unicode/utf8"
)

// files is where includes come from.
type files interface {
	glob(pattern string) ([]string, error)
	open(path string) (io.ReadCloser, error)
}

type disk struct{}

// glob leaves out what the C library's does: hidden files, such as an editor's, that the pattern does not ask for.
func (disk) glob(pattern string) ([]string, error) {
	paths, err := filepath.Glob(pattern)
	return slices.DeleteFunc(paths, func(path string) bool {
		info, err := os.Stat(path)
		return err == nil && !info.Mode().IsRegular() || filepath.Base(path)[0] == '.' && filepath.Base(pattern)[0] != '.'
	}), err
}

func (disk) open(path string) (io.ReadCloser, error) { return os.Open(path) }

// source does what keepalived does to its lines before it parses them: includes, variables, conditions and loops.
type source struct {
	*notes
	files     files
	configID  string
	variables map[string]string
	// emit takes the words of each resulting line.
	emit func(at place, words []word) error
	// size and opened count towards the limits.
	size, opened int
}

var (
	definition = regexp.MustCompile(`^\$([A-Za-z_]\w*)\s*=\s*(?s:(.*))$`)
	reference  = regexp.MustCompile(`\$(?:\{([A-Za-z_]\w*)\}|([A-Za-z_]\w*))`)
	condition  = regexp.MustCompile(`^@(\^?)(\S+)\s*(?s:(.*))$`)
	loop       = regexp.MustCompile(`^~(SEQx?|LST)\s*\(\s*(\w+)\s*,([^(){}]*)\)(?s:(.*))$`)
	include    = regexp.MustCompile(`^include[rmwba]?\s+"?([^"#!]*[^"#!\s])`)
	globMagic  = strings.NewReplacer(`\`, `\\`, "*", `\*`, "?", `\?`, "[", `\[`)
)

func (s *source) file(path, text string, depth int) error {
	lines := strings.Split(text, "\n")
	for i := 0; i < len(lines); i++ {
		at, parts := place{path, i + 1}, []string{strings.TrimSpace(lines[i])}
		// A definition goes on for as long as its lines end in a backslash.
		if _, body := splitCondition(parts[0]); definition.MatchString(body) {
			for strings.HasSuffix(parts[len(parts)-1], `\`) && i+1 < len(lines) {
				i++
				parts[len(parts)-1] = strings.TrimSuffix(parts[len(parts)-1], `\`)
				parts = append(parts, strings.TrimSpace(lines[i]))
			}
		}
		if err := s.line(at, strings.Join(parts, "\n"), depth); err != nil {
			return err
		}
	}
	return nil
}

func splitCondition(text string) (match []string, body string) {
	if match = condition.FindStringSubmatch(text); match != nil {
		return match, match[3]
	}
	return nil, text
}

func (s *source) spend(at place, size, depth int) error {
	const perLine = 8 // so that empty lines count too
	switch s.size += size + perLine; {
	case s.size > maxText:
		return at.errorf("with includes, variables and loops written out, the input is larger than the limit of %d MiB", maxText>>20)
	case depth > maxDepth:
		return at.errorf("includes, variables and loops are nested more than %d deep; does one refer to itself?", maxDepth)
	}
	return nil
}

func (s *source) line(at place, text string, depth int) error {
	if err := s.spend(at, len(text), depth); err != nil {
		return err
	}
	if text = strings.TrimSpace(text); text == "" || text[0] == '#' || text[0] == '!' {
		return nil
	}
	if match, body := splitCondition(text); match != nil {
		if s.configID == "" {
			s.warnf(at, "lines for the host %q are read as on another host; name this one with --config-id", brief(match[2]))
		}
		if (match[2] == s.configID) == (match[1] == "^") {
			return nil
		}
		return s.line(at, body, depth+1)
	}
	if match := definition.FindStringSubmatch(text); match != nil {
		s.variables[match[1]] = withoutComments(match[2])
		return nil
	}
	// A loop's own variable may hide an earlier one, so only its arguments are expanded first.
	if match := loop.FindStringSubmatch(text); match != nil && !strings.Contains(match[3], "$") {
		return s.loop(at, match[1], match[2], strings.Split(match[3], ","), match[4], depth)
	}
	head, tail := withoutComments(text), ""
	if end := strings.Index(head, ")"); text[0] == '~' && end >= 0 {
		head, tail = head[:end], head[end:]
	}
	if expanded := s.expand(at, head); expanded != head {
		for part := range strings.SplitSeq(expanded+tail, "\n") {
			if err := s.line(at, part, depth+1); err != nil {
				return err
			}
		}
		return nil
	}
	if text[0] == '~' {
		return at.errorf("the loop %q is not understood; write its lines out", brief(text))
	}
	if strings.ContainsRune(head, utf8.RuneError) {
		return at.errorf("%q has a byte that is not UTF-8; save the file as UTF-8", brief(head))
	}
	if match := include.FindStringSubmatch(text); match != nil {
		return s.include(at, match[1], depth)
	}
	return s.emit(at, split(head))
}

// expand puts in the variables that are defined. It stops at the limit on size, which the next line then reports.
func (s *source) expand(at place, text string) string {
	return reference.ReplaceAllStringFunc(text, func(written string) string {
		name := strings.Trim(written, "${}")
		value, defined := s.variables[name]
		switch {
		case name == "_PWD":
			value, _ = filepath.Abs(filepath.Dir(at.file))
		case name == "_INSTANCE" && s.configID != "":
			value = s.configID
		case !defined:
			return written
		}
		if s.size += len(value); s.size > maxText {
			return ""
		}
		return value
	})
}

func (s *source) loop(at place, kind, name string, arguments []string, body string, depth int) error {
	outer, hidden := s.variables[name]
	defer func() {
		if delete(s.variables, name); hidden {
			s.variables[name] = outer
		}
	}()
	values := slices.Values(arguments)
	if kind != "LST" {
		var err error
		if values, err = sequence(arguments, kind == "SEQx"); err != nil {
			return at.errorf("%v", err)
		}
	}
	for value := range values {
		s.variables[name] = strings.TrimSpace(value)
		if err := s.line(at, body, depth+1); err != nil {
			return err
		}
	}
	return nil
}

// sequence counts as seq(1) does, from its last, its first and last, or its first, step and last.
func sequence(arguments []string, hex bool) (iter.Seq[string], error) {
	errBad := errors.New("~SEQ needs a variable and one to three whole numbers, with a step other than 0")
	var numbers []int64
	for _, text := range arguments {
		n, err := strconv.ParseInt(strings.TrimSpace(text), 0, 32)
		if err != nil {
			return nil, errBad
		}
		numbers = append(numbers, n)
	}
	first, step, last, base := int64(1), int64(1), numbers[len(numbers)-1], 10
	if len(numbers) > 1 {
		first = numbers[0]
	}
	if len(numbers) > 2 {
		step = numbers[1]
	}
	if hex {
		base = 16
	}
	if step == 0 || len(numbers) > 3 {
		return nil, errBad
	}
	return func(yield func(string) bool) {
		for n := first; step > 0 && n <= last || step < 0 && n >= last; n += step {
			if !yield(strconv.FormatInt(n, base)) {
				return
			}
		}
	}, nil
}

func (s *source) include(at place, written string, depth int) error {
	pattern := written
	if !filepath.IsAbs(pattern) {
		pattern = filepath.Join(globMagic.Replace(filepath.Dir(at.file)), pattern)
	}
	paths, err := s.files.glob(pattern)
	if err != nil {
		return at.errorf("include %s: %v", brief(written), err)
	}
	if len(paths) == 0 {
		s.warnf(at, "include %s matches no file, so any services in it are left out", brief(written))
	}
	if s.opened += max(1, len(paths)); s.opened > maxFiles {
		return at.errorf("more than %d files are included", maxFiles)
	}
	for _, path := range paths {
		f, err := s.files.open(path)
		if err != nil {
			return at.errorf("include: %v", err)
		}
		text, err := readText(path, f)
		if err := errors.Join(err, f.Close()); err != nil {
			return err
		}
		if err := s.file(path, text, depth+1); err != nil {
			return err
		}
	}
	return nil
}
