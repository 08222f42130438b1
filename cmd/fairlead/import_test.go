package main

import (
	"strings"
	"testing"
)

func TestImportKeepsTheFileApartFromItsWarnings(t *testing.T) {
	const rules = "-A -t 192.0.2.1:80 -s rr\n-a -t 192.0.2.1:80 -r 10.0.0.1:80 -g -w 2\n"
	for _, c := range []struct {
		args, stdin    string
		status         int
		stdout, stderr string
	}{
		{"-", rules, exitDone, "{address: 10.0.0.1, weight: 2}", "stdin:1: warning: tcp 192.0.2.1:80: scheduler rr"},
		{"--json -", rules, exitDone, `"services":1,"warnings":[{"file":"stdin","line":1,`, ""},
		{"../../internal/cli/importer/testdata/keepalived.conf", "", exitDone, "2001:db8::54", "conf.d/dns.conf:1: warning"},
		{"-", "hello", exitError, "", "stdin:1: this is neither"},
		{"absent.conf", "", exitError, "", "absent.conf"},
		{"", "", exitUsage, "", "--help"},
	} {
		var stdout, stderr strings.Builder
		status := run(t.Context(), strings.Fields("import "+c.args), strings.NewReader(c.stdin), &stdout, &stderr)
		matches := func(got, want string) bool { return strings.Contains(got, want) && (got == "") == (want == "") }
		if status != c.status || !matches(stdout.String(), c.stdout) || !matches(stderr.String(), c.stderr) {
			t.Errorf("import %s: status %d, stdout %q, stderr %q; want %+v", c.args, status, &stdout, &stderr, c)
		}
	}
}
