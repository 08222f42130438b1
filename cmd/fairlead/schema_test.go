package main

import (
	"strings"
	"testing"
)

func TestSchemaPrintsTheKindThatIsNamed(t *testing.T) {
	var stdout, stderr strings.Builder
	if status := run(t.Context(), []string{"schema", "agent"}, nil, &stdout, &stderr); status != exitDone || !strings.Contains(stdout.String(), `"interfaces"`) {
		t.Errorf("status %d, stdout %q, stderr %q", status, &stdout, &stderr)
	}
	if status := run(t.Context(), []string{"schema", "service"}, nil, &stdout, &stderr); status != exitUsage || !strings.Contains(stderr.String(), `did you mean "services"?`) {
		t.Errorf("status %d, stderr %q", status, &stderr)
	}
}
