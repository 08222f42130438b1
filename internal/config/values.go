package config

import (
	"errors"
	"fmt"
	"math"
	"strings"
	"time"
	"unicode"

	"fairlead/internal/schema"
	"fairlead/internal/site"
)

const maxSecretSize = 4096

var (
	nameKind      = schema.String(site.CheckName)
	anyTextKind   = schema.String(func(string) error { return nil })
	portKind      = schema.Integer[uint16](1, math.MaxUint16)
	portRangeKind = schema.Parsed(parsePortRange)
	engineKind    = schema.Choice(site.Engines)
)

var textKind = schema.String(func(text string) error {
	if strings.Trim(text, " \t\n") == "" {
		return errors.New("is empty")
	}
	return nil
})

func within[T schema.Whole](b site.Bounds[T]) schema.Kind[T] { return schema.Integer(b.Min, b.Max) }

func lasting(b site.Bounds[time.Duration]) schema.Kind[time.Duration] {
	return schema.Duration(b.Min, b.Max)
}

var dashes = strings.NewReplacer("\u2010", "-", "\u2011", "-", "\u2013", "-", "\u2014", "-", "\u2212", "-")

func parsePortRange(text string) (site.PortRange, error) {
	from, to, isRange := strings.Cut(dashes.Replace(text), "-")
	if !isRange {
		to = from
	}
	first, errFirst := schema.ParseInteger[uint16](strings.TrimSpace(from), 0, math.MaxUint16)
	last, errLast := schema.ParseInteger[uint16](strings.TrimSpace(to), 0, math.MaxUint16)
	switch {
	case strings.Contains(text, "/"):
		return site.PortRange{}, errors.New(`is not a port; give the number alone, and the protocol under "protocol"`)
	case errFirst != nil || errLast != nil:
		return site.PortRange{}, errors.New("is not a number up to 65535, or a range such as 8000-8099")
	}
	return site.PortRange{First: first, Last: last}, nil
}

var pemKind = schema.File(MaxFileSize, func(path string, data []byte) (string, error) {
	if !strings.Contains(string(data), "-----BEGIN ") {
		return "", fmt.Errorf(`%s is not a PEM file, which has a line that starts "-----BEGIN"`, path)
	}
	return path, nil
})

// secret declares the path of a file that holds one line of at most longest bytes. No message shows the line.
func secret(longest int) schema.Kind[site.Secret] {
	return schema.File(maxSecretSize, func(path string, data []byte) (site.Secret, error) {
		text := strings.TrimRight(strings.TrimPrefix(string(data), "\ufeff"), "\r\n")
		switch {
		case strings.TrimSpace(text) == "":
			return "", fmt.Errorf("%s is empty; put the secret in it", path)
		case len(text) > longest || len(data) > maxSecretSize:
			return "", fmt.Errorf("the secret in %s is longer than %d bytes", path, longest)
		case strings.ContainsFunc(text, unicode.IsControl):
			return "", fmt.Errorf("%s must hold one line of UTF-8 text: the secret and nothing else", path)
		}
		return site.Secret(text), nil
	})
}

// tokenKind drops the spaces around a token, as HTTP would on its way.
var tokenKind = schema.Convert(secret(maxSecretSize), func(token site.Secret) site.Secret {
	return site.Secret(strings.TrimSpace(string(token)))
})
