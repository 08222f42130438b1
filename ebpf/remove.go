package ebpf

import "errors"

// Remove detaches, from every interface of the calling thread's network
// namespace, the programs that drivers with this StateDir attached.
func Remove(stateDir string) error { return errors.ErrUnsupported }
