// Package guest tells whether this process runs in the guest kernel that package qemu boots.
//
// A test that needs the guest is named TestGuest... (a benchmark,
// BenchmarkGuest...) and starts with guest.Need(t). To run some:
//
//	make guest-test PKG=./ipvs RUN=TestGuestFoo [KERNEL=6.12]
//
// To run anything else:
//
//	make guest-run CMD='ipvsadm -Ln'
package guest

import "os"

// Marker is set in the environment of every command in the guest.
const Marker = "FAIRLEAD_GUEST"

// TestModules are the modules to load before tests. The tunnel modules add a
// device to every namespace, which must not happen in the middle of a test.
var TestModules = []string{"ip_vs", "ip_vs_mh", "fou", "fou6", "ipip", "sit", "ip6_tunnel", "veth"}

// Inside reports whether this process runs in the guest.
func Inside() bool { return os.Getenv(Marker) != "" }

// Skipper is the part of testing.TB that Need uses, so that programs can
// import this package without linking the testing package.
type Skipper interface {
	Helper()
	Name() string
	Skipf(format string, args ...any)
}

// Need skips the test unless it runs in the guest.
func Need(t Skipper) {
	t.Helper()
	if !Inside() {
		t.Skipf("needs the guest kernel (IPVS, FOU): run `make test`, or `make guest-test RUN=%s`", t.Name())
	}
}
