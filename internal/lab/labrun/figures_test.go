package main

import (
	"testing"

	"github.com/google/go-cmp/cmp"
)

func TestFiguresComeFromResultLinesOnly(t *testing.T) {
	got := parseFigures(`pkg: fairlead/ebpf
BenchmarkPacket/maglev-2   1000000000   20.5 ns/packet   2.5 x-floor   +Inf x-nothing
BenchmarkPacket is not a result
PASS
`)
	want := []figure{{"fairlead/ebpf", "BenchmarkPacket/maglev-2", map[string]float64{"ns/packet": 20.5, "x-floor": 2.5}}}
	if diff := cmp.Diff(want, got); diff != "" {
		t.Error(diff)
	}
}
