package decide

import (
	"bytes"
	"encoding/json"
	"fmt"
	"maps"
	"net/netip"
	"slices"

	"fairlead/internal/config"
	"fairlead/internal/site"
	"fairlead/internal/snapshot"
)

// Losses says why going from one services file to another looks like an accident, such as the wrong file or half of one.
func Losses(old, next *config.Services) (refusals []string) {
	names, removed := byName(next), 0
	for i := range old.Services {
		svc := &old.Services[i]
		if names[svc.Name] == nil && !slices.ContainsFunc(next.Services, func(n config.Service) bool { return samePackets(&n.Frontend, &svc.Frontend) }) {
			removed++
		}
	}
	if 2*removed > len(old.Services) {
		return []string{fmt.Sprintf("it removes most of the site: %d of %d services", removed, len(old.Services))}
	}
	if before, after := countBackends(old), countBackends(next); 2*after < before {
		return []string{fmt.Sprintf("it removes most of the site: %d backends are left of %d", after, before)}
	}
	return nil
}

func countBackends(cfg *config.Services) int {
	addresses := map[netip.Addr]bool{}
	for i := range cfg.Services {
		for _, b := range cfg.Services[i].Backends {
			addresses[b.Address] = true
		}
	}
	return len(addresses)
}

// LastCapacity lists the services in which a drain would leave no healthy backend to take new connections.
func LastCapacity(s *snapshot.Snapshot, d *site.Drain) (services []string) {
	for i := range s.Services {
		svc := &s.Services[i]
		var taken, left bool
		for _, b := range svc.Backends {
			if b.Weight > 0 && !b.Down {
				covered := d.Covers(b.Name, site.Backend, svc.Name)
				taken, left = taken || covered, left || !covered
			}
		}
		if taken && !left {
			services = append(services, svc.Name)
		}
	}
	return services
}

// changedKeys names the settings other than backends in which two services differ.
func changedKeys(old, cfg *config.Service) (changes []string) {
	before, after := settings(old), settings(cfg)
	all := maps.Clone(before)
	maps.Copy(all, after)
	for _, key := range slices.Sorted(maps.Keys(all)) {
		if !bytes.Equal(before[key], after[key]) {
			changes = append(changes, "set "+key)
		}
	}
	return changes
}

func settings(cfg *config.Service) map[string]json.RawMessage {
	bare, keys := *cfg, map[string]json.RawMessage{}
	bare.Backends = nil
	// Neither fails, since a service is stored this way.
	data, _ := json.Marshal(&bare)
	_ = json.Unmarshal(data, &keys)
	return keys
}
