package config

import (
	"fmt"
	"strings"
	"testing"
)

// manyServices returns a file with a service on each line from the second. Each has an address of its own.
func manyServices(n int, keys string) string {
	text := []byte("services:\n")
	for i := range n {
		text = fmt.Appendf(text, "- {name: s%d, addresses: 100.64.%d.%d, ports: 80, backends: 10.0.0.1, %s}\n", i, i>>8, i&255, keys)
	}
	return string(text)
}

func withPorts(count, step int) string {
	var ports []string
	for i := range count {
		ports = append(ports, fmt.Sprint(1+i*step))
	}
	return edit(with("engine: xdp"), `, "2001:db8::"`, "", "80, 8000-8099", strings.Join(ports, ", "))
}

const largestTable = "engine: xdp, table: adaptive, buckets: 1048576"

func TestWhatTheDriversCannotRunIsRefused(t *testing.T) {
	const large = "- {name: l%d, addresses: 192.0.2.%[1]d, ports: 80, backends: 10.0.0.1, " + largestTable + "}\n"
	mixed := manyServices(1000, "")
	for i := range 60 {
		mixed += fmt.Sprintf(large, i)
	}
	for name, r := range map[string]refusal{
		"port ranges on one VIP":  {withPorts(4200, 2), 5, "more than 4095 ports and ranges"},
		"adaptive tables":         {manyServices(64, largestTable), 65, "255 MiB of a BPF image"},
		"maglev tables count too": {mixed, 1061, "255 MiB of a BPF image"},
	} {
		t.Run(name, func(t *testing.T) {
			_, err := ParseServices("s.yaml", []byte(r.text))
			r.check(t, err)
		})
	}
}

func TestWhatTheDriversCanJustRunIsAccepted(t *testing.T) {
	for name, text := range map[string]string{
		"port ranges":      withPorts(4095, 2),
		"ports that touch": withPorts(4200, 1),
		"adaptive tables":  manyServices(63, largestTable),
	} {
		if _, err := ParseServices("s.yaml", []byte(text)); err != nil {
			t.Errorf("%s: %v", name, err)
		}
	}
}
