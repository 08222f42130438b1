package main

import (
	"bytes"
	"cmp"
	"encoding/json"
	"fmt"
	"io"
	"slices"
	"strings"
	"time"
)

// verdict is how a test ended. All but passed are failures.
type verdict string

const (
	passed     verdict = "ok"
	failed     verdict = "FAIL"
	skipped    verdict = "FAIL (skipped)"
	unfinished verdict = "FAIL (did not finish)"
)

var verdicts = map[string]verdict{"pass": passed, "fail": failed, "skip": skipped}

// wholePackage names the result for trouble outside any test.
const wholePackage = "(package)"

const slowestShown = 10

// result is the outcome of a test or a subtest.
type result struct {
	name    string
	verdict verdict
	seconds float64
	output  []string
}

// judge turns the events that test2json made of a test binary's output, and the
// way that the binary ended, into results.
func judge(events []byte, exit error) []*result {
	whole := &result{name: wholePackage, verdict: unfinished}
	byName := map[string]*result{"": whole}
	var results []*result
	for line := range bytes.Lines(events) {
		var event struct {
			Action, Test, Output string
			Elapsed              float64
		}
		if err := json.Unmarshal(line, &event); err != nil {
			whole.output = append(whole.output, string(line))
			continue
		}
		r := byName[event.Test]
		if r == nil {
			r = &result{name: event.Test, verdict: unfinished}
			byName[event.Test], results = r, append(results, r)
		}
		if v, ok := verdicts[event.Action]; ok {
			r.verdict, r.seconds = v, event.Elapsed
		} else if event.Output != "" && !strings.HasPrefix(event.Output, "=== ") {
			r.output = append(r.output, event.Output)
		}
	}

	if exit == nil && whole.verdict == passed {
		return results
	}
	// A failed test explains a failed package, unless the package has more to say.
	if slices.ContainsFunc(results, func(r *result) bool { return r.verdict == failed }) &&
		slices.Equal(whole.output, []string{"FAIL\n"}) {
		return results
	}
	if exit != nil {
		whole.verdict, whole.output = failed, append(whole.output, exit.Error()+"\n")
	}
	return append(results, whole)
}

// summary adds up the results of packages.
type summary struct {
	passed   int
	failures []string
	// topLevel has no subtests, whose time their parents include.
	topLevel []result
}

// add counts a package's results, and prints its failures in full and a line for itself.
func (s *summary) add(w io.Writer, name string, took time.Duration, results []*result) {
	overall := passed
	for _, r := range results {
		if r.verdict == passed {
			s.passed++
		} else {
			overall = failed
			heading := fmt.Sprintf("%s %s %s", r.verdict, name, r.name)
			s.failures = append(s.failures, heading)
			fmt.Fprintf(w, "\n%s\n%s\n", heading, strings.Join(r.output, ""))
		}
		if !strings.Contains(r.name, "/") {
			s.topLevel = append(s.topLevel, result{name: name + " " + r.name, seconds: r.seconds})
		}
	}
	fmt.Fprintf(w, "%-4s %-40s %4d tests %6.1fs\n", overall, name, len(results), took.Seconds())
}

// close prints the slowest tests, the failures' names and the totals.
func (s *summary) close(w io.Writer) error {
	slices.SortStableFunc(s.topLevel, func(a, b result) int { return cmp.Compare(b.seconds, a.seconds) })
	fmt.Fprintln(w, "\nSlowest:")
	for _, r := range s.topLevel[:min(slowestShown, len(s.topLevel))] {
		fmt.Fprintf(w, "%7.1fs %s\n", r.seconds, r.name)
	}
	fmt.Fprintln(w)
	for _, heading := range s.failures {
		fmt.Fprintln(w, heading)
	}
	fmt.Fprintf(w, "%d passed, %d failed\n", s.passed, len(s.failures))
	if len(s.failures) > 0 || s.passed == 0 {
		return errFailed
	}
	return nil
}
