package snapshot

import (
	"slices"
)

// Sharing returns svc, and every service that is tied to it through shared addresses. Routes are per address, so
// these can only be announced together.
func (s *Snapshot) Sharing(svc *Service) []*Service {
	group := []*Service{svc}
	for n := 0; n < len(group); n++ {
		for i := range s.Services {
			other := &s.Services[i]
			if other.SharesAddress(&group[n].Frontend) && !slices.Contains(group, other) {
				group = append(group, other)
			}
		}
	}
	return group
}
