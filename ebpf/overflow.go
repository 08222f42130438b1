package ebpf

import (
	"errors"
	"fmt"
	"slices"
	"sort"

	"fairlead/ebpf/internal/image"
)

// overflow keeps services that do not fit in an image from holding up the others.
type overflow struct {
	// state is the last one that was too large. Of its services, those in kept fit, and refused names the others.
	state   State
	kept    []Service
	refused []error
}

// apply installs want or, if that is too large, as many of its smallest services as pass check. The search builds many
// images, so its result is kept for as long as want stays the same.
func (o *overflow) apply(want State, install, check func(State) error) error {
	if o.refused == nil || !sameState(&o.state, &want) {
		*o = overflow{}
		full := install(want)
		if !errors.Is(full, image.ErrFull) {
			return full
		}
		o.state = cloneState(want)
		services := slices.SortedStableFunc(slices.Values(o.state.Services), func(a, b Service) int { return a.size() - b.size() })
		n := sort.Search(len(services), func(last int) bool {
			want.Services = services[:last+1]
			return check(want) != nil
		})
		o.kept = services[:n]
		for _, s := range services[n:] {
			o.refused = append(o.refused, &ServiceError{s.Name, fmt.Errorf("it is among the largest services, and %w", full)})
		}
	}
	want.Services = o.kept
	return errors.Join(append(slices.Clip(o.refused), install(want))...)
}

// size estimates a service's bytes in an image. A backend's counter counts as the same share of the image as it is of
// the counters.
func (s *Service) size() int {
	const bucket, portRange, prefix, backend = 4, 32, 1024, image.MaxSize / image.MaxCounters
	size := bucket*len(s.Current) + (portRange*len(s.Ports)+prefix)*len(s.Addresses) + prefix*len(s.Clients) + backend*len(s.Backends)
	if s.Holders != nil {
		for _, t := range s.Holders.Tables {
			size += 2 * (1 + len(t.Columns)) * t.buckets()
		}
	}
	return size
}
