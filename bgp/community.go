package bgp

import (
	"fmt"
	"slices"
	"strconv"
	"strings"
)

// Community is a standard (RFC 1997) or large (RFC 8092) community.
type Community struct {
	large bool
	parts [3]uint32
}

// wellKnown holds the second halves of communities whose first is 65535.
var wellKnown = map[string]uint32{
	"graceful-shutdown":   0,
	"blackhole":           666,
	"no-export":           0xff01,
	"no-advertise":        0xff02,
	"no-export-subconfed": 0xff03,
	"local-as":            0xff03,
	"no-peer":             0xff04,
}

// ParseCommunity reads "65000:100", "65000:1:2", or one of the names no-export,
// no-advertise, no-export-subconfed (or local-as), no-peer, blackhole and
// graceful-shutdown.
func ParseCommunity(text string) (Community, error) {
	if value, ok := wellKnown[strings.ReplaceAll(strings.ToLower(text), "_", "-")]; ok {
		return Community{parts: [3]uint32{0xffff, value}}, nil
	}
	fields := strings.Split(text, ":")
	if len(fields) != 2 && len(fields) != 3 {
		return Community{}, fmt.Errorf("community %q: write it as 65000:100, 65000:1:2 or a name such as no-export", text)
	}
	c, bits := Community{large: len(fields) == 3}, 16
	if c.large {
		bits = 32
	}
	for i, field := range fields {
		n, err := strconv.ParseUint(field, 10, 32)
		if limit := uint64(1)<<bits - 1; err != nil || n > limit {
			return Community{}, fmt.Errorf("community %q: %q is not a number from 0 to %d", text, field, limit)
		}
		c.parts[i] = uint32(n)
	}
	return c, nil
}

// String gives the community in numbers.
func (c Community) String() string {
	if c.large {
		return fmt.Sprintf("%d:%d:%d", c.parts[0], c.parts[1], c.parts[2])
	}
	return fmt.Sprintf("%d:%d", c.parts[0], c.parts[1])
}

func (c Community) compare(o Community) int {
	switch {
	case c.large == o.large:
		return slices.Compare(c.parts[:], o.parts[:])
	case c.large:
		return 1
	default:
		return -1
	}
}
