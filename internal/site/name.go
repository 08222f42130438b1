package site

import (
	"errors"
	"fmt"
	"regexp"
	"strings"
)

// MaxNameLength is the length of the longest name.
const MaxNameLength = 128

var nameCharacters = regexp.MustCompile(`^[A-Za-z0-9._:/-]*$`)

// CheckName says why name cannot be that of a service, backend, group or host. The error continues a sentence
// that starts with the name. IP addresses, host names and namespace/name all pass.
func CheckName(name string) error {
	switch {
	case name == "":
		return errors.New("is empty")
	case len(name) > MaxNameLength:
		return fmt.Errorf("is longer than %d characters", MaxNameLength)
	case !nameCharacters.MatchString(name):
		return errors.New("may hold only ASCII letters, digits and . _ : / -")
	}
	for part := range strings.SplitSeq(name, "/") {
		if part == "" || strings.ContainsAny(part[:1], ".-") {
			return errors.New(`may not start with ".", "-" or "/", have one of them after a "/", or end in "/"`)
		}
	}
	return nil
}
