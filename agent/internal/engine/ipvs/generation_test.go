package ipvs

import (
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"strings"
	"testing"
	"time"

	"fairlead/internal/site"
	"fairlead/internal/snapshot"
	"fairlead/iptables"
	"fairlead/ipvs"
)

// web is an IPv4 service with the backends a, b and c.
func web() snapshot.Service {
	backends := imaginary(3)
	backends[0].Name, backends[1].Name, backends[2].Name = "a", "b", "c"
	s := service("web", site.TCP, backends...)
	s.Addresses = s.Addresses[:1]
	return s
}

// live returns s's table as the kernel has it under the nth mark, with counters for its first destinations.
func live(n uint32, s snapshot.Service, counters ...ipvs.Counters) ipvs.ServiceStats {
	stats := ipvs.ServiceStats{Service: wantedTable(&s, iptables.IPv4), Counters: map[netip.Addr]ipvs.Counters{}}
	stats.Mark = ipvs.FirstMark + n
	for i, c := range counters {
		stats.Counters[stats.Destinations[i].Address] = c
	}
	return stats
}

// owning returns a state in which web has the marks up to the nth, and uses that one.
func owning(n uint32) state {
	s := state{LastMark: ipvs.FirstMark + n, Generations: map[uint32]generation{}}
	for i := range n + 1 {
		s.Generations[ipvs.FirstMark+i] = generation{Service: "web", Active: i == n}
	}
	return s
}

func TestPlanGenerations(t *testing.T) {
	all, drained := web(), edited(web(), "a", drain)
	reweighted := edited(all, "a", func(b *snapshot.Backend) { b.Weight = 2 })
	altered := live(0, all)
	altered.Altered = true
	for _, test := range []struct {
		name    string
		want    snapshot.Service
		live    []ipvs.ServiceStats
		before  state
		held    bool
		mark    uint32
		rebuilt bool
	}{
		{name: "first", want: all, rebuilt: true},
		{name: "same", want: all, live: []ipvs.ServiceStats{live(0, all)}, before: owning(0)},
		{name: "fewer members", want: drained, live: []ipvs.ServiceStats{live(0, all)}, before: owning(0), mark: 1, rebuilt: true},
		{name: "other weights", want: reweighted, live: []ipvs.ServiceStats{live(0, all)}, before: owning(0), mark: 1, rebuilt: true},
		{name: "back again", want: all, live: []ipvs.ServiceStats{live(0, all), live(1, drained)}, before: owning(1)},
		{name: "file lost", want: drained, live: []ipvs.ServiceStats{live(0, all), live(1, drained)}, mark: 1},
		{name: "deleted by hand", want: all, before: owning(0), mark: 1, rebuilt: true},
		{name: "altered by hand", want: all, live: []ipvs.ServiceStats{altered}, before: owning(0), mark: 1, rebuilt: true},
		{name: "held", want: drained, live: []ipvs.ServiceStats{live(0, all)}, before: owning(0), held: true},
	} {
		held := map[string]error{}
		if test.held {
			held["web"] = errors.New("no tunnel")
		}
		plan := planGenerations([]snapshot.Service{test.want}, held, test.live, test.before)
		mark := plan.marks[serviceFamily{"web", iptables.IPv4}]
		if mark != ipvs.FirstMark+test.mark || (len(plan.build) == 1) != test.rebuilt || !plan.state.Generations[mark].Active {
			t.Errorf("%s: %+v, want mark %d, rebuilt %t", test.name, plan, test.mark, test.rebuilt)
		}
	}
}

func TestMarksWrapAndRunOut(t *testing.T) {
	taken := map[uint32]bool{ipvs.FirstMark: true}
	if got := freeMark(ipvs.LastMark, taken); got != ipvs.FirstMark+1 {
		t.Errorf("after the last mark comes %#x", got)
	}
	for mark := ipvs.FirstMark; mark <= ipvs.LastMark; mark++ {
		taken[mark] = true
	}
	if got := freeMark(0, taken); got != 0 {
		t.Errorf("%#x is free", got)
	}
}

