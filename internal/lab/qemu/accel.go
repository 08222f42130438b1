package qemu

import (
	"context"
	"fmt"
	"io"
	"os"
	"regexp"
	"strconv"
	"time"

	"github.com/google/renameio/v2"
	"golang.org/x/sys/unix"
)

// Accelerator is how QEMU runs the guest's code.
type Accelerator string

// The accelerators: the processor's own virtualisation, and emulation.
const (
	KVM Accelerator = "kvm"
	TCG Accelerator = "tcg"
)

// probeTimeout is several times what a boot takes where KVM works.
const probeTimeout = 10 * time.Second

// Accelerator returns $FAIRLEAD_ACCEL if that is set, else KVM if it can boot
// this kernel. KVM may create a machine and then never run it, so only a
// boot tells; the answer is kept beside the kernel.
func (k *Kernel) Accelerator(ctx context.Context) (Accelerator, error) {
	switch chosen := Accelerator(os.Getenv("FAIRLEAD_ACCEL")); chosen {
	case KVM, TCG:
		return chosen, nil
	case "":
	default:
		return "", fmt.Errorf("FAIRLEAD_ACCEL is %q: set it to kvm or tcg, or unset it", chosen)
	}
	if !kvmOffered() {
		return TCG, nil
	}

	memo := k.path("accelerator")
	if known, _ := os.ReadFile(memo); Accelerator(known) == KVM || Accelerator(known) == TCG {
		return Accelerator(known), nil
	}
	accel := KVM
	if status, err := k.run(ctx, Command{Args: []string{"true"}, Output: io.Discard}, KVM, probeTimeout); err != nil || status != 0 {
		accel = TCG
	}
	if ctx.Err() != nil {
		return "", ctx.Err()
	}
	return accel, renameio.WriteFile(memo, []byte(accel), 0o644)
}

var virtualisationFlag = regexp.MustCompile(`\b(vmx|svm)\b`)

// kvmOffered looks at the processor too, because some hosts have a /dev/kvm
// without its help, which runs only kernels built for that.
func kvmOffered() bool {
	cpus, err := os.ReadFile("/proc/cpuinfo")
	return err == nil && virtualisationFlag.Match(cpus) && unix.Access("/dev/kvm", unix.R_OK|unix.W_OK) == nil
}

var bogomips = regexp.MustCompile(`(?m)^bogomips\s*: ([\d.]+)$`)

// clockOption tells an emulated kernel the rate of its time-stamp counter, which is the host's. Left to calibrate on a
// busy machine, it can be off several times over, and every time-out with it. On x86 the rate is half the BogoMIPS.
func clockOption(cpuinfo string) string {
	match := bogomips.FindStringSubmatch(cpuinfo)
	if match == nil {
		return ""
	}
	rate, err := strconv.ParseFloat(match[1], 64)
	if err != nil {
		return ""
	}
	return fmt.Sprintf(" tsc_early_khz=%.0f", rate*1000/2)
}
