package config

import (
	"slices"
	"strings"

	"fairlead/internal/site"
)

// checkStages refuses services that one route would announce, and that disagree on who announces it.
func checkStages(d *decoder, services []serviceDraft) {
	var claims []claim
	for i := range services {
		if s := &services[i]; s.Stage != "" {
			for _, vip := range s.vips {
				claims = append(claims, claim{vip, s})
			}
		}
	}
	sortClaims(claims)
	var widest *claim
	reported := map[*serviceDraft]bool{}
	for i := range claims {
		c := &claims[i]
		if widest == nil || !widest.value.Overlaps(c.value) {
			widest = c
		}
		earlier, later := widest.service, c.service
		if earlier.at.line > later.at.line {
			earlier, later = later, earlier
		}
		if earlier == later || reported[later] || earlier.announcers() == later.announcers() {
			continue
		}
		reported[later] = true
		d.errorf(max(later.at.of("stage"), later.at.line),
			"%s is %s and shares %s with %s (line %d), which is %s; routes are per address, so give them the same stage",
			later.label(), later.announcers(), site.FormatPrefix(c.value), earlier.label(), earlier.at.line, earlier.announcers())
	}
}

func (s *serviceDraft) announcers() string {
	if s.Stage != site.Canary {
		return string(s.Stage)
	}
	return "canary on " + strings.Join(slices.Sorted(slices.Values(s.Canary)), ", ")
}
