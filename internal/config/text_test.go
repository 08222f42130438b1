package config

import (
	"fmt"
	"runtime"
	"strings"
	"testing"
)

func withBody(written string) string { return with("health:", "  http: /", "  body: "+written) }

func TestQuotedValuesStayAsWritten(t *testing.T) {
	for name, c := range map[string]struct{ text, want string }{
		"Latin-1 in a comment":        {"# Z\xfcrich\n" + withBody(`"prêt"`), "prêt"},
		"the same after a BOM":        {"\ufeff# Z\xfcrich\x85\n" + withBody(`"prêt" # d'\xe9t`), "prêt"},
		"no-break space":              {withBody("\"a\u00a0b\""), "a\u00a0b"},
		"in single quotes":            {withBody("'it''s\u202f!'"), "it's\u202f!"},
		"after an escaped quote":      {withBody("\"\\\"\u00a0\""), "\"\u00a0"},
		"after an anchor":             {withBody("&b \"a\u00a0b\""), "a\u00a0b"},
		"after a comment's quote":     {"# 'tis \"so\n" + withBody("'\u00a0\"'"), "\u00a0\""},
		"after a quote in plain text": {"x-note: so 'tis\n" + withBody("'\u00a0'"), "\u00a0"},
		"zero-width space":            {withBody("\"a\u200bb\""), "a\u200bb"},
		"spaces at the ends":          {withBody(`" ok "`), " ok "},
		"block":                       {withBody("|\n        \u00a0a # b\u00a0c\n\n        'd\u200b"), "\u00a0a # b\u00a0c\n\n'd\u200b\n"},
		"fence in a block":            {"```yaml\n" + withBody("|-\n        ```") + "```\n", "```"},
		"private-use characters":      {withBody(`"\ue000a\ue001"`), "\ue000a\ue001"},
		"pasted with no-break spaces": {strings.ReplaceAll(withBody(`"a b"`), " ", "\u00a0"), "a\u00a0b"},
		"a block pasted likewise":     {strings.ReplaceAll(withBody(">-\n        a b"), " ", "\u00a0"), "a\u00a0b"},
		"JSON with tabs and a slash":  {edit(jsonServices, `"web",`, "\"web\",\t"+`"health": {"http": "\/", "body": "\t\\/`+"\u00a0\"},"), "\t\\/\u00a0"},
	} {
		t.Run(name, func(t *testing.T) {
			if got := firstService(t, c.text).Health.Body; got != c.want {
				t.Errorf("got %q, want %q", got, c.want)
			}
		})
	}
}

func TestTextThatCannotBeKeptIsRefused(t *testing.T) {
	for name, r := range map[string]refusal{
		"Latin-1 in quotes":      {withBody("\"pr\xeat\""), 6, "not UTF-8"},
		"Latin-1 without quotes": {withBody("pr\xeat"), 6, "not UTF-8"},
		"Latin-1 after a BOM":    {"\ufeff" + withBody("pr\xeat"), 6, "not UTF-8"},
		"Latin-1 in a block":     {withBody("|\n        a\n        pr\xeat"), 8, "not UTF-8"},
		"UTF-16 without a BOM":   {utf16WithoutBOM, 1, "byte-order mark"},
		"line separator":         {withBody("\"a \u2028b\""), 6, "U+2028"},
		"space after a name":     {web("name: web", `name: "web "`), 2, "only ASCII letters"},
	} {
		t.Run(name, func(t *testing.T) {
			_, err := ParseServices("s.yaml", []byte(r.text))
			r.check(t, err)
		})
	}
}

func TestAVariableLeavesTheRestOfAQuotedValueAlone(t *testing.T) {
	t.Setenv("JOB", "web\n")
	got, err := LoadConductor(write(t, plainConductor+"prometheus: {url: 'http://127.0.0.1:9090', query: ' up{job=\"${JOB}\u00a0\"} '}"))
	if want := " up{job=\"web\u00a0\"} "; err != nil || got.Prometheus.Query != want {
		t.Errorf("got %+v, %v; want the query %q", got, err, want)
	}
}

func TestMillionsOfEntriesAreRefusedBeforeTheyAreParsed(t *testing.T) {
	for _, entry := range []struct{ start, each string }{
		{"{", "a,"}, {"services: [", "a,"}, {"", "a:\n"}, {"", "-\n"}, {"", "-\r"}, {"", "? a\n"}, {"", "- - - - - - - - a\n"}, {"[", "[[{}]],"},
	} {
		t.Run(fmt.Sprintf("%q", entry), func(t *testing.T) {
			data := []byte(entry.start + strings.Repeat(entry.each, 8_000_000/len(entry.each)))
			var before, after runtime.MemStats
			runtime.ReadMemStats(&before)
			_, err := ParseServices("s.yaml", data)
			runtime.ReadMemStats(&after)
			refusal{line: 1, says: "more than 600000 lines and entries"}.check(t, err)
			if used := after.TotalAlloc - before.TotalAlloc; used > 128<<20 {
				t.Errorf("the refusal took %d MiB", used>>20)
			}
		})
	}
}

func TestTheLimitOnEntriesLeavesRoomForTheLargestSites(t *testing.T) {
	backends := "backends:\n"
	for i := range 10 {
		backends += fmt.Sprintf("  - {name: b%d, address: 10.0.0.%d}\n", i, i+1)
	}
	text := edit(manyServices(10_000, ""), "- {", "- ", "backends: 10.0.0.1, }\n", "@", ", ", "\n  ", "@", backends)
	if got, err := ParseServices("s.yaml", []byte(text)); err != nil || len(got.Services[9999].Backends) != 10 {
		t.Errorf("10,000 services of 10 backends: %v", err)
	}
}
