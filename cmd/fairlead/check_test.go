package main

import (
	"os"
	"strings"
	"testing"
)

func TestCheckPrintsItsVerdictAndSetsTheExitStatus(t *testing.T) {
	t.Chdir(t.TempDir())
	for name, text := range map[string]string{
		"good.yaml":  "services: {name: web, addresses: 192.0.2.10, ports: 80, backends: 10.0.0.1}",
		"bad.yaml":   "servces: []",
		"agent.yaml": "interfaces: ${FAIRLEAD_UNSET}\nservices: good.yaml",
	} {
		if err := os.WriteFile(name, []byte(text), 0o600); err != nil {
			t.Fatal(err)
		}
	}
	for _, c := range []struct {
		args           string
		status         int
		stdout, stderr string
	}{
		{"good.yaml", exitDone, "good.yaml: valid services file (services: 1, backends: 1)\n", ""},
		{"bad.yaml good.yaml", exitError, "good.yaml: valid", `bad.yaml:1: unknown key "servces"; did you mean "services"?`},
		{"--json bad.yaml", exitError, `"valid":false,"errors":[{"file":"bad.yaml","line":1,`, ""},
		{"agent.yaml", exitError, "", "--other-host"},
		{"--other-host agent.yaml", exitDone, "valid agent file", "agent.yaml:1: warning: not checked"},
		{"absent.yaml", exitError, "", "absent.yaml: cannot read"},
		{"", exitUsage, "", "--help"},
	} {
		var stdout, stderr strings.Builder
		status := run(t.Context(), strings.Fields("check "+c.args), strings.NewReader(""), &stdout, &stderr)
		matches := func(got, want string) bool { return strings.Contains(got, want) && (got == "") == (want == "") }
		if status != c.status || !matches(stdout.String(), c.stdout) || !matches(stderr.String(), c.stderr) {
			t.Errorf("check %s: status %d, stdout %q, stderr %q; want %+v", c.args, status, &stdout, &stderr, c)
		}
	}
}
