//go:build !amd64

package ipvs

import (
	"errors"
	"fmt"
	"runtime"
)

func openKernel() (kernel, error) {
	return nil, fmt.Errorf("%w: IPVS is not in builds for %s, where libipvs does not compile; use XDP",
		errors.ErrUnsupported, runtime.GOARCH)
}
