package report

import (
	"encoding/json"
	"reflect"
	"testing"
	"time"
)

func TestUpdateLeadsToTheReportAndIsWholeOnlyForNews(t *testing.T) {
	first := func() *Report {
		return &Report{
			Name: "lb", Serial: 1, Load: new(0.5), Drops: map[string]uint64{"filter": 1},
			Services: []Service{{Name: "mail", Packets: 1, Bytes: 60}, {Name: "web", Announced: true}},
		}
	}
	for name, c := range map[string]struct {
		edit func(*Report)
		news bool
	}{
		"nothing":         {edit: func(*Report) {}},
		"clock and load":  {edit: func(r *Report) { r.Serial, r.Clock, r.Load = 2, time.Unix(5, 0).UTC(), nil }},
		"traffic":         {edit: func(r *Report) { r.Services[1].Packets, r.Services[1].Bytes = 1<<63, 7 }},
		"a count of zero": {edit: func(r *Report) { r.Services[0].Packets, r.Services[0].Bytes = 0, 0 }},
		"drops":           {edit: func(r *Report) { r.Drops, r.Rules = nil, map[string]RuleCounters{"one": {Dropped: 1}} }},
		"a withdrawal":    {edit: func(r *Report) { r.Services[1].Announced = false }, news: true},
		"another service": {edit: func(r *Report) { r.Services[0].Name = "dns" }, news: true},
		"fewer services":  {edit: func(r *Report) { r.Services = r.Services[1:] }, news: true},
		"no services":     {edit: func(r *Report) { r.Services = nil }, news: true},
		"another run":     {edit: func(r *Report) { r.Run = "next" }, news: true},
	} {
		last, want := first(), first()
		c.edit(want)
		line, err := json.Marshal(want.Since(last))
		if err != nil {
			t.Fatal(err)
		}
		var u Update
		if err := json.Unmarshal(line, &u); err != nil {
			t.Fatal(err)
		}
		got := new(*last)
		if err := got.Apply(&u); err != nil || !reflect.DeepEqual(got, want) || (u.Whole != nil) != c.news {
			t.Errorf("%s: %s leads to %+v, %v", name, line, got, err)
		}
		if !reflect.DeepEqual(last, first()) {
			t.Errorf("%s: the report before has become %+v", name, last)
		}
	}
}
