package ipvs

import (
	"net/netip"
	"testing"

	"fairlead/internal/site"
	"fairlead/internal/snapshot"
	"fairlead/internal/table"
)

func TestAnAliasThatAnotherServiceNeedsMovesOnlyToTheirCommonStandIn(t *testing.T) {
	at := func(name byte) netip.Addr { return netip.AddrFrom4([4]byte{10, 0, 0, name}) }
	service := func(name, backends string) snapshot.Service {
		s := snapshot.Service{Frontend: site.Frontend{Name: name, Engine: site.IPVS, Protocol: site.TCP}, Holding: snapshot.Holding{ListsSince: 1, Direct: true}}
		for _, b := range []byte(backends) {
			s.Backends = append(s.Backends, snapshot.Backend{Address: at(b), Alias: at(b), Weight: 1, Agent: snapshot.AgentHeard})
			s.Current = append(s.Current, table.Member{Alias: at(b), Weight: 1})
		}
		return s
	}
	for _, c := range []struct {
		other string
		out   map[string][]uint16
		want  netip.Addr
	}{
		{"ab", map[string][]uint16{"web": {0}}, at('b')},
		{"ac", map[string][]uint16{"web": {0}}, netip.Addr{}},
		{"ac", map[string][]uint16{"web": {0}, "other": {0}}, at('b')},
		{"ab", nil, netip.Addr{}},
	} {
		if got := standIns([]snapshot.Service{service("web", "ab"), service("other", c.other)}, c.out)[at('a')]; got != c.want {
			t.Errorf("%+v: a's alias leads to %v", c, got)
		}
	}
}
