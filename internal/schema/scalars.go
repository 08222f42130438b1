package schema

import (
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"
)

// Bool declares a truth value, in any of its usual spellings.
var Bool = Scalar(Shape{Scalar: "boolean"}, ParseBool)

// Scalar declares a value, such as a number or an address, whose notation gives no meaning to spaces around it.
// An error of parse continues a sentence that starts with the key and the value.
func Scalar[T any](s Shape, parse func(text string) (T, error)) Kind[T] {
	return single(s, func(text string) (T, error) { return parse(strings.TrimSpace(text)) })
}

// String declares a text that check accepts. It is read as written, with any spaces at its ends.
func String(check func(string) error) Kind[string] {
	return single(Shape{Scalar: "string"}, func(text string) (string, error) { return text, check(text) })
}

// Parsed declares a Scalar that is written as text.
func Parsed[T any](parse func(text string) (T, error)) Kind[T] {
	return Scalar(Shape{Scalar: "string"}, parse)
}

// Choice declares one of a few words, in any case.
func Choice[T ~string](words []T) Kind[T] {
	s := Shape{Scalar: "string"}
	for _, word := range words {
		s.Choices = append(s.Choices, string(word))
	}
	return Scalar(s, func(text string) (T, error) {
		if word := T(strings.ToLower(text)); slices.Contains(words, word) {
			return word, nil
		}
		return "", fmt.Errorf("is unknown; %s", Suggest(text, s.Choices))
	})
}

var (
	trueWords  = []string{"true", "yes", "y", "on", "1"}
	falseWords = []string{"false", "no", "n", "off", "0"}
)

// ParseBool reads the text of a Bool.
func ParseBool(text string) (bool, error) {
	switch word := strings.ToLower(text); {
	case slices.Contains(trueWords, word):
		return true, nil
	case slices.Contains(falseWords, word):
		return false, nil
	}
	return false, errors.New("is neither true nor false")
}

// Whole is the types of whole numbers.
type Whole interface{ uint8 | uint16 | uint32 | int }

// Integer declares a whole number within bounds.
func Integer[T Whole](lowest, highest T) Kind[T] {
	return Scalar(Shape{Scalar: "integer", Min: uint64(lowest), Max: uint64(highest)}, func(text string) (T, error) {
		return ParseInteger(text, lowest, highest)
	})
}

// ParseInteger always reads decimal, so 0443 is 443. It takes 2.0, which programs that write JSON produce.
func ParseInteger[T Whole](text string, lowest, highest T) (T, error) {
	n, err := strconv.ParseUint(strings.TrimPrefix(strings.TrimSuffix(text, ".0"), "+"), 10, 64)
	if err != nil || n < uint64(lowest) || n > uint64(highest) {
		return 0, fmt.Errorf("is not a whole number from %d to %d", lowest, highest)
	}
	return T(n), nil
}

// Duration declares a time within bounds.
func Duration(shortest, longest time.Duration) Kind[time.Duration] {
	return Scalar(Shape{Scalar: "duration"}, func(text string) (time.Duration, error) { return ParseDuration(text, shortest, longest) })
}

var (
	bareNumber = regexp.MustCompile(`^\d+(\.\d+)?$`)
	unitSpace  = regexp.MustCompile(`(\d) ([a-z])|([a-z]) (\d)`)
	longUnit   = regexp.MustCompile(`(\d)(?:(s)ec(?:ond)?|(m)in(?:ute)?|(h)(?:ou)?r)s?`)
)

// ParseDuration takes Go's notation, spelt-out units, and a bare number as seconds.
func ParseDuration(text string, shortest, longest time.Duration) (time.Duration, error) {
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
