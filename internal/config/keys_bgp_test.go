package config

import (
	"testing"

	"github.com/google/go-cmp/cmp"
)

func TestStagesHaveAttributesOfTheirOwn(t *testing.T) {
	got, err := LoadAgent(write(t, plainAgent+"  stages:\n    canary: {communities: NO_EXPORT, prepend: 2}\n    live: {med: 10, local_pref: 200}\n"))
	if err != nil {
		t.Fatal(err)
	}
	want := Stages{Canary: RouteAttributes{Communities: []string{"no-export"}, Prepend: 2}, Live: RouteAttributes{MED: 10, LocalPref: 200}}
	if diff := cmp.Diff(want, got.BGP.Stages); diff != "" {
		t.Error(diff)
	}
}

func TestBadStagesAreRefused(t *testing.T) {
	for stages, cause := range map[string]string{
		"{standby: {med: 1}}":     `unknown key "standby"`,
		"{live: {prepend: 33}}":   "from 0 to 32",
		"{live: {local_pref: 0}}": "from 1 to",
	} {
		r := refusal{plainAgent + "  stages: " + stages, 8, cause}
		_, err := LoadAgent(write(t, r.text))
		r.check(t, err)
	}
}

func TestAttributesThatNoPeerWouldGetAreWarnedOf(t *testing.T) {
	internal := agent("65000", "65001")
	for text, want := range map[string][]string{
		plainAgent + "  stages: {live: {local_pref: 200}}": {"only to peers in our own AS"},
		internal + "  stages: {canary: {prepend: 1}}":      {"only to peers in another AS"},
		internal + "  stages: {live: {local_pref: 200}}":   nil,
		plainAgent + "  stages: {canary: {prepend: 1}}":    nil,
	} {
		if r := Check(write(t, text), CheckOptions{}); !r.Valid || !sayInOrder(r.Warnings, want) {
			t.Errorf("got %+v, want warnings %q for:\n%s", r, want, text)
		}
	}
}