func TestRetire(t *testing.T) {
	all, drained := web(), edited(web(), "a", drain)
	done := edited(drained, "a", func(b *snapshot.Backend) { b.Drain.Done = true })
	downButCurrent := edited(drained, "b", fail)
	downButCurrent.Current = drained.Current
	open, closed := ipvs.Counters{Active: 1}, ipvs.Counters{Inactive: 1}
	for _, test := range []struct {
		name string
		now  snapshot.Service
		old  []ipvs.Counters
		want string
	}{
		{"open entries", drained, []ipvs.Counters{open}, "abc bc"},
		{"closing entries", drained, []ipvs.Counters{closed}, "abc bc"},
		{"no entries", drained, nil, "bc"},
		{"handed over", handedOver(drained), []ipvs.Counters{open}, "bc"},
		{"drain done", done, []ipvs.Counters{open, open}, "bc bc"},
		{"only the gone have entries", done, []ipvs.Counters{open}, "bc"},
		{"down", edited(drained, "b", fail), []ipvs.Counters{open}, "ac c"},
		{"down but current", downButCurrent, []ipvs.Counters{open}, "abc bc"},
		{"service removed", snapshot.Service{}, []ipvs.Counters{open}, ""},
	} {
		keep, changed := retire([]snapshot.Service{test.now}, []ipvs.ServiceStats{live(0, all, test.old...), live(1, drained)}, owning(1))
		var tables []string
		for _, s := range keep {
			var members string
			for _, d := range s.Destinations {
				members += all.Backends[slices.IndexFunc(all.Backends, func(b snapshot.Backend) bool { return b.Alias == d.Address })].Name
			}
			tables = append(tables, members)
		}
		if got := strings.Join(tables, " "); got != test.want || changed != (got != "abc bc") {
			t.Errorf("%s: keeps %q, changed %t; want %q", test.name, got, changed, test.want)
		}
	}
}

func TestLedger(t *testing.T) {
	s, start := web(), time.Now()
	var l ledger
	for _, step := range []struct {
		name        string
		second      int
		generations []ipvs.Counters // a's, by mark
		want        Counters
	}{
		{"open", 0, []ipvs.Counters{{Packets: 10, Active: 2, Inactive: 50}}, Counters{Packets: 10, Connections: 2}},
		{"two generations", 1, []ipvs.Counters{{Packets: 10, Active: 2, Inactive: 50}, {Packets: 5, Active: 1}}, Counters{Packets: 15, Connections: 3}},
		{"idle but open", 100, []ipvs.Counters{{Packets: 10, Active: 2, Inactive: 50}}, Counters{Packets: 15, Connections: 2}},
		{"just closed", 101, []ipvs.Counters{{Packets: 10, Inactive: 52}}, Counters{Packets: 15, Connections: 1}},
		{"half closed and busy", 120, []ipvs.Counters{{Packets: 20, Inactive: 52}}, Counters{Packets: 25, Connections: 1}},
		{"silent", 130, []ipvs.Counters{{Packets: 20, Inactive: 52}}, Counters{Packets: 25}},
		{"zeroed by hand", 131, []ipvs.Counters{{Packets: 1}}, Counters{Packets: 26}},
	} {
		var kernel []ipvs.ServiceStats
		for n, c := range step.generations {
			kernel = append(kernel, live(uint32(n), s, c))
		}
		l = l.next([]snapshot.Service{s}, kernel, owning(1), start.Add(time.Duration(step.second)*time.Second))
		if got := l.services["web"]; got.Backends[s.Backends[0].Address] != step.want || got.Counters != step.want {
			t.Errorf("%s: %+v, want %+v", step.name, got, step.want)
		}
	}
	flows := reading{Counters: ipvs.Counters{Inactive: 7}}
	for mode, want := range map[site.UDPMode]uint64{site.Connected: 7, site.Datagram: 0} {
		if got := flows.connections(&site.Frontend{Protocol: site.UDP, UDP: mode}, start); got != want {
			t.Errorf("UDP %s: %d connections, want %d", mode, got, want)
		}
	}
}

func TestRefuse(t *testing.T) {
	host := Config{Interfaces: []string{"eth0"}, Sources: []netip.Addr{netip.MustParseAddr("198.51.100.2")}}
	foreign := []ipvs.Foreign{{Mark: 7}, {Address: netip.MustParseAddrPort("192.0.2.99:80"), Protocol: "tcp"}}
	edits := map[string]func(*snapshot.Service){
		"<nil>":                  func(*snapshot.Service) {},
		`needs engine "xdp"`:     func(s *snapshot.Service) { s.Encap = site.GUE },
		"tcp 192.0.2.99:80":      func(s *snapshot.Service) { s.Addresses[0] = netip.MustParsePrefix("192.0.2.0/24") },
		"would cut the host off": func(s *snapshot.Service) { s.Addresses[0] = netip.MustParsePrefix("198.51.100.0/24") },
		"in the table twice":     func(s *snapshot.Service) { s.Current = append(s.Current, s.Current[0]) },
	}
	for _, want := range slices.Sorted(maps.Keys(edits)) {
		s := web()
		edits[want](&s)
		if err := refuse(&s, foreign, host); !strings.Contains(fmt.Sprint(err), want) {
			t.Errorf("error %v, want %q", err, want)
		}
	}
}
