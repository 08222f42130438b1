package agent

import (
	"net/netip"
	"strings"
	"testing"

	"fairlead/internal/snapshot"
)

func TestBackendSaysWhenTheTableKnowsItByAnotherName(t *testing.T) {
	listed, other := netip.MustParseAddr("198.51.100.11"), netip.MustParseAddr("198.51.100.12")
	s := &snapshot.Snapshot{Services: []snapshot.Service{{Backends: []snapshot.Backend{{Name: listed.String(), Address: listed}}}}}
	problem := func(name string, address netip.Addr) string {
		return misnamed(s, name, func() map[netip.Addr]bool { return map[netip.Addr]bool{address: true} })
	}
	if got := problem("web1", listed); !strings.Contains(got, `"198.51.100.11"`) {
		t.Errorf("under another name: %q", got)
	}
	if got := problem(listed.String(), listed) + problem("web2", other); got != "" {
		t.Errorf("under its own name, or not listed at all: %q", got)
	}
}
