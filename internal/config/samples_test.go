package config

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"go.yaml.in/yaml/v3"

	"fairlead/internal/schema"
)

const repository = "../.."

var manifest = regexp.MustCompile(`(?m)^apiVersion:`)

func readText(t *testing.T, path string) string {
	t.Helper()
	data, err := os.ReadFile(path)
	if err != nil {
		t.Fatal(err)
	}
	return string(data)
}

// sampleProblems checks a file whose secrets and variables this host may lack.
func sampleProblems(t *testing.T, path string) (warnings []schema.Problem, _ error) {
	t.Helper()
	r := Check(path, CheckOptions{OtherHost: true})
	if !r.Valid {
		return nil, &schema.Error{Problems: r.Errors}
	}
	warnings = slices.DeleteFunc(r.Warnings, func(p schema.Problem) bool {
		return strings.Contains(p.Message, "not checked: ") && !strings.Contains(p.Message, "not checked: services: ")
	})
	return warnings, schemaVerdict(t, r.Kind, readText(t, path))
}

func TestExamplesPassWithoutWarnings(t *testing.T) {
	checked := 0
	err := filepath.WalkDir(filepath.Join(repository, "examples"), func(path string, _ fs.DirEntry, err error) error {
		if err != nil || filepath.Ext(path) != ".yaml" || manifest.MatchString(readText(t, path)) {
			return err
		}
		checked++
		if warnings, err := sampleProblems(t, path); err != nil || len(warnings) > 0 {
			t.Errorf("%s: %v %v", path, err, warnings)
		}
		return nil
	})
	if err != nil || checked == 0 {
		t.Fatalf("checked %d examples: %v", checked, err)
	}
}

var (
	yamlBlock = regexp.MustCompile("(?ms)(?:<!-- (fragment|foreign) -->\\s*)?^( *)```ya?ml\n(.*?)^ *```")
	lacksKey  = regexp.MustCompile(`is missing; add it|has no backends|no source of services`)
)

// checkPage returns what is wrong with each of a page's blocks, by the line that the block starts on.
func checkPage(t *testing.T, page string) map[int]error {
	t.Helper()
	verdicts := map[int]error{}
	for _, at := range yamlBlock.FindAllStringSubmatchIndex(page, -1) {
		parts := yamlBlock.FindStringSubmatch(page[at[0]:at[1]])
		mark, text := parts[1], strings.ReplaceAll("\n"+parts[3], "\n"+parts[2], "\n")[1:]
		var err error
		switch {
		case mark == "foreign", manifest.MatchString(text):
			err = yaml.Unmarshal([]byte(text), new(yaml.Node))
		case mark == "fragment":
			err = checkFragment(t, text)
		default:
			_, err = sampleProblems(t, write(t, text))
		}
		verdicts[1+strings.Count(page[:at[4]], "\n")] = err
	}
	return verdicts
}

func checkFragment(t *testing.T, text string) error {
	var errs []error
	for _, file := range []string{text, "services:\n  " + strings.ReplaceAll(text, "\n", "\n  ")} {
		problems := Check(write(t, file), CheckOptions{OtherHost: true}).Errors
		if problems = slices.DeleteFunc(problems, func(p schema.Problem) bool { return lacksKey.MatchString(p.Message) }); len(problems) == 0 {
			return nil
		}
		errs = append(errs, &schema.Error{Problems: problems})
	}
	return errors.Join(errs...)
}

func TestConfigsInTheDocsPass(t *testing.T) {
	checked := 0
	for _, pattern := range []string{"README.md", "docs/*.md"} {
		paths, _ := filepath.Glob(filepath.Join(repository, pattern))
		for _, path := range paths {
			for line, err := range checkPage(t, readText(t, path)) {
				checked++
				if err != nil {
					t.Errorf("%s:%d: this block does not pass; docs/development.md says how to mark a fragment:\n%v", path, line, err)
				}
			}
		}
	}
	if checked == 0 {
		t.Fatal("found no configs")
	}
}

func TestOnlyMarkedBlocksMayBeIncomplete(t *testing.T) {
	for _, c := range []struct {
		mark, text string
		passes     bool
	}{
		{"", "services: []", true},
		{"", "linger: 1s", false},
		{"", "apiVersion: v1", true},
		{"<!-- fragment -->", "linger: 1s", true},
		{"<!-- fragment -->", "linger: soon", false},
		{"<!-- fragment -->", "health: {http: /}", true},
		{"<!-- fragment -->", "helth: {http: /}", false},
		{"<!-- foreign -->", "scrape_configs: []", true},
		{"<!-- foreign -->", "a: [", false},
	} {
		verdicts := checkPage(t, fmt.Sprintf("1. Text\n   %s\n   ```yaml\n   %s\n   ```\n", c.mark, c.text))
		if err, found := verdicts[3]; !found || (err == nil) != c.passes {
			t.Errorf("%+v: got %v", c, verdicts)
		}
	}
}
