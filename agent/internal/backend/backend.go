// Package backend is the agent's job on a backend. It receives tunnel packets, and measures what the conductor needs to
// know: in which buckets the host holds connections, and how busy it is.
package backend

import (
	"context"
	"errors"
	"net/netip"
	"slices"

	"fairlead/agent/internal/bpfstate"
	"fairlead/agent/internal/engine"
	"fairlead/ebpf"
	"fairlead/internal/host/localvip"
	"fairlead/internal/site"
	"fairlead/internal/snapshot"
)

// Receiver takes the tunnel packets of the services that list this host. It is not safe for concurrent use.
type Receiver struct {
	redirector *ebpf.Redirector
	vips       *localvip.Keeper
	translator bpfstate.Translator

	// applied is nil unless the last Apply succeeded.
	applied  *engine.Desired
	vipDrift uint64
}

// NewReceiver returns the receiver of the backend with this name. It changes nothing in the kernel.
func NewReceiver(name string, config ebpf.RedirectorConfig) (*Receiver, error) {
	redirector, err := ebpf.NewRedirector(config)
	if err != nil {
		return nil, err
	}
	vips, err := localvip.New(localvip.Backend, config.StateDir)
	if err != nil {
		return nil, errors.Join(err, redirector.Close())
	}
	return &Receiver{redirector: redirector, vips: vips, translator: bpfstate.Translator{Backend: name}}, nil
}

// Serves reports whether a service lists the backend with this name.
func Serves(svc *snapshot.Service, name string) bool {
	return slices.ContainsFunc(svc.Backends, func(b snapshot.Backend) bool { return b.Name == name })
}

// Apply makes the host take the packets of its services among want.
func (r *Receiver) Apply(ctx context.Context, want *engine.Desired) engine.Failures {
	state := r.translator.State(want)
	var vips []netip.Prefix
	for i := range want.Services {
		svc := &want.Services[i]
		if !Serves(svc, r.translator.Backend) {
			continue
		}
		vips = append(vips, svc.Addresses...)
		// GUE names the second hop, so the table is of use only with FOU, which IPVS sends for any maglev service.
		if len(svc.Previous) > 0 || (svc.Slots != nil && svc.Encap == site.FOU) {
			state.Services = append(state.Services, r.translator.ServiceWithTable(svc))
		} else {
			state.Services = append(state.Services, bpfstate.Service(svc))
		}
	}
	writes := r.vips.Writes()
	// VIPs first: a decapsulated packet for an address that is not local would be routed back to a balancer.
	failed := bpfstate.Failures(errors.Join(r.vips.Apply(ctx, vips), r.redirector.Apply(ctx, state)))
	if want == r.applied && r.vips.Writes() > writes {
		r.vipDrift++
	}
	r.applied = want
	if failed.All != nil {
		r.applied = nil
	}
	return failed
}

// Counters returns what the redirector has counted.
func (r *Receiver) Counters() engine.Counters {
	c := engine.NewCounters()
	bpfstate.Count(&c, r.redirector.Stats)
	c.Writes["localvip"], c.Drift["localvip"] = r.vips.Writes(), r.vipDrift
	return c
}

// Close releases the drivers and leaves them receiving.
func (r *Receiver) Close() error { return errors.Join(r.redirector.Close(), r.vips.Close()) }
