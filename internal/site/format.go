package site

import (
	"fmt"
	"net/netip"
	"strings"
)

// FormatPrefix writes a prefix as a services file does: a single address has no length.
func FormatPrefix(p netip.Prefix) string {
	if p.IsSingleIP() {
		return p.Addr().String()
	}
	return p.String()
}

func (r PortRange) String() string {
	if r.First == r.Last {
		return fmt.Sprint(r.First)
	}
	return fmt.Sprintf("%d-%d", r.First, r.Last)
}

// Abridge lists at most so many items with a separator between them, and counts the rest.
func Abridge[T any](items []T, most int, separator string, format func(T) string) string {
	var words []string
	for _, item := range items[:min(len(items), most)] {
		words = append(words, format(item))
	}
	if len(items) > most {
		return fmt.Sprintf("%s and %d more", strings.Join(words, separator), len(items)-most)
	}
	return strings.Join(words, separator)
}
