package demo

import (
	"context"
	"slices"
	"strings"
	"time"

	"fairlead/internal/api"
	"fairlead/internal/lab"
	"fairlead/internal/site"
)

// stall is the wait for an answer after which a connection is shown as stalled.
const stall = time.Second

// Frame says who serves what. Its connections are the long-lived ones.
type Frame struct {
	Balancers []Balancer `json:"balancers"`
	Backends  []Backend  `json:"backends"`
	Stalled   int        `json:"stalled"`
	// Short counts the short connections so far.
	Short  int `json:"short"`
	Broken int `json:"broken"`
}

// Balancer is a balancer's part of a Frame.
type Balancer struct {
	Name   string      `json:"name"`
	Engine site.Engine `json:"engine"`
	// Routed says that the router sends it packets.
	Routed      bool `json:"routed"`
	Connections int  `json:"connections"`
}

// Backend is a backend's part of a Frame.
type Backend struct {
	Name    string `json:"name"`
	Drained bool   `json:"drained"`
	// Share is its fraction of new connections.
	Share       float64 `json:"share"`
	Connections int     `json:"connections"`
}

// frame reads only what no step changes, or what has a lock, so that it can run beside them.
func (d *demo) frame(ctx context.Context) (Frame, error) {
	status, err := d.Conductor.Status(ctx)
	if err != nil {
		return Frame{}, err
	}
	hops, err := d.Router.NextHops(lab.VIP4)
	if err != nil {
		return Frame{}, err
	}
	var report lab.Report
	if traffic := d.traffic.Load(); traffic != nil {
		report = traffic.Report()
	}
	frame := Frame{Short: report.Opened, Broken: report.Broken + report.Refused}
	for _, conn := range report.Conns {
		if conn.Waiting > stall {
			frame.Stalled++
		}
	}
	carried := d.byBalancer(report)
	for _, h := range d.balancers {
		frame.Balancers = append(frame.Balancers, Balancer{h.Name, engineIn(&status, h.Name), slices.Contains(hops, h), carried[h.Name]})
	}
	for _, svc := range status.Services {
		for _, b := range svc.Backends {
			frame.Backends = append(frame.Backends, Backend{b.Name, b.Weight == 0, b.Share, report.ByBackend[b.Name]})
		}
	}
	slices.SortFunc(frame.Backends, func(a, b Backend) int { return strings.Compare(a.Name, b.Name) })
	return frame, nil
}

// byBalancer counts the live connections by the balancer to which the router now sends them.
func (d *demo) byBalancer(report lab.Report) map[string]int {
	counts := map[string]int{}
	for _, conn := range report.Conns {
		if h, err := d.Router.Via(conn.Flow); err == nil && conn.Err == nil {
			counts[h.Name]++
		}
	}
	return counts
}

func engineIn(status *api.Status, balancer string) site.Engine {
	for _, agent := range status.Agents {
		if agent.Name == balancer && len(agent.Services) > 0 {
			return agent.Services[0].Engine
		}
	}
	return ""
}

func backendIn(status *api.Status, name string) api.BackendStatus {
	for _, svc := range status.Services {
		for _, b := range svc.Backends {
			if b.Name == name {
				return b
			}
		}
	}
	return api.BackendStatus{}
}
