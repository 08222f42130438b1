package main

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"fairlead/internal/lab/program"
)

// goTool runs the go command and returns its output. Its complaints go to the user.
func goTool(ctx context.Context, stdin io.Reader, args ...string) ([]byte, error) {
	cmd := exec.CommandContext(ctx, "go", args...)
	cmd.Stdin, cmd.Stderr = stdin, os.Stderr
	out, err := cmd.Output()
	if err != nil {
		return nil, fmt.Errorf("go %s: %w\n%s", args[0], err, out)
	}
	return out, nil
}

func listPackages(ctx context.Context, patterns []string) ([]pkg, error) {
	out, err := goTool(ctx, nil, append([]string{"list", "-json=ImportPath,Dir,TestGoFiles,XTestGoFiles"}, patterns...)...)
	if err != nil {
		return nil, err
	}
	var pkgs []pkg
	for decoder := json.NewDecoder(bytes.NewReader(out)); decoder.More(); {
		var listed struct {
			ImportPath, Dir           string
			TestGoFiles, XTestGoFiles []string
		}
		if err := decoder.Decode(&listed); err != nil {
			return nil, fmt.Errorf("go list: %w", err)
		}
		p := pkg{path: listed.ImportPath, dir: listed.Dir}
		for _, name := range slices.Concat(listed.TestGoFiles, listed.XTestGoFiles) {
			source, err := os.ReadFile(filepath.Join(p.dir, name))
			if err != nil {
				return nil, err
			}
			p.functions = append(p.functions, functionsIn(string(source))...)
		}
		pkgs = append(pkgs, p)
	}
	return pkgs, nil
}

// compile builds the jobs' test binaries under dir, and returns them by import path.
func compile(ctx context.Context, dir string, jobs []job) (map[string]string, error) {
	binaries := map[string]string{}
	for i, batch := range batches(jobs) {
		out := filepath.Join(dir, strconv.Itoa(i)) + "/"
		// Linking is quicker without debug information, and panics still show their lines.
		if _, err := goTool(ctx, nil, append([]string{"test", "-c", "-vet=off", "-ldflags=-s", "-o", out}, batch...)...); err != nil {
			return nil, err
		}
		for _, importPath := range batch {
			binaries[importPath] = out + path.Base(importPath) + ".test"
		}
	}
	return binaries, nil
}

// buildProgram builds fairlead under dir if an end-to-end test is to run, and tells the tests where it is. In the guest
// they could not build it themselves in any reasonable time.
func buildProgram(ctx context.Context, dir string, jobs []job) error {
	if !slices.ContainsFunc(jobs, func(j job) bool { return strings.HasPrefix(j.path+"/", "fairlead/e2e/") }) {
		return nil
	}
	built, err := program.Build(ctx, dir)
	if err != nil {
		return err
	}
	return os.Setenv(program.Variable, built)
}
