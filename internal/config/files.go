package config

import (
	"errors"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"unicode"

	"fairlead/internal/site"
)

// readFile reads one byte more than limit at most, so that the caller can tell a file that is too large.
func readFile(path string, limit int64) ([]byte, error) {
	f, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer f.Close()
	return io.ReadAll(io.LimitReader(f, limit+1))
}

// reason leaves out the operation and path, which messages give in their own words.
func reason(err error) error {
	if pathError, ok := errors.AsType[*fs.PathError](err); ok {
		return pathError.Err
	}
	return err
}

func (d *decoder) resolve(path string) string {
	if filepath.IsAbs(path) {
		return filepath.Clean(path)
	}
	return filepath.Join(d.dir, path)
}

var pathKind = refine(scalar(textShape, parsePath), func(d *decoder, _ string, _ *node, path string) (string, bool) {
	return d.resolve(path), true
})

func parsePath(text string) (string, error) {
	switch {
	case text == "" || strings.ContainsFunc(text, unicode.IsControl):
		return "", errors.New("is not a path")
	case strings.HasPrefix(text, "~/"):
		return "", errors.New(`starts with "~", which only shells expand; write the full path, or use ${HOME}`)
	}
	return text, nil
}

// readNamed reads a file that a key names.
func (d *decoder) readNamed(name string, line int, path string, limit int64) ([]byte, bool) {
	data, err := d.readFile(path, limit)
	if err != nil {
		d.lacks(line, "%s: cannot read %s: %v", name, path, reason(err))
	}
	return data, err == nil
}

var pemKind = refine(pathKind, func(d *decoder, name string, at *node, path string) (string, bool) {
	data, ok := d.readNamed(name, at.line, path, MaxFileSize)
	if ok && !strings.Contains(string(data), "-----BEGIN ") {
		d.errorf(at.line, `%s: %s is not a PEM file, which has a line that starts "-----BEGIN"`, name, path)
		return "", false
	}
	return path, ok
})

// secret declares the path of a file that holds one line of at most longest bytes. No message shows the line.
func secret(longest int) kind[site.Secret] {
	return refine(pathKind, func(d *decoder, name string, at *node, path string) (site.Secret, bool) {
		data, ok := d.readNamed(name, at.line, path, maxSecretSize)
		if !ok {
			return "", false
		}
		text := strings.TrimRight(strings.TrimPrefix(string(data), "\ufeff"), "\r\n")
		switch {
		case strings.TrimSpace(text) == "":
			d.errorf(at.line, "%s: %s is empty; put the secret in it", name, path)
		case len(text) > longest || len(data) > maxSecretSize:
			d.errorf(at.line, "%s: the secret in %s is longer than %d bytes", name, path, longest)
		case strings.ContainsFunc(text, unicode.IsControl):
			d.errorf(at.line, "%s: %s must hold one line of UTF-8 text: the secret and nothing else", name, path)
		default:
			return site.Secret(text), true
		}
		return "", false
	})
}

// tokenKind drops the spaces around a token, as HTTP would on its way.
var tokenKind = convert(secret(maxSecretSize), func(token site.Secret) site.Secret { return site.Secret(strings.TrimSpace(string(token))) })
