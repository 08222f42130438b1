// Package guest runs host-built commands under a Debian kernel in QEMU, for
// what the running kernel may lack: IPVS, FOU, VLANs, bonds.
//
// The guest has no network card. It sees the host's files, read-only beneath a
// layer in memory that takes its writes, so a command finds the same programs,
// environment and working directory as on the host, and changes none of them.
// Modules load on demand.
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

// marker is set in the environment of every command in the guest.
const marker = "FAIRLEAD_GUEST"

// Inside reports whether this process runs in the guest.
func Inside() bool { return os.Getenv(marker) != "" }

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
