package sysctl

import (
	"os"
	"testing"

	"fairlead/internal/lab/labtest"
)

func TestOriginalValuesOfEarlierReleasesAreKept(t *testing.T) {
	labtest.EachStoredState(t, func(t *testing.T, dir string) {
		for _, owner := range []string{"ipvs", "localvip"} {
			k := New(dir, owner)
			stored, err := os.ReadFile(k.file)
			labtest.Must(t, err, k.load(), k.save())
			written, err := os.ReadFile(k.file)
			labtest.Must(t, err)
			labtest.Keeps(t, stored, written)
		}
	})
}
