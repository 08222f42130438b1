package backend

import (
	"time"

	"github.com/prometheus/procfs"
)

// cpuWindow is the time over which use is averaged.
const cpuWindow = 15 * time.Second

// CPUMeter averages CPU use over the last seconds. Its zero value is ready to use.
type CPUMeter struct{ samples []cpuSample }

type cpuSample struct {
	at          time.Time
	busy, total float64
}

// Read returns the use from 0 to 1, or nil while there is too little to go by.
func (m *CPUMeter) Read(now time.Time) *float64 {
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
	return m.add(cpuSample{now, busy, busy + c.Idle + c.Iowait})
}

func (m *CPUMeter) add(s cpuSample) *float64 {
	m.samples = append(m.samples, s)
	for len(m.samples) > 2 && s.at.Sub(m.samples[1].at) >= cpuWindow {
		m.samples = m.samples[1:]
	}
	first := m.samples[0]
	if s.at.Sub(first.at) < cpuWindow/3 || s.total <= first.total {
		return nil
	}
	return new((s.busy - first.busy) / (s.total - first.total))
}
