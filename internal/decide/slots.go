package decide

import (
	"slices"

	"fairlead/internal/site"
	"fairlead/internal/snapshot"
)

// TwoSlots says why a service's buckets have only one holder, which balancers name, where lists would serve it better.
// It is empty if nothing is in the way.
func (in *Inputs) TwoSlots(svc *snapshot.Service) string {
	older := slices.Clone(in.OlderBalancers)
	var v4, v6 bool
	for _, b := range svc.Backends {
		if in.Redirectors[b.Name].Older {
			older = append(older, b.Name)
		}
		v4, v6 = v4 || b.Address.Is4(), v6 || b.Address.Is6()
	}
	switch {
	case !hasFlows(&svc.Frontend) || len(in.stockBackends(svc)) == len(svc.Backends):
	case svc.Hash == site.HashSession:
		return "only balancers can find the bucket of a session"
	case svc.Encap == site.GUE && v4 && v6:
		return "its backends are of both families, and only balancers can leave room for the longer header"
	case older != nil:
		slices.Sort(older)
		return "the agents of " + summarize(slices.Compact(older)) + " are too old to follow lists of holders"
	}
	return ""
}

// chooseSlots moves a service between two slots and lists of holders. Redirectors take lists up before balancers stop
// naming the holder, and give them up after balancers name it again.
func (s *step) chooseSlots() {
	svc := &s.svc
	wanted := s.secondHop() && s.in.TwoSlots(svc) == ""
	switch {
	case !s.secondHop():
		svc.Holding = snapshot.Holding{}
	case wanted && svc.ListsSince == 0 && !s.in.Incomplete:
		svc.ListsSince, svc.LearnUntil, svc.Direct = s.sequence, s.now, s.old == nil
	case wanted:
		svc.Direct = svc.ListsSince > 0 && (svc.Direct || s.settled(svc.ListsSince))
	case svc.Direct:
		svc.ListsSince, svc.Direct = s.sequence, false
	case s.settled(svc.ListsSince) && svc.Lists == nil && svc.Other == nil && svc.Strays == nil:
		svc.Holding = snapshot.Holding{}
	}
	for i := range svc.Backends {
		switch b, e := &svc.Backends[i], &s.evidence[i]; {
		case svc.ListsSince == 0 || !e.agent:
		case e.Silent && !s.in.Isolated, b.Down && (e.Quiet || s.in.reach(b) >= unreached):
			b.Agent = snapshot.AgentUnheard
		default:
			b.Agent = snapshot.AgentHeard
		}
	}
}
