package kube

import (
	"maps"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	"k8s.io/utils/ptr"

	"fairlead/internal/config"
	"fairlead/internal/table"
)

// pods counts a Service's endpoints by node. Those on no node count under "".
type pods map[string]uint32

// countPods counts the ready endpoints in a union of slices, and those that are terminating but still serve.
func countPods(list []*discoveryv1.EndpointSlice) (ready, terminating pods) {
	count := func(want func(discoveryv1.EndpointConditions) bool) pods {
		// A pod is in a slice of each family, and for a moment in two of one.
		type place struct {
			node   string
			family discoveryv1.AddressType
		}
		seen, byFamily, result := map[[2]string]bool{}, map[place]uint32{}, pods{}
		for _, slice := range list {
			for _, e := range slice.Endpoints {
				if slice.AddressType == discoveryv1.AddressTypeFQDN || len(e.Addresses) == 0 || !want(e.Conditions) {
					continue
				}
				at := place{ptr.Deref(e.NodeName, ""), slice.AddressType}
				if id := [2]string{at.node, e.Addresses[0]}; !seen[id] {
					seen[id] = true
					byFamily[at]++
					result[at.node] = max(result[at.node], byFamily[at])
				}
			}
		}
		return result
	}
	ready = count(func(c discoveryv1.EndpointConditions) bool { return ptr.Deref(c.Ready, true) })
	terminating = count(func(c discoveryv1.EndpointConditions) bool {
		return ptr.Deref(c.Serving, true) && ptr.Deref(c.Terminating, false)
	})
	return ready, terminating
}

// chooseBackends returns a Service's backends and their check. The conductor drains a node that is left out.
func (p *planner) chooseBackends(s *subject) ([]config.Backend, *config.Health) {
	ready, terminating := countPods(p.slices[s.name])
	if len(ready)+len(terminating) == 0 {
		s.warn(reasonNoEndpoints, "the Service has no ready endpoint; check its selector and its pods")
	}
	if s.Spec.ExternalTrafficPolicy != corev1.ServiceExternalTrafficPolicyLocal {
		backends := p.fleet.subset(s.name)
		// A node without an address yet is no fault of anybody's.
		p.warnOfFlaws(s, slices.DeleteFunc(slices.Collect(maps.Keys(p.fleet.flaws)), func(name string) bool { return p.fleet.flaws[name] == noAddress }))
		if len(backends) == 0 {
			s.warn(reasonNoNodes, "no node can take traffic: each is unusable, or has the label %s", corev1.LabelNodeExcludeBalancers)
		}
		return backends, httpCheck(p.cfg.ProxyHealthPort)
	}

	p.warnOfFlaws(s, slices.Collect(maps.Keys(ready)))
	if backends := p.fleet.hosting(ready); len(backends) > 0 {
		check := httpCheck(uint16(s.Spec.HealthCheckNodePort))
		if check != nil {
			check.LameDuck = true
		}
		return backends, check
	}
	// As kube-proxy does, fall back on pods that are on their way out. Their nodes fail the Service's own check.
	backends := p.fleet.hosting(terminating)
	if len(backends) == 0 && len(ready)+len(terminating) > 0 {
		s.warn(reasonNoNodes, "no node with an endpoint can take traffic: each is unknown, unusable, or has the label %s", corev1.LabelNodeExcludeBalancers)
	}
	return backends, httpCheck(p.cfg.ProxyHealthPort)
}

func (p *planner) warnOfFlaws(s *subject, nodes []string) {
	const most = 3
	var flaws []string
	slices.Sort(nodes)
	for _, name := range nodes {
		if flaw := p.fleet.flaws[name]; flaw != "" && len(flaws) < most {
			flaws = append(flaws, "node "+name+" is left out: "+flaw)
		}
	}
	if flaws != nil {
		s.warn(reasonNodeUnusable, "%s", strings.Join(flaws, "; "))
	}
}

// hosting returns the nodes that have pods, weighted by their number.
func (f *fleet) hosting(counts pods) (backends []config.Backend) {
	var nodes []*node
	for name := range counts {
		if n := f.usable[name]; n != nil {
			nodes = append(nodes, n)
		}
	}
	for _, n := range prefer(nodes, func(n *node) bool { return f.equipped[n.name] }) {
		backends = append(backends, n.backend(counts[n.name]))
	}
	sortBackends(backends)
	return backends[:min(len(backends), table.MaglevSize)]
}

// httpCheck returns the check of one of kube-proxy's ports, or none for port 0.
func httpCheck(port uint16) *config.Health {
	if port == 0 {
		return nil
	}
	return &config.Health{Probe: config.ProbeHTTP, Port: port, Path: "/healthz", Interval: 2 * time.Second, Timeout: 2 * time.Second, Rise: 1, Fall: 3}
}
