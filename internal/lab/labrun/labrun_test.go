package main

import (
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
)

func TestSkipsFailAndTheGuestsPackagesHaveTheirOwnNames(t *testing.T) {
	const pass, skip = `{"Action":"pass","Package":"p","Test":"TestA"}`, `{"Action":"skip","Package":"p","Test":"TestA/b"}`
	for name, c := range map[string]struct {
		event, want    string
		inGuest, fails bool
	}{
		"pass":  {event: pass, want: pass},
		"skip":  {event: skip, want: `{"Action":"fail","Package":"p","Test":"TestA/b"}`, fails: true},
		"guest": {event: pass, inGuest: true, want: `{"Action":"pass","Package":"p (guest)","Test":"TestA"}`},
		"package with a skip": {
			event: skip + "\n" + `{"Action":"pass","Package":"p"}`, fails: true,
			want: `{"Action":"fail","Package":"p","Test":"TestA/b"}` + "\n" + `{"Action":"fail","Package":"p"}`,
		},
		"no event": {event: "plain text", want: "plain text"},
	} {
		var got strings.Builder
		err := (&eventWriter{to: &got}).relay(strings.NewReader(c.event+"\n"), c.inGuest)
		if got.String() != c.want+"\n" || (err != nil) != c.fails {
			t.Errorf("%s: got %q and error %v, want %q", name, &got, err, c.want)
		}
	}
}

func TestEachFunctionRunsWhereItBelongs(t *testing.T) {
	pkgs := []pkg{
		{"p", strings.Fields("TestMain TestA TestGuestB FuzzC Example BenchmarkD BenchmarkGuestE")},
		{"q", []string{"TestReleaseF"}},
		{"r", []string{"TestGuestH"}},
		{"untested", nil},
		{endToEndPackage, []string{"TestGuestG"}},
	}
	inGuest := []string{"guest fairlead/e2e -run=^(TestGuestG)$", "guest p -run=^(TestGuestB)$", "guest r -run=^(TestGuestH)$"}
	for _, c := range []struct {
		kind kind
		opts options
		want []string
	}{
		{tests, options{match: "."}, append([]string{"host p q -run=^(TestA|FuzzC|Example|TestReleaseF)$"}, inGuest...)},
		{tests, options{match: "A$|F$", noRelease: true}, []string{"host p -run=^(TestA)$"}},
		{tests, options{match: "A$/ipv6"}, []string{"host p -run=^(TestA)$/ipv6"}},
		{guestTests, options{match: "."}, inGuest},
		{benchmarks, options{match: "."}, []string{"host p -bench=^(BenchmarkD)$", "guest p -bench=^(BenchmarkGuestE)$"}},
		{guestTests, options{match: "TestA"}, nil},
		{tests, options{match: "("}, nil},
	} {
		jobs, err := plan(pkgs, c.kind, c.opts)
		var got []string
		for _, j := range jobs {
			place := map[bool]string{false: "host", true: "guest"}[j.inGuest]
			got = append(got, place+" "+strings.Join(j.packages, " ")+" "+j.flags(c.kind, c.opts.match)[1])
		}
		if diff := cmp.Diff(c.want, got); diff != "" || (err != nil) != (c.want == nil) {
			t.Errorf("kind %d, %q: error %v\n%s", c.kind, c.opts.match, err, diff)
		}
	}
}
