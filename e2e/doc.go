// Package e2e tests the fairlead program from outside, in whole sites made by package lab: a client, BIRD as the
// router, a conductor and agents, each in a network namespace of its own.
//
// A test reads like this:
//
//	func TestDrainBreaksNothing(t *testing.T) {
//		t.Parallel()
//		s := newSite(t, lab.Options{})
//		s.addBalancers("lb1", "lb2")
//		s.addBackends("a", "b")
//		s.start(lab.Service{Name: "web"}) // returns once the site serves
//		traffic := s.traffic(lab.Load{Busy: 10, Idle: 100})
//		s.run(0, "drain", "a") // wants exit status 0
//		s.ready()
//		s.must(traffic.Finish().Err())
//	}
//
// harness_test.go, helpers_test.go and stream_test.go have the helpers.
// Each ends the test when it fails, or when it has waited labtest.Patience in vain,
// and a failed test prints the site's status and the end of every log. With FAIRLEAD_LOGS=DIR it also copies the
// site's files, whole logs included, to DIR.
//
// A test that needs IPVS or FOU is named TestGuest..., starts with guest.Need(t), and uses the same helpers.
//
//	make test PKG=./e2e RUN=TestDrainBreaksNothing
package e2e
