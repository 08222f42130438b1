package ipvs

import (
	"encoding/json"
	"log/slog"
	"os"
	"testing"

	"fairlead/internal/lab/labtest"
)

// stateIn returns the state that a file holds, with or without an envelope.
func stateIn(t *testing.T, path string) []byte {
	data, err := os.ReadFile(path)
	var envelope struct{ Body json.RawMessage }
	labtest.Must(t, err, json.Unmarshal(data, &envelope))
	if envelope.Body != nil {
		return envelope.Body
	}
	return data
}

func TestGenerationsOfEarlierReleasesAreKept(t *testing.T) {
	labtest.EachStoredState(t, func(t *testing.T, dir string) {
		log := slog.New(slog.NewTextHandler(t.Output(), nil))
		s := openStore(dir, log)
		stored := stateIn(t, s.path)
		s.stale = true
		s.save(s.state)

		reopened, err := json.Marshal(openStore(dir, log).state)
		labtest.Must(t, err)
		labtest.Keeps(t, stored, reopened)
		written, err := os.ReadFile(s.path)
		labtest.Must(t, err)
		_, err = stateFormat.Decode(written)
		labtest.Must(t, err)
	})
}
