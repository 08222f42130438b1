package main

import (
	"fmt"
	"path"
	"regexp"
	"strings"
	"time"
)

// kind is a selection of the functions in test files.
type kind int

const (
	tests kind = iota
	guestTests
	benchmarks
)

// pkg is a package with its test functions.
type pkg struct {
	path, dir string
	functions []string
}

// job is one run of a package's test binary.
type job struct {
	pkg
	inGuest bool
	flags   []string
}

func (j job) String() string {
	name := strings.TrimPrefix(j.path, "fairlead/")
	if j.inGuest {
		return name + " (guest)"
	}
	return name
}

var functionPattern = regexp.MustCompile(`(?m)^func ((?:Test|Benchmark|Fuzz|Example)\w*)\(`)

// functionsIn reads the source because -test.list would run TestMain.
func functionsIn(source string) []string {
	var names []string
	for _, match := range functionPattern.FindAllStringSubmatch(source, -1) {
		if match[1] != "TestMain" {
			names = append(names, match[1])
		}
	}
	return names
}

// plan returns the jobs that run the functions of a kind that match.
func plan(pkgs []pkg, k kind, match string, timeout time.Duration) ([]job, error) {
	top, subtests, _ := strings.Cut(match, "/")
	wanted, err := regexp.Compile(top)
	if err != nil {
		return nil, fmt.Errorf("RUN: %w", err)
	}
	var jobs []job
	for _, p := range pkgs {
		for _, inGuest := range []bool{false, true} {
			var names []string
			for _, name := range p.functions {
				if k.includes(name) && needsGuest(name) == inGuest && wanted.MatchString(name) {
					names = append(names, name)
				}
			}
			if len(names) > 0 {
				jobs = append(jobs, job{p, inGuest, k.flags(names, subtests, timeout)})
			}
		}
	}
	if len(jobs) == 0 {
		return nil, fmt.Errorf("nothing to run: check PKG and RUN (%q)", match)
	}
	return jobs, nil
}

func needsGuest(name string) bool {
	return strings.HasPrefix(name, "TestGuest") || strings.HasPrefix(name, "BenchmarkGuest")
}

func (k kind) includes(name string) bool {
	return strings.HasPrefix(name, "Benchmark") == (k == benchmarks) && (k != guestTests || needsGuest(name))
}

func (k kind) flags(names []string, subtests string, timeout time.Duration) []string {
	pattern := "^(" + strings.Join(names, "|") + ")$"
	if subtests != "" {
		pattern += "/" + subtests
	}
	flags := []string{"-test.paniconexit0", "-test.timeout=" + timeout.String()}
	switch k {
	case benchmarks:
		return append(flags, "-test.run=^$", "-test.bench="+pattern)
	case guestTests:
		return append(flags, "-test.v", "-test.run="+pattern)
	default:
		return append(flags, "-test.v=test2json", "-test.run="+pattern)
	}
}

// batches groups the jobs' packages so that no two of a group have the same
// last element, which go test -c names the binaries for.
func batches(jobs []job) [][]string {
	var groups [][]string
	seen, namesakes := map[string]bool{}, map[string]int{}
	for _, j := range jobs {
		if seen[j.path] {
			continue
		}
		seen[j.path] = true
		n := namesakes[path.Base(j.path)]
		namesakes[path.Base(j.path)]++
		if n == len(groups) {
			groups = append(groups, nil)
		}
		groups[n] = append(groups[n], j.path)
	}
	return groups
}
