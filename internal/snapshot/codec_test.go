package snapshot

import (
	"errors"
	"net/netip"
	"slices"
	"strings"
	"testing"

	"fairlead/internal/envelope"
	"fairlead/internal/site"
	"fairlead/internal/table"
)

func example() *Snapshot {
	backends := []Backend{
		{Name: "a", Address: netip.MustParseAddr("10.0.0.1"), Alias: netip.MustParseAddr("250.0.0.1"), Weight: 1},
		{Name: "b", Address: netip.MustParseAddr("10.0.0.2"), Alias: netip.MustParseAddr("250.0.0.2")},
	}
	frontend := func(name string, kind site.Table, buckets int, port uint16) site.Frontend {
		return site.Frontend{
			Name: name, Addresses: []netip.Prefix{netip.MustParsePrefix("192.0.2.10/32")}, Protocol: site.TCP,
			Ports: []site.PortRange{{First: port, Last: port}}, Table: kind, Buckets: buckets, Hash: site.HashFlow,
		}
	}
	return &Snapshot{ID: ID{7, "test"}, Key: site.Key{1}, Services: []Service{
		{
			Frontend: frontend("api", site.Maglev, 0, 443), Backends: backends,
			Current: []table.Member{{Alias: backends[0].Alias, Weight: 1}}, Previous: []table.Member{{Alias: backends[1].Alias, Weight: 1}},
		},
		{
			Frontend: frontend("web", site.Adaptive, 2, 80), Backends: backends,
			Slots: &Slots{Current: []uint16{0, 0}, Previous: []uint16{1, 1}, Changed: []uint64{0, 7}},
		},
	}}
}

func encode(tb testing.TB, s *Snapshot) []byte {
	tb.Helper()
	data, err := s.Encode()
	if err != nil {
		tb.Fatal(err)
	}
	return data
}

func flowTo(port uint16) site.Flow {
	return site.Flow{Client: netip.MustParseAddrPort("203.0.113.7:40000"), VIP: netip.AddrPortFrom(netip.MustParseAddr("192.0.2.10"), port), Protocol: site.TCP}
}

func TestBothSlotsSurviveEncoding(t *testing.T) {
	s, err := Decode(encode(t, example()))
	if err != nil {
		t.Fatal(err)
	}
	if !s.Service("web").Slots.Equal(example().Services[1].Slots) || s.Key != example().Key {
		t.Errorf("the table or the key has changed: %+v", s.Service("web").Slots)
	}
	for _, port := range []uint16{80, 443} {
		if d, err := NewFinder(s).Find(flowTo(port)); err != nil || d.Current != "a" || d.Previous != "b" {
			t.Errorf("port %d: %+v, %v", port, d, err)
		}
	}
}

func TestInconsistentSnapshotIsDamaged(t *testing.T) {
	for want, edit := range map[string]func(*Snapshot){
		"out of order":     func(s *Snapshot) { slices.Reverse(s.Services) },
		"wrong kind":       func(s *Snapshot) { s.Services[1].Slots = nil },
		"of 4 buckets":     func(s *Snapshot) { s.Services[1].Buckets = 4 },
		"does not have":    func(s *Snapshot) { s.Services[1].Slots.Previous[0] = 2 },
		"names 250.0.0.2,": func(s *Snapshot) { s.Services[0].Backends = s.Services[0].Backends[:1] },
	} {
		s := example()
		edit(s)
		if _, err := Decode(encode(t, s)); !errors.Is(err, envelope.ErrDamaged) || !strings.Contains(err.Error(), want) {
			t.Errorf("error %v, want %q", err, want)
		}
	}
}

// The fuzzer is given the body, since it would never get past the checksum.
func FuzzDecode(f *testing.F) {
	_, body, _ := strings.Cut(string(encode(f, example())), `"body":`)
	f.Add(strings.TrimSuffix(body, "}\n"))
	f.Fuzz(func(t *testing.T, body string) {
		s, err := Decode([]byte(`{"kind":"snapshot","format":1,"checksum":"` + envelope.Checksum([]byte(body)) + `","body":` + body + "}"))
		if err != nil {
			return
		}
		for i := range s.Services {
			s.Services[i].Columns()
		}
		_, _ = NewFinder(s).Find(flowTo(80))
		if _, err := Decode(encode(t, s)); err != nil {
			t.Errorf("what was decoded cannot be read back: %v", err)
		}
	})
}
