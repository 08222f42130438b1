package site

import "time"

// Rule is a rule of the drop filter.
type Rule struct {
	Name string `json:"name"`
	// Expires is zero for a rule that stays.
	Expires time.Time `json:"expires,omitzero"`
}
