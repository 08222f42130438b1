package stock

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"fairlead/internal/config"
	"fairlead/internal/lab/labtest"
)

const twoServices = `
tunnel: {sources: [198.51.100.0/26, "2001:db8:100::/64"]}
services:
  - {name: web, addresses: [192.0.2.10, "2001:db8:f::10"], ports: 80, backends: [{name: a, address: 198.51.100.66}, {name: b, address: 198.51.100.67}]}
  - {name: dns, addresses: [192.0.2.64/28, "2001:db8:f::53"], protocol: udp, ports: 53, backends: [{name: a6, address: "2001:db8:101::2", drain: true}, {name: b, address: 198.51.100.67}]}
`

func find(t *testing.T, names ...string) (Plan, error) {
	t.Helper()
	path := filepath.Join(t.TempDir(), "services.yaml")
	labtest.Must(t, os.WriteFile(path, []byte(twoServices), 0o600))
	file, err := config.LoadServices(path)
	labtest.Must(t, err)
	return Find(file, names)
}

func TestFind(t *testing.T) {
	for _, test := range []struct {
		names []string
		want  string
	}{
		{[]string{"a"}, "[198.51.100.66] [192.0.2.10/32 2001:db8:f::10/128]"},
		{[]string{"a6"}, "[2001:db8:101::2] [192.0.2.64/28 2001:db8:f::53/128]"},
		{[]string{"a6", "a"}, "[198.51.100.66 2001:db8:101::2] [192.0.2.10/32 2001:db8:f::10/128 192.0.2.64/28 2001:db8:f::53/128]"},
		{[]string{"z"}, `no service has a backend named "z"; the backends are a, b, a6`},
	} {
		p, err := find(t, test.names...)
		var vips []string
		for _, s := range p.Services {
			for _, vip := range s.Addresses {
				vips = append(vips, vip.String())
			}
		}
		got := fmt.Sprint(p.Addresses, vips)
		if err != nil {
			got = err.Error()
		}
		if got != test.want {
			t.Errorf("%v: %s, want %s", test.names, got, test.want)
		}
	}
}

func TestPlanKnowsWhoCanSend(t *testing.T) {
	p, err := find(t, "a6")
	if err != nil || len(p.Warnings()) > 0 {
		t.Fatal(p.Warnings(), err)
	}
	if p.Tunnel.Sources = p.Tunnel.Sources[:1]; !strings.Contains(fmt.Sprint(p.check()), "no IPv6 network") {
		t.Errorf("with IPv4 sources alone: %v", p.check())
	}
	if p.Tunnel.Sources = nil; len(p.Warnings()) != 1 {
		t.Errorf("with no sources: %v", p.Warnings())
	}
}

func TestNamesStayCommentsInTheScript(t *testing.T) {
	p, err := find(t, "a")
	labtest.Must(t, err)
	p.Backends[0], p.Services[0].Name = "one\nINTRUDER '", "$(INTRUDER)\nINTRUDER"
	script, err := p.Script()
	labtest.Must(t, err)
	for line := range strings.Lines(script) {
		if strings.Contains(line, "INTRUDER") && !strings.HasPrefix(line, "# ") {
			t.Errorf("a name escaped its comment: %s", line)
		}
	}
	if out, err := exec.Command("sh", "-n", "-c", script).CombinedOutput(); err != nil {
		t.Errorf("sh -n: %v: %s", err, out)
	}
}
