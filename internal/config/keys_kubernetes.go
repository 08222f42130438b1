package config

import (
	"errors"
	"math"
	"regexp"
	"slices"
	"strings"

	"go4.org/netipx"

	"fairlead/internal/site"
)

// Kubernetes says which cluster a conductor serves, and how.
type Kubernetes struct {
	// Kubeconfig is empty for the cluster that the conductor runs in.
	Kubeconfig string
	// Namespace holds the conductors' Lease and state. Empty stands for the pod's own; with Kubeconfig, for none.
	Namespace string
	Class     string
	Adopt     bool
	Pools     []Pool
	// NodesPerService is the size of the subset of nodes that serves a Service of policy Cluster.
	NodesPerService uint16
	// ProxyHealthPort is where the nodes' service proxy answers /healthz, or 0.
	ProxyHealthPort uint16
}

// KeepsState reports whether the conductor's state is in the cluster.
func (k *Kubernetes) KeepsState() bool { return k.Kubeconfig == "" || k.Namespace != "" }

// Pool is a set of addresses for Services. No two pools overlap.
type Pool struct {
	Name       string
	Addresses  []netipx.IPRange
	Namespaces []string
	OnRequest  bool
}

// NodeSelector maps labels to the values that they may have. A node must match every entry.
type NodeSelector map[string][]string

// Matches reports whether a node with these labels is selected.
func (s NodeSelector) Matches(labels map[string]string) bool {
	for label, allowed := range s {
		if value, has := labels[label]; !has || !slices.Contains(allowed, value) {
			return false
		}
	}
	return true
}

var kubernetesKind = object[Kubernetes]{
	keys: []key[Kubernetes]{
		field("pools", poolsKind, func(k *Kubernetes) *[]Pool { return &k.Pools },
			"the addresses that Services get").must(),
		field("kubeconfig", kubeconfigKind, func(k *Kubernetes) *string { return &k.Kubeconfig },
			"the way to the cluster; by default the pod's service account"),
		field("namespace", namespaceKind, func(k *Kubernetes) *string { return &k.Namespace },
			"the namespace for the conductors' Lease and state"),
		field("class", nameKind, func(k *Kubernetes) *string { return &k.Class },
			"the loadBalancerClass of the Services to serve").or("fairlead"),
		field("adopt", boolKind, func(k *Kubernetes) *bool { return &k.Adopt },
			"whether Services that name no class are served too").or("false"),
		field("nodes_per_service", integer[uint16](1, site.MaglevBuckets), func(k *Kubernetes) *uint16 { return &k.NodesPerService },
			"how many nodes serve a Service of policy Cluster").or("32"),
		field("proxy_health_port", integer[uint16](0, math.MaxUint16), func(k *Kubernetes) *uint16 { return &k.ProxyHealthPort },
			"the port of kube-proxy's /healthz; 0 for none").or("10256"),
	},
}.kind()

var kubeconfigKind = refine(pathKind, func(d *decoder, name string, at *node, path string) (string, bool) {
	_, ok := d.readNamed(name, at.line, path, MaxFileSize)
	return path, ok
})

var namespaceName = regexp.MustCompile(`^[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?$`)

var namespaceKind = scalar(textShape, func(text string) (string, error) {
	if !namespaceName.MatchString(text) {
		return "", errors.New("is not a namespace's name, which has up to 63 lower-case letters, digits and inner dashes")
	}
	return text, nil
})

var poolKind = object[Pool]{
	noun: "pool",
	keys: []key[Pool]{
		field("name", nameKind, func(p *Pool) *string { return &p.Name }, "the pool's name").must(),
		field("addresses", some("address", scalar(textShape, parseRange)), func(p *Pool) *[]netipx.IPRange { return &p.Addresses },
			"the pool's addresses, prefixes or ranges").must(),
		field("namespaces", distinct(some("namespace", namespaceKind)), func(p *Pool) *[]string { return &p.Namespaces },
			"the only namespaces that may use the pool"),
		field("on_request", boolKind, func(p *Pool) *bool { return &p.OnRequest },
			"whether only Services that name the pool, or an address in it, use it").or("false"),
	},
}.kind()

var poolsKind = refine(some("pool", poolKind), func(d *decoder, _ string, at *node, pools []Pool) ([]Pool, bool) {
	for i, p := range pools {
		for j, earlier := range pools[:i] {
			if earlier.Name == p.Name {
				d.errorf(at.item(i).line, "the name %q is taken by the pool on line %d; rename one", p.Name, at.item(j).line)
			}
			for _, r := range p.Addresses {
				if slices.ContainsFunc(earlier.Addresses, r.Overlaps) {
					d.errorf(at.item(i).line, "pool %q: %v overlaps pool %q (line %d); put each address in one pool", p.Name, r, earlier.Name, at.item(j).line)
				}
			}
		}
	}
	return pools, true
})

// parseRange reads an address, a prefix, or two addresses with a dash between them.
func parseRange(text string) (netipx.IPRange, error) {
	from, to, isRange := strings.Cut(dashes.Replace(text), "-")
	first, err := parsePrefix(strings.TrimSpace(from))
	if err != nil {
		return netipx.IPRange{}, err
	}
	r := netipx.RangeOfPrefix(first)
	if isRange {
		last, err := parsePrefix(strings.TrimSpace(to))
		if r = netipx.IPRangeFrom(first.Addr(), last.Addr()); err != nil || !first.IsSingleIP() || !last.IsSingleIP() || !r.IsValid() {
			return r, errors.New("is not a range; write two whole addresses of one family, the lower first, such as 192.0.2.100-192.0.2.110")
		}
	}
	for _, prefix := range r.Prefixes() {
		if err := site.CheckRoutable(prefix); err != nil {
			return r, err
		}
	}
	return r, nil
}

var nodeSelectorKind = convert(named("label", some("value", anyTextKind)), func(labels map[string][]string) NodeSelector { return labels })
