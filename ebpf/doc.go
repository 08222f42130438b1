// Package ebpf drives Fairlead's two kernel programs: the [Balancer], which
// encapsulates packets for VIPs in XDP, and the [Redirector], which decapsulates
// them in TC on a backend.
//
// Both work alike. A constructor attaches nothing, and binds the driver to the
// calling thread's network namespace. Apply loads a program together with
// complete, frozen tables and swaps it for the running one in a single step, so
// no packet sees a partial table. Programs are held by the interface, not by the
// process or a BPF file system: they forward on after Close or a crash, until
// the next driver replaces them or [Remove] is called.
package ebpf
