package backend

import (
	"math"
	"testing"
	"time"
)

func TestUseIsAveragedOverTheWindow(t *testing.T) {
	var m CPUMeter
	var busy float64
	for second := range 61 {
		if second > 30 {
			busy += 0.8
		}
		got := m.add(cpuSample{time.Unix(int64(second), 0), busy, float64(second)})
		if want, known := map[int]float64{30: 0, 36: 0.32, 60: 0.8}[second]; known && math.Abs(*got-want) > 1e-9 {
			t.Errorf("at %d s the use is %v, want %v", second, *got, want)
		}
		if second == 1 && got != nil {
			t.Errorf("one second gives a use of %v", *got)
		}
	}
}

func TestTheKernelsCountersAreRead(t *testing.T) {
	m := CPUMeter{samples: []cpuSample{{}}}
	if got := m.Read(time.Now()); got == nil || *got <= 0 || *got > 1 {
		t.Errorf("the use since boot is %v", got)
	}
}
