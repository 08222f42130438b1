package table

import (
	"bytes"
	"encoding/json"
	"net/netip"
	"os"
	"slices"
	"testing"

	"fairlead/internal/site"
)

// recording is a line of testdata/maglev-kernel.jsonl: choices that a real kernel's mh scheduler made.
type recording struct {
	Name     string
	Hash     site.Hash
	Backends [][2]json.RawMessage // address, weight
	Flows    [][3]json.RawMessage // client address, client port, backend
}

func decode[T any](t *testing.T, data []byte) T {
	t.Helper()
	var v T
	if err := json.Unmarshal(data, &v); err != nil {
		t.Fatal(err)
	}
	return v
}

func TestMaglevMatchesRecordedKernelChoices(t *testing.T) {
	data, err := os.ReadFile("testdata/maglev-kernel.jsonl")
	if err != nil {
		t.Fatal(err)
	}
	flows := 0
	for line := range bytes.Lines(data) {
		r := decode[recording](t, line)
		var addresses []netip.Addr
		for _, b := range r.Backends {
			addresses = append(addresses, decode[netip.Addr](t, b[0]))
		}
		aliases := Aliases(addresses)
		var members []Member
		for i, b := range r.Backends {
			members = append(members, Member{Alias: aliases[addresses[i]], Weight: decode[uint32](t, b[1])})
		}
		list := Normalize(members)
		column := Build(list)
		for _, f := range r.Flows {
			client := netip.AddrPortFrom(decode[netip.Addr](t, f[0]), decode[uint16](t, f[1]))
			got, want := list[column[Slot(client, r.Hash)]].Alias, aliases[decode[netip.Addr](t, f[2])]
			if got != want {
				t.Fatalf("%s: %v goes to %v; the kernel chose %v", r.Name, client, got, want)
			}
			flows++
		}
	}
	if flows != 2400 {
		t.Errorf("compared %d flows, want 2400", flows)
	}
}

func TestNormalize(t *testing.T) {
	for name, c := range map[string]struct{ in, want []uint32 }{
		"empty":                  {},
		"zero is left out":       {[]uint32{0, 3, 0}, []uint32{1}},
		"common factor":          {[]uint32{100, 25, 50}, []uint32{4, 1, 2}},
		"largest over 63":        {[]uint32{100, 93, 1}, []uint32{50, 47, 1}},
		"no overflow":            {[]uint32{1<<32 - 1, 2}, []uint32{32, 1}},
		"sum over 1,024":         {append(slices.Repeat([]uint32{60}, 17), 7), append(slices.Repeat([]uint32{30}, 17), 4)},
		"stops when all are one": {append(slices.Repeat([]uint32{1}, 2000), 3), slices.Repeat([]uint32{1}, 2001)},
	} {
		var members []Member
		alias := netip.MustParseAddr("240.0.0.1")
		for _, w := range c.in {
			members = append(members, Member{alias, w})
			alias = alias.Next()
		}
		slices.Reverse(members)
		var got []uint32
		for _, m := range Normalize(members) {
			got = append(got, m.Weight)
		}
		if !slices.Equal(got, c.want) {
			t.Errorf("%s: got %v, want %v", name, got, c.want)
		}
	}
}

func TestTakenAliasGoesToTheNextFreeOne(t *testing.T) {
	want := map[string]string{
		"10.0.0.1":        "250.0.0.1",
		"10.0.0.2":        "250.0.0.2",
		"26.0.0.1":        "250.0.0.3",
		"198.51.100.11":   "246.51.100.11",
		"223.255.255.255": "240.0.0.0",
	}
	var backends []netip.Addr
	for b := range want {
		backends = append(backends, netip.MustParseAddr(b), netip.MustParseAddr(b))
	}
	aliases := Aliases(backends)
	if len(aliases) != len(want) {
		t.Errorf("%d backends have an alias, want %d", len(aliases), len(want))
	}
	for backend, alias := range aliases {
		if alias.String() != want[backend.String()] {
			t.Errorf("%v has alias %v, want %v", backend, alias, want[backend.String()])
		}
		if fold(Alias6(alias)) != fold(alias) {
			t.Errorf("%v and %v fold differently", alias, Alias6(alias))
		}
	}
}
