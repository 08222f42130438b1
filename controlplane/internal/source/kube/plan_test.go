package kube

import (
	"fmt"
	"net/netip"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"

	"fairlead/controlplane/internal/source"
	"fairlead/internal/config"
	"fairlead/internal/site"
)

func TestAServiceBecomesOneServiceForEachProtocol(t *testing.T) {
	w := newWorld(t)
	svc := w.add("dns", "udp=datagram", "drain-deadline=90s", "buckets=8192")
	svc.Spec.SessionAffinity = corev1.ServiceAffinityClientIP
	svc.Spec.LoadBalancerSourceRanges = []string{" 203.0.113.9/24", "2001:db8::/32", "203.0.113.0/24"}
	svc.Spec.Ports = []corev1.ServicePort{{Protocol: "TCP", Port: 853}, {Protocol: "UDP", Port: 53}, {Protocol: "TCP", Port: 53}, {Protocol: "SCTP", Port: 9}}
	w.expect("dns InvalidSetting: its SCTP ports")
	tcp, udp := w.service("dns"), w.service("dns:udp")
	w.is("[192.0.2.1/32] tcp [53 853]  source [203.0.113.0/24 2001:db8::/32]", tcp.Addresses, tcp.Protocol, tcp.Ports, tcp.UDP, tcp.Hash, tcp.Clients)
	w.is("[192.0.2.1/32] udp [53] datagram", udp.Addresses, udp.Protocol, udp.Ports, udp.UDP)
	w.is("xdp adaptive gue 8192 live 1m30s 10256", tcp.Engine, tcp.Table, tcp.Encap, tcp.Buckets, tcp.Stage, tcp.DrainDeadline, tcp.Health.Port)
}

func TestTheDefaultTableFollowsTheBalancersButNeverChangesUnderConnections(t *testing.T) {
	w := newWorld(t)
	shape := func(name string) string {
		svc := w.service(name)
		return fmt.Sprint(svc.Table, "/", svc.Engine, "/", svc.Encap)
	}
	w.site = Site{WithXDP: 2}
	w.add("a")
	w.add("ipvs", "engine=ipvs")
	w.expect()
	w.site.WithoutXDP = 1
	w.add("b")
	w.expect()
	w.is("adaptive/xdp/gue maglev/ipvs/fou maglev/xdp/fou", shape("a"), shape("ipvs"), shape("b"))

	w.site = Site{WithoutXDP: 1, Starting: true}
	w.expect()
	w.is("adaptive/xdp/gue", shape("a"))
	w.site.Starting = false
	w.expect()
	w.is("maglev/ipvs/fou", shape("a"))

	w.site = Site{WithXDP: 1}
	w.services[2].Annotations[annotationTable] = "Adaptive"
	w.expect()
	w.is("maglev/ipvs/fou adaptive/xdp/gue", shape("a"), shape("b"))
}

func TestABadSettingLeavesTheOneInForce(t *testing.T) {
	for annotation, bad := range map[string]string{
		"engine": "ipvs", "table": "ring", "buckets": "5000", "stage": "stanby", "canary": "", "udp": "x", "drain-deadline": "soon",
		"addresses": "192.0.2.300", "tabel": "maglev",
	} {
		t.Run(annotation, func(t *testing.T) {
			w := newWorld(t)
			svc := w.add("web", "table=adaptive", "buckets=8192", "stage=canary", "canary=lb1, lb2", "udp=datagram", "drain-deadline=1m", "addresses=192.0.2.3")
			svc.Spec.Ports[0].Protocol = corev1.ProtocolUDP
			w.add("other")
			w.expect()
			before := fmt.Sprint(w.service("web:udp").Frontend, w.service("web:udp").DrainDeadline)
			svc.Annotations[prefix+annotation] = bad
			w.expect("web InvalidSetting")
			w.is(before, w.service("web:udp").Frontend, w.service("web:udp").DrainDeadline)
		})
	}
}

func TestANewServiceWithABadSettingIsNotExposed(t *testing.T) {
	w := newWorld(t)
	w.add("stage", "stage=stanby")
	w.add("ranges").Spec.LoadBalancerSourceRanges = []string{"010.0.0.0/8"}
	address := w.add("address", "addresses=example.com")
	w.expect("stage InvalidSetting", "ranges InvalidSetting", "address InvalidSetting")
	w.is("standby 1 []", w.service("stage").Stage, len(w.served), shown(address))
}

