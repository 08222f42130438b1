package report

import (
	"errors"
	"reflect"
	"slices"
	"time"
)

// Update is a report as it travels on a stream: whole, or as a heartbeat that has only what differs from the one before.
type Update struct {
	// Whole is nil in a heartbeat, which the other fields are for.
	Whole  *Report   `json:"report,omitempty"`
	Serial uint64    `json:"serial,omitempty"`
	Clock  time.Time `json:"clock,omitzero"`
	Load   *float64  `json:"load,omitempty"`
	// Packets and Bytes run parallel to the report's Services. They are empty if no count has changed.
	Packets []uint64 `json:"packets,omitempty"`
	Bytes   []uint64 `json:"bytes,omitempty"`
	// Drops and Rules are the report's own.
	Drops map[string]uint64       `json:"drops,omitempty"`
	Rules map[string]RuleCounters `json:"rules,omitempty"`
}

// Repeats reports whether the report has no news since an earlier one.
func (r *Report) Repeats(earlier *Report) bool {
	same := *r
	same.Serial, same.Clock, same.Load = earlier.Serial, earlier.Clock, earlier.Load
	return reflect.DeepEqual(&same, earlier)
}

// Since returns the update that leads to the report from the one before it, which may be nil.
func (r *Report) Since(last *Report) *Update {
	if last == nil {
		return &Update{Whole: r}
	}
	heartbeat := &Update{Serial: r.Serial, Clock: r.Clock, Load: r.Load, Drops: r.Drops, Rules: r.Rules}
	if !slices.EqualFunc(r.Services, last.Services, func(a, b Service) bool { return a.Packets == b.Packets && a.Bytes == b.Bytes }) {
		for i := range r.Services {
			heartbeat.Packets = append(heartbeat.Packets, r.Services[i].Packets)
			heartbeat.Bytes = append(heartbeat.Bytes, r.Services[i].Bytes)
		}
	}
	if result := *last; result.Apply(heartbeat) != nil || !reflect.DeepEqual(&result, r) {
		return &Update{Whole: r}
	}
	return heartbeat
}

// Apply makes the report the one that the update stands for. Copies of it stay as they are.
func (r *Report) Apply(u *Update) error {
	if u.Whole != nil {
		*r = *u.Whole
		return nil
	}
	if len(u.Packets) != len(u.Bytes) || (len(u.Packets) > 0 && len(u.Packets) != len(r.Services)) {
		return errors.New("a heartbeat's counts are not those of the last report's services")
	}
	r.Serial, r.Clock, r.Load, r.Drops, r.Rules = u.Serial, u.Clock, u.Load, u.Drops, u.Rules
	if len(u.Packets) > 0 {
		r.Services = slices.Clone(r.Services)
	}
	for i := range u.Packets {
		r.Services[i].Packets, r.Services[i].Bytes = u.Packets[i], u.Bytes[i]
	}
	return nil
}
