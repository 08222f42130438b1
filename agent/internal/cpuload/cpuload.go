// Package cpuload measures how busy the host's processors are.
package cpuload

import (
	"time"

	"github.com/prometheus/procfs"
)

// window is the time over which use is averaged.
const window = 15 * time.Second

// Meter averages CPU use over the last seconds. Its zero value is ready to use.
type Meter struct{ samples []sample }

type sample struct {
	at          time.Time
	busy, total float64
}

// Read returns the use from 0 to 1, or nil while there is too little to go by.
func (m *Meter) Read(now time.Time) *float64 {
	fs, err := procfs.NewDefaultFS()
	if err != nil {
		return nil
	}
	stat, err := fs.Stat()
	if err != nil {
		return nil
	}
	c := stat.CPUTotal
	busy := c.User + c.Nice + c.System + c.IRQ + c.SoftIRQ + c.Steal
	return m.add(sample{now, busy, busy + c.Idle + c.Iowait})
}

func (m *Meter) add(s sample) *float64 {
	m.samples = append(m.samples, s)
	for len(m.samples) > 2 && s.at.Sub(m.samples[1].at) >= window {
		m.samples = m.samples[1:]
	}
	first := m.samples[0]
	if s.at.Sub(first.at) < window/3 || s.total <= first.total {
		return nil
	}
	return new((s.busy - first.busy) / (s.total - first.total))
}
