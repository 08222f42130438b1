package config

import (
	"errors"
	"fmt"
	"math"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"

	"fairlead/internal/site"
)

var (
	textShape = shape{scalar: "string"}

	nameKind      = scalar(textShape, func(text string) (string, error) { return text, site.CheckName(text) })
	anyTextKind   = scalar(textShape, func(text string) (string, error) { return text, nil })
	textKind      = scalar(textShape, parseNonEmpty)
	boolKind      = scalar(shape{scalar: "boolean"}, parseBool)
	portKind      = integer[uint16](1, math.MaxUint16)
	portRangeKind = scalar(textShape, parsePortRange)
	engineKind    = choice(site.Engines)
)

func within[T uint8 | uint16 | uint32 | int](b site.Bounds[T]) kind[T] { return integer(b.Min, b.Max) }

func lasting(b site.Bounds[time.Duration]) kind[time.Duration] { return duration(b.Min, b.Max) }

// choice declares one of a few words, in any case.
func choice[T ~string](words []T) kind[T] {
	s := textShape
	for _, word := range words {
		s.choices = append(s.choices, string(word))
	}
	return scalar(s, func(text string) (T, error) {
		if word := T(strings.ToLower(text)); slices.Contains(words, word) {
			return word, nil
		}
		return "", fmt.Errorf("is unknown; %s", suggest(text, s.choices))
	})
}

var (
	trueWords  = []string{"true", "yes", "y", "on", "1"}
	falseWords = []string{"false", "no", "n", "off", "0"}
)

func parseBool(text string) (bool, error) {
	switch word := strings.ToLower(text); {
	case slices.Contains(trueWords, word):
		return true, nil
	case slices.Contains(falseWords, word):
		return false, nil
	}
	return false, errors.New("is neither true nor false")
}

func integer[T uint8 | uint16 | uint32 | int](lowest, highest T) kind[T] {
	return scalar(shape{scalar: "integer", min: uint64(lowest), max: uint64(highest)}, func(text string) (T, error) {
		return parseInteger(text, lowest, highest)
	})
}

// parseInteger always reads decimal, so 0443 is 443. It takes 2.0, which programs that write JSON produce.
func parseInteger[T uint8 | uint16 | uint32 | int](text string, lowest, highest T) (T, error) {
	n, err := strconv.ParseUint(strings.TrimPrefix(strings.TrimSuffix(text, ".0"), "+"), 10, 64)
	if err != nil || n < uint64(lowest) || n > uint64(highest) {
		return 0, fmt.Errorf("is not a whole number from %d to %d", lowest, highest)
	}
	return T(n), nil
}

var dashes = strings.NewReplacer("\u2010", "-", "\u2011", "-", "\u2013", "-", "\u2014", "-", "\u2212", "-")

func parsePortRange(text string) (site.PortRange, error) {
	from, to, isRange := strings.Cut(dashes.Replace(text), "-")
	if !isRange {
		to = from
	}
	first, errFirst := parseInteger[uint16](strings.TrimSpace(from), 0, math.MaxUint16)
	last, errLast := parseInteger[uint16](strings.TrimSpace(to), 0, math.MaxUint16)
	switch {
	case strings.Contains(text, "/"):
		return site.PortRange{}, errors.New(`is not a port; give the number alone, and the protocol under "protocol"`)
	case errFirst != nil || errLast != nil:
		return site.PortRange{}, errors.New("is not a number up to 65535, or a range such as 8000-8099")
	}
	return site.PortRange{First: first, Last: last}, nil
}

func duration(shortest, longest time.Duration) kind[time.Duration] {
	return scalar(shape{scalar: "duration"}, func(text string) (time.Duration, error) { return parseDuration(text, shortest, longest) })
}

var (
	bareNumber = regexp.MustCompile(`^\d+(\.\d+)?$`)
	unitSpace  = regexp.MustCompile(`(\d) ([a-z])|([a-z]) (\d)`)
	longUnit   = regexp.MustCompile(`(\d)(?:(s)ec(?:ond)?|(m)in(?:ute)?|(h)(?:ou)?r)s?`)
)

// parseDuration takes Go's notation, spelt-out units, and a bare number as seconds.
func parseDuration(text string, shortest, longest time.Duration) (time.Duration, error) {
	text = longUnit.ReplaceAllString(unitSpace.ReplaceAllString(strings.ToLower(text), "$1$2$3$4"), "$1$2$3$4")
	if bareNumber.MatchString(text) {
		text += "s"
	}
	d, err := time.ParseDuration(text)
	switch {
	case err != nil:
		return 0, errors.New("is not a duration such as 500ms, 30s or 2m")
	case d < shortest || d > longest:
		return 0, fmt.Errorf("is out of range; use %v to %v", shortest, longest)
	}
	return d, nil
}
