package doctor

import (
	"os/exec"
	"strings"
	"testing"

	"fairlead/internal/lab/guest"
	"fairlead/internal/lab/labtest"
	"fairlead/internal/lab/qemu"
)

// The guest's card has one queue, so the whole of doctor would not ask for its hash.
func TestGuestRemedyMakesACardHashByPortInFull(t *testing.T) {
	guest.Need(t)
	host := labtest.Namespace(t)
	labtest.Must(t, exec.Command(labtest.NeedTool(t, "modprobe"), "-a", "vmxnet3", "virtio_net").Run(), qemu.OffloadCards(host, "lro0", "eth0", 1500))
	judgeAfter := func(command string) Finding {
		t.Helper()
		f := healthy(t)
		_, err := host.Run(t.Context(), "sh", "-ec", command)
		labtest.Must(t, err, host.Do(func() error {
			f.network.devices = []deviceFacts{{name: "eth0", unhashed: unhashedUDP("eth0")}}
			return nil
		}))
		return judgeSpread(f)[0]
	}
	before := judgeAfter("ethtool -N eth0 rx-flow-hash udp4 sd")
	if before.Level != Warning {
		t.Fatalf("with a hash of addresses alone: %+v", before)
	}
	if after := judgeAfter(strings.Split(before.Remedy, "`")[1]); after.Level != OK {
		t.Errorf("after the remedy %q: %+v", before.Remedy, after)
	}
}
