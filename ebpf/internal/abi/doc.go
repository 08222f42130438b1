// Package abi holds the compiled programs, and the records and limits that they share with Go. All of it is generated
// from ebpf/bpf. Those of bpf/image.h are generated with the balancer, and serve the redirector too.
package abi
