// Package program builds fairlead, as it is now and as it was released, for the tests that run it.
package program

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
)

// Environment variables that name what is built already.
const (
	// Variable holds the path of the fairlead to test.
	Variable = "FAIRLEAD_PROGRAM"
	// ReleaseVariable holds the directory that Release returns.
	ReleaseVariable = "FAIRLEAD_RELEASE"
)

// ReleaseCommit is the last release, from which upgrades are tested. The Makefile reads this line.
const ReleaseCommit = "2cc37ed0d1ff8cd629cc42de82d62e932b42a227"

// Build builds fairlead in dir, and returns its path. The working directory must be inside the module.
func Build(ctx context.Context, dir string) (string, error) {
	return build(ctx, ".", dir)
}

func build(ctx context.Context, source, dir string) (string, error) {
	path := filepath.Join(dir, "fairlead")
	// Linking is quicker without debug information. Git may refuse to describe a checkout to root.
	cmd := exec.CommandContext(ctx, "go", "build", "-C", source, "-ldflags=-s", "-buildvcs=false", "-o", path, "fairlead/cmd/fairlead")
	if out, err := cmd.CombinedOutput(); err != nil {
		return "", fmt.Errorf("build fairlead: %w\n%s", err, out)
	}
	return path, nil
}

// Release returns a directory with the source of ReleaseCommit and the fairlead built from it. The directory is in the
// user's cache, where all checkouts share it.
func Release(ctx context.Context) (string, error) {
	if dir := os.Getenv(ReleaseVariable); dir != "" {
		return dir, nil
	}
	cache, err := os.UserCacheDir()
	if err != nil {
		return "", err
	}
	dir := filepath.Join(cache, "fairlead", "release", ReleaseCommit)
	// The source appears under its name whole or not at all, also when two runs race.
	const extract = `[ -d "$1" ] && exit
		mkdir -p "$1.$$" && trap 'rm -rf "$1.$$"' EXIT
		git -C "$(git rev-parse --show-toplevel)" archive "$2" | tar -xC "$1.$$"
		mv -T "$1.$$" "$1" || [ -d "$1" ]`
	if out, err := exec.CommandContext(ctx, "bash", "-eo", "pipefail", "-c", extract, "bash", dir, ReleaseCommit).CombinedOutput(); err != nil {
		return "", fmt.Errorf("take release %.7s from the repository's history: %w: %s", ReleaseCommit, err, out)
	}
	_, err = build(ctx, dir, dir)
	return dir, err
}
