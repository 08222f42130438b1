// Package dataplane turns services into the desired state of the drivers of each role, and applies it in a safe order.
package dataplane

import (
	"errors"
	"net/netip"

	"fairlead/ebpf"
	"fairlead/internal/site"
	"fairlead/internal/snapshot"
)

// Desired is what a host should forward. It is not changed once applied: a role that is given the same pointer
// again takes any work that it finds to do for drift.
type Desired struct {
	Tunnel   site.Tunnel
	Key      site.Key
	Probers  []netip.Addr
	Filter   []site.Rule
	Services []snapshot.Service
}

// decapsulatedMark is the bit in a packet's mark by which the redirector tells IPVS on the same host to leave it alone.
const decapsulatedMark = 0x0080_0000

// Outcome is what became of a service on a balancer.
type Outcome struct {
	// Engine forwards the service, or would but for Err.
	Engine site.Engine
	// Err says why the service is not forwarded.
	Err error
	// Note says why Engine is not the one that the service names.
	Note string
}

// failures is the result of applying services to an engine.
type failures struct {
	byService map[string]error
	// all is set when the engine as a whole failed.
	all error
	// lost says that after such a failure the engine no longer forwards what it did.
	lost bool
}

func (f failures) of(service string) error {
	if err := f.byService[service]; err != nil {
		return err
	}
	return f.all
}

// splitFailures sorts the parts of an error of the ebpf drivers by the service that they concern.
func splitFailures(err error) failures {
	f := failures{byService: map[string]error{}}
	var walk func(error)
	walk = func(err error) {
		var service *ebpf.ServiceError
		if joined, ok := err.(interface{ Unwrap() []error }); ok {
			for _, part := range joined.Unwrap() {
				walk(part)
			}
		} else if errors.As(err, &service) {
			f.byService[service.Service] = service.Err
		} else {
			f.all = errors.Join(f.all, err)
		}
	}
	walk(err)
	return f
}