func TestAServiceIsToldWhatTheSiteLeavesOutOfIt(t *testing.T) {
	w := newWorld(t)
	w.add("a", "buckets=1048576")
	w.expect()
	whole := source.Site{Config: &config.Conductor{}, File: &site.Spec{}, LeftOut: map[string]string{"ns/a": "too many buckets"}}
	w.site = relevant(whole, time.Now())
	w.expect("a NotForwarded: too many buckets")
}

func TestAnAddressMovesForAnEditOfItsServiceButNotOfItsPool(t *testing.T) {
	w := newWorld(t)
	svc := w.add("web", "pool=main")
	w.expect()
	w.cfg.Pools[0].Name, w.cfg.Pools[1].Name = "spare", "main"
	w.expect()
	w.is("[192.0.2.1]", shown(svc))

	svc.Annotations[annotationPool] = "later"
	w.expect(`web AddressRefused: there is no pool "later"`)
	w.is("[192.0.2.1]", shown(svc))
	w.cfg.Pools[1].Name = "later"
	w.expect()
	w.is("[192.0.2.101] [192.0.2.101/32]", shown(svc), w.service("web").Addresses)
}

func TestOfTwoThatShareTheEditedOneMoves(t *testing.T) {
	for name, edit := range map[string]func(*corev1.Service){
		"port": func(svc *corev1.Service) { svc.Spec.Ports[0].Port = 443 },
		"key":  func(svc *corev1.Service) { delete(svc.Annotations, annotationShare) },
	} {
		t.Run(name, func(t *testing.T) {
			w := newWorld(t)
			older, younger := w.add("older", "share=k"), w.add("younger", "share=k", "stage=standby")
			younger.Spec.Ports[0].Port = 443
			w.expect("younger Clash: it shares 192.0.2.1 with ns/older")
			w.is("[192.0.2.1] [192.0.2.1] live", shown(older), shown(younger), w.service("younger").Stage)
			edit(older)
			w.expect()
			w.is("[192.0.2.2] [192.0.2.1] standby", shown(older), shown(younger), w.service("younger").Stage)
		})
	}
}

func TestAnAddressShownTwiceStaysWhereItIsServed(t *testing.T) {
	w := newWorld(t)
	older, younger := w.add("older"), w.add("younger")
	w.expect()
	older.Status.LoadBalancer = younger.Status.LoadBalancer
	w.expect()
	w.is("[192.0.2.1] [192.0.2.2]", shown(older), shown(younger))
}

func TestClashesWithTheServicesFileAffectNothingElse(t *testing.T) {
	w := newWorld(t)
	web := w.add("web")
	web.Spec.Ports = append(web.Spec.Ports, corev1.ServicePort{Protocol: "TCP", Port: 443})
	w.add("named")
	w.add("local").Spec.ExternalTrafficPolicy = corev1.ServiceExternalTrafficPolicyLocal
	w.expect()

	filed := site.Service{Frontend: site.Frontend{Name: "ns/named", Protocol: site.TCP, Ports: []site.PortRange{{First: 1, Last: 99}}}}
	filed.Addresses = []netip.Prefix{netip.MustParsePrefix("192.0.2.0/31")}
	w.site.File = []site.Service{filed}
	w.expect(`web Clash: service "ns/named" of the services file has tcp port 80`, "named Clash: the services file has a service named")
	w.is("[443] [192.0.2.1] 2", w.service("web").Ports, shown(web), len(w.served))

	w.site.File[0].Backends = []site.Backend{{Name: "n2", Address: netip.MustParseAddr("10.9.9.9")}, {Name: "db", Address: w.nodes[2].addresses[0]}}
	w.expect("web NodeUnusable: node n2 is left out: it is 10.0.0.2 here and 10.9.9.9 elsewhere", "named NodeUnusable")
	w.is("[n1=1] [n1=1]", w.weights("web"), w.weights("local"))

	w.site.File[0].Backends[0].Address = netip.MustParseAddr("192.0.2.3")
	w.settle()
	w.is("1 Clash", len(w.served), w.services[2].Status.Conditions[0].Reason)
}

func TestABalancersFailureBecomesAnEvent(t *testing.T) {
	w := newWorld(t)
	w.add("web")
	w.add("other")
	w.site.Failures = map[string]string{"ns/web": "balancer lb1 does not forward it"}
	w.expect("web NotForwarded: balancer lb1")
}
