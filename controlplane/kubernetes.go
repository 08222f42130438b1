package controlplane

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"reflect"
	"slices"
	"strings"
	"sync"
	"time"

	"fairlead/controlplane/internal/kube"
	"fairlead/controlplane/internal/store"
	"fairlead/internal/config"
	"fairlead/internal/site"
	"fairlead/internal/snapshot"
)

const (
	kubernetesSource = "kubernetes"
	// rollCallTime is how long a conductor with no past gives agents to report, before it takes a node for one without.
	rollCallTime = 10 * time.Second
)

// kubernetes returns the source of a cluster's services, and the store for a site without Consul.
func kubernetes(cfg *config.Conductor, log *slog.Logger) (store.Store, source, error) {
	var s store.Store = store.NewDirectory(cfg.State, log)
	if cfg.Kubernetes == nil {
		return s, forgetCluster, nil
	}
	client, err := kube.NewClient(cfg.Kubernetes, log)
	if err != nil {
		return nil, nil, err
	}
	if cfg.Kubernetes.KeepsState() {
		s = kube.NewStore(client, strings.Join([]string{hostname(), cfg.State, advertised(cfg)}, " "), kube.LeaseTime, log)
	}
	return s, func(ctx context.Context, c *conductor) { followCluster(ctx, c, client) }, nil
}

func kubernetesReloadable(running, next *config.Kubernetes) error {
	if (running == nil) != (next == nil) || running != nil && (running.Kubeconfig != next.Kubeconfig || running.Namespace != next.Namespace) {
		return errors.New("adding or removing kubernetes, or a change of its kubeconfig or namespace, needs a restart")
	}
	return nil
}

func followCluster(ctx context.Context, c *conductor, client *kube.Client) {
	controller := kube.NewController(client, c.log)
	c.mu.Lock()
	c.labels = controller.Labels
	c.mu.Unlock()
	var running sync.WaitGroup
	defer running.Wait()
	running.Go(func() { controller.Run(ctx, clusterConductor{c}) })
	for {
		select {
		case <-ctx.Done():
			return
		case <-time.After(2 * time.Second):
			c.noteProblem("Kubernetes is not followed, and its services stay as they were", controller.Err())
		}
	}
}

// forgetCluster removes the services of a cluster that the conductor file no longer names.
func forgetCluster(ctx context.Context, c *conductor) {
	if len(c.current().state.Contributions[kubernetesSource].Services) > 0 {
		c.noteProblem("the services from Kubernetes are not removed", c.contribute(ctx, kubernetesSource, store.Contribution{}))
	}
}

// recoverCluster takes a cluster's services from an adopted snapshot. Otherwise they would be withdrawn, and lose their
// tables, until the cluster had been read.
func recoverCluster(d *draft, cfg *config.Conductor, adopted *snapshot.Snapshot) {
	if cfg.Kubernetes == nil {
		return
	}
	var recovered store.Contribution
	for _, svc := range adopted.Services {
		filed := slices.ContainsFunc(d.Config.Services, func(filed site.Service) bool { return filed.Name == svc.Name })
		if filed || !strings.Contains(svc.Name, "/") {
			continue
		}
		service := site.Service{Frontend: svc.Frontend}
		for _, b := range svc.Backends {
			if b.Weight > 0 {
				service.Backends = append(service.Backends, site.Backend{Name: b.Name, Address: b.Address, Weight: b.Weight})
			}
		}
		recovered.Services = append(recovered.Services, service)
	}
	d.contribute(kubernetesSource, recovered)
}

// clusterConductor implements kube.Conductor.
type clusterConductor struct{ *conductor }

func (c clusterConductor) Deliver(ctx context.Context, served, next []site.Service) error {
	return c.update(ctx, func(d *draft) error {
		if !reflect.DeepEqual(d.Contributions[kubernetesSource].Services, served) {
			return errors.New("the conductor has adopted others meanwhile")
		}
		d.contribute(kubernetesSource, store.Contribution{Services: next})
		return nil
	})
}

func (c clusterConductor) Site() kube.Site {
	c.mu.Lock()
	defer c.mu.Unlock()
	now, state := time.Now(), &c.view.state
	s := kube.Site{
		Config: c.cfg.Kubernetes, File: state.Config.Services, Served: state.Contributions[kubernetesSource].Services,
		Starting: c.inherited > 0 && now.Sub(c.started) < c.roster.timeout,
		Backends: map[string]bool{}, Failures: map[string]string{},
	}
	for _, name := range slices.Sorted(maps.Keys(c.roster.members)) {
		m := c.roster.members[name]
		live := !c.roster.silent(m, now)
		if m.is(site.RoleBackend) && (c.inherited > 0 || now.Sub(c.started) > rollCallTime) {
			s.Backends[name] = live
		}
		switch {
		case !live || len(m.report.Engines) == 0:
			continue
		case slices.Contains(m.report.Engines, site.XDP):
			s.WithXDP++
		default:
			s.WithoutXDP++
		}
		for _, svc := range m.report.Services {
			if svc.Error != "" && s.Failures[svc.Name] == "" {
				s.Failures[svc.Name] = fmt.Sprintf("balancer %s does not forward it: %s", name, svc.Error)
			}
		}
	}
	return s
}
