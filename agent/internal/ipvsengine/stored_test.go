package ipvsengine

import (
	"log/slog"
	"os"
	"testing"

	"fairlead/internal/lab/labtest"
)

func TestGenerationsOfEarlierReleasesAreKept(t *testing.T) {
	labtest.EachStoredState(t, func(t *testing.T, dir string) {
		s := openStore(dir, slog.New(slog.NewTextHandler(t.Output(), nil)))
		stored, err := os.ReadFile(s.path)
		labtest.Must(t, err, s.write())
		written, err := os.ReadFile(s.path)
		labtest.Must(t, err)
		labtest.Keeps(t, stored, written)
	})
}
