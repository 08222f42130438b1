package ebpf

import (
	"slices"
	"strings"
	"testing"

	"fairlead/ebpf/internal/image"
	"fairlead/internal/lab/labtest"
)

// listedService has 100 backends, and one adaptive table of random columns.
func listedService(name string, buckets, columns int) Service {
	s, table := rigService(name), HolderTable{Table: Adaptive}
	for i := range columns {
		table.Columns = append(table.Columns, randomColumn(uint64(i), buckets, 100))
	}
	s.Backends, s.Holders = rigBackends(100), &Holders{Tables: []HolderTable{table}}
	return s
}

func TestTableOfHoldersStaysWithinItsSize(t *testing.T) {
	const buckets = 1 << 17
	size := func(s Service) int {
		plan, refused, err := planRedirector(rigState(s), nil)
		labtest.Must(t, append(refused, err)...)
		return len(plan.image(nil, 0))
	}
	empty := size(listedService("web", buckets, 0))
	for columns, most := range map[int]int{1: buckets, 2: 3 * buckets, 8: 19 * buckets, 16: 35 * buckets} {
		if got := size(listedService("web", buckets, columns)) - empty; got > most {
			t.Errorf("%d columns take %d bytes, want at most %d", columns, got, most)
		}
	}
}

func TestEqualTablesOfHoldersAreEncodedOnce(t *testing.T) {
	plan := func(s Service, old encodedTables) encodedTables {
		p, _, err := planRedirector(rigState(s), old)
		labtest.Must(t, err)
		return p.tables
	}
	first := plan(listedService("web", 256, 3), nil)
	// The table becomes the older one, behind another.
	s := listedService("web", 256, 2)
	s.Holders.Tables = append(s.Holders.Tables, listedService("web", 256, 3).Holders.Tables...)
	old, next := first["web"][0].rows, plan(s, first)["web"]
	if &next[1].rows.Pool[0] != &old.Pool[0] || next[0].rows.Width != 2 {
		t.Error("the unchanged table was encoded again, or the new one was not")
	}
}

func TestBadHoldersCostOnlyTheirServiceAndOnlyInARedirector(t *testing.T) {
	t.Parallel()
	r := newXDPRig(t, 1500)
	for want, spoil := range map[string]func(*Holders){
		"0 tables":           func(h *Holders) { h.Tables = nil },
		"4 tables":           func(h *Holders) { h.Tables = slices.Repeat(h.Tables, 4) },
		"18 columns":         func(h *Holders) { h.Tables[0].Columns = slices.Repeat(h.Tables[0].Columns, 9) },
		"differ in length":   func(h *Holders) { h.Tables[0].Columns[1] = nil },
		"not of the flow":    func(h *Holders) { h.Tables[0].Hash = HashQUIC },
		"a maglev table":     func(h *Holders) { h.Tables[0].Table = Maglev },
		"a power of two":     func(h *Holders) { h.Tables[0].Columns = [][]uint16{make([]uint16, 3)} },
		"2097152 buckets":    func(h *Holders) { h.Tables[0].Columns = [][]uint16{make([]uint16, 1<<21)} },
		"backend 100 of 100": func(h *Holders) { h.Tables[0].Columns[1][7] = 100 },
	} {
		bad := listedService("bad", 256, 2)
		bad.Ports = []PortRange{{80, 80}}
		spoil(bad.Holders)
		state := rigState(bad, rigService("web", rigA4))
		plan, refused, err := planRedirector(state, nil)
		labtest.Must(t, err)
		if len(refused) != 1 || !strings.Contains(refused[0].Error(), want) || len(plan.services) != 1 {
			t.Errorf("got %v, want one error with %q", refused, want)
		}
		r.apply(state)
	}
}

func TestRedirectorLeavesOutOnlyTheServiceWhoseHoldersOverfillIt(t *testing.T) {
	t.Parallel()
	rig := newBareRig(t, 1500)
	b := &hopBackend{Namespace: rig.host, cfg: RedirectorConfig{Interfaces: []string{"eth0"}}}
	b.restart(t)
	defer b.redirector.Close()

	// Encoding this much would take long, so the driver is given tables that are said to be these columns'.
	huge := listedService("huge", 1<<20, 1)
	huge.Ports = []PortRange{{80, 80}}
	b.redirector.tables = encodedTables{"huge": {{huge.Holders.Tables[0].Columns, image.Rows{Pool: make([]byte, image.MaxSize)}}}}
	want := rigState(huge, listedService("web", 256, 2))
	expectOnlyRefused(t, b.redirector.Apply(t.Context(), want), "huge")
	if _, runs := b.stats(t).Services["web"]; !runs {
		t.Error("the other service is not received")
	}

	huge.Holders.Tables[0] = want.Services[1].Holders.Tables[0]
	labtest.Must(t, b.redirector.Apply(t.Context(), want))
}
