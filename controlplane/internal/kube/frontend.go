package kube

import (
	"cmp"
	"net/netip"
	"slices"
	"strconv"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"

	"fairlead/internal/site"
)

const (
	// defaultBuckets is less than a services file's, since a cluster may have thousands of Services. It is also the
	// least, as a Service may have nearly that many backends.
	defaultBuckets = 4096
	// bucketBudget is the size of all tables together beyond which none may grow.
	bucketBudget = 1 << 26
)

// template returns what a Service's TCP and UDP services have in common, less the backends. Where a setting is bad,
// the one in force stays. It reports false if the Service cannot be served safely.
func (p *planner) template(s *subject, addresses []netip.Addr) (site.Service, bool) {
	before := p.previousOf(s.name)
	svc := site.Service{DrainDeadline: s.drainDeadline(before.DrainDeadline)}
	f := &svc.Frontend
	f.Addresses, f.Hash, f.WhenDown = prefixes(addresses), site.HashFlow, site.Keep
	if s.Spec.SessionAffinity == corev1.ServiceAffinityClientIP {
		f.Hash = site.HashSource
	}
	f.UDP = cmp.Or(choice(s, annotationUDP, p.previous[serviceName(s.name, site.UDP)].UDP, site.Connected, site.Datagram), site.Connected)
	f.Table, f.Engine = p.chooseTable(s, &before.Frontend)
	if f.Encap = site.FOU; f.Table == site.Adaptive {
		f.Encap, f.Buckets = site.GUE, p.chooseBuckets(s, before.Buckets)
	}
	f.Stage, f.Canary = s.stage(&before.Frontend)
	p.shareStage(s, f)
	var ok bool
	f.Clients, ok = s.clients()
	return svc, ok
}

// chooseTable keeps the table that a Service has unless it asks for the other, since a change breaks connections.
func (p *planner) chooseTable(s *subject, before *site.Frontend) (site.Table, site.Engine) {
	engine := choice(s, annotationEngine, "", site.IPVS, site.XDP)
	table := choice(s, annotationTable, "", site.Maglev, site.Adaptive)
	if engine == site.IPVS && table == site.Adaptive {
		s.warn(reasonInvalid, `table "adaptive" needs engine "xdp"; IPVS can only run "maglev"`)
		engine, table = "", ""
	}
	noXDP := p.site.WithoutXDP > 0 && p.site.WithXDP == 0
	switch {
	case table != "":
	case engine == site.IPVS, noXDP && !p.site.Starting:
		table = site.Maglev
	case before.Table != "":
		table = before.Table
	case p.site.WithoutXDP > 0:
		table = site.Maglev
	default:
		table = site.Adaptive
	}
	switch {
	case engine != "":
		return table, engine
	case table == site.Maglev && before.Table == site.Maglev:
		return table, before.Engine
	case table == site.Maglev && noXDP:
		return table, site.IPVS
	}
	return table, site.XDP
}

func (p *planner) chooseBuckets(s *subject, before int) int {
	before = cmp.Or(before, defaultBuckets)
	text := s.annotation(annotationBuckets)
	n, err := strconv.Atoi(text)
	switch {
	case text == "":
	case err != nil || n < defaultBuckets || n > site.MaxBuckets || n&(n-1) != 0:
		s.warn(reasonInvalid, "annotation %s: %q is not a power of two from %d to %d", annotationBuckets, text, defaultBuckets, site.MaxBuckets)
	case n > before && p.buckets+n-before > bucketBudget:
		s.warn(reasonInvalid, "annotation %s: the site's tables would have more than %d buckets in all; ask for fewer", annotationBuckets, bucketBudget)
	default:
		p.buckets += max(0, n-before)
		return n
	}
	return before
}

func (s *subject) drainDeadline(before time.Duration) time.Duration {
	text := s.annotation(annotationDeadline)
	d, err := time.ParseDuration(text)
	if text != "" && (err != nil || d < time.Second) {
		s.warn(reasonInvalid, "annotation %s: %q is not a duration of a second or more, such as 90s or 2h", annotationDeadline, text)
		return before
	}
	return d
}

// stage does not announce a new Service whose stage is misspelt: another balancer may still have its address.
func (s *subject) stage(before *site.Frontend) (site.Stage, []string) {
	const bad site.Stage = "?"
	switch stage, canary := choice(s, annotationStage, bad, site.Standby, site.Canary, site.Live), items(s.annotation(annotationCanary)); {
	case stage == site.Canary && len(canary) > 0:
		return stage, canary
	case stage == site.Canary:
		s.warn(reasonInvalid, `stage "canary" needs the balancers that announce it; list them in the annotation %s`, annotationCanary)
	case stage != bad:
		return cmp.Or(stage, site.Live), nil
	}
	return cmp.Or(before.Stage, site.Standby), before.Canary
}

// shareStage gives a Service the stage of whatever had one of its addresses first, since routes are per address.
func (p *planner) shareStage(s *subject, f *site.Frontend) {
	for _, vip := range f.Addresses {
		first, found := p.staged[vip]
		for i := range p.outside.Services {
			if filed := &p.outside.Services[i]; slices.ContainsFunc(filed.Addresses, vip.Overlaps) {
				first, found = *filed, true
			}
		}
		if stage := cmp.Or(first.Stage, site.Live); found && (stage != f.Stage || !slices.Equal(first.Canary, f.Canary)) {
			s.warn(reasonClash, "it shares %v with %s, and so has that one's stage, %s; give both the same", vip.Addr(), first.Name, stage)
			f.Stage, f.Canary = stage, first.Canary
		}
	}
	for _, vip := range f.Addresses {
		if _, found := p.staged[vip]; !found {
			p.staged[vip] = site.Frontend{Name: s.name, Stage: f.Stage, Canary: f.Canary}
		}
	}
}

// clients returns the ranges that can be read, and false if there are ranges but none can.
func (s *subject) clients() (clients []netip.Prefix, ok bool) {
	written := s.Spec.LoadBalancerSourceRanges
	if len(written) == 0 {
		written = items(s.Annotations[corev1.AnnotationLoadBalancerSourceRangesKey])
	}
	for _, text := range written {
		if p, err := netip.ParsePrefix(strings.TrimSpace(text)); err != nil || p.Addr().Is4In6() {
			s.warn(reasonInvalid, "source range %q is not a plain prefix such as 192.0.2.0/24, and admits nobody", text)
		} else {
			clients = append(clients, p.Masked())
		}
	}
	slices.SortFunc(clients, netip.Prefix.Compare)
	return slices.Compact(clients), len(clients) > 0 || len(written) == 0
}
