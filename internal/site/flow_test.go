package site

import (
	"fmt"
	"strings"
	"testing"
)

func TestParseFlow(t *testing.T) {
	for text, want := range map[string]string{
		"203.0.113.7:40000 192.0.2.10:443":           "203.0.113.7:40000 192.0.2.10:443/tcp",
		" [::ffff:203.0.113.7]:1\t192.0.2.10:53/UDP": "203.0.113.7:1 192.0.2.10:53/udp",
		"203.0.113.7:1":                     "is not a flow",
		"203.0.113.7 192.0.2.10:53":         "is not an address and port",
		"203.0.113.7:1 192.0.2.10:53/sctp":  "neither tcp nor udp",
		"203.0.113.7:1 [2001:db8:f::10]:80": "different address families",
	} {
		flow, err := ParseFlow(text)
		got := flow.String()
		if err != nil {
			got = err.Error()
		}
		if !strings.Contains(got, want) {
			t.Errorf("%q gives %q, want %q", text, got, want)
		}
	}
}

func FuzzParseFlow(f *testing.F) {
	f.Add("[2001:db8::7]:40000 [2001:db8:f::53]:53/udp")
	f.Fuzz(func(t *testing.T, text string) {
		if flow, err := ParseFlow(text); err == nil {
			if again, err := ParseFlow(flow.String()); err != nil || again != flow {
				t.Errorf("%v reads back as %v, %v", flow, again, err)
			}
		}
	})
}

func TestSecretsDoNotPrint(t *testing.T) {
	both := struct {
		Token Secret
		Key   Key
	}{"sesame", Key{0xab, 0xab}}
	if text := fmt.Sprintf("%v %+v %#v %s", both, both, both, both); strings.Contains(text, "sesame") || strings.Contains(text, "ab") || strings.Contains(text, "171") {
		t.Error(text)
	}
}
