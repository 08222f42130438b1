package ipvs

import (
	"encoding/json"
	"log/slog"
	"maps"
	"path/filepath"

	"fairlead/internal/envelope"
	"fairlead/internal/statefile"
)

var stateFormat = envelope.Format[state]{Kind: "IPVS generations", Version: 2}

// decodeState also reads format 1, which had no envelope around the state.
func decodeState(data []byte) (*state, error) {
	var bare state
	if json.Unmarshal(data, &bare) == nil && bare.Generations != nil {
		return &bare, nil
	}
	return stateFormat.Decode(data)
}

// store keeps the state across restarts. Generations can be recognised without it, so its failures stop nothing.
type store struct {
	path   string // empty for none
	logger *slog.Logger
	state  state
	// stale is set while the file may differ from state.
	stale bool
}

func openStore(dir string, logger *slog.Logger) *store {
	s := &store{logger: logger}
	if dir == "" {
		return s
	}
	s.path = filepath.Join(dir, "ipvs-generations.json")
	stored, err := statefile.Read(s.path, decodeState, logger)
	if err != nil {
		s.stale = true
		logger.Warn("cannot read the list of IPVS tables; they will be recognised by their contents", "error", err)
	} else if stored != nil {
		s.state = *stored
	}
	return s
}

func (s *store) save(next state) {
	same := next.LastMark == s.state.LastMark && maps.Equal(next.Generations, s.state.Generations)
	s.state = next
	if s.path == "" || same && !s.stale {
		return
	}
	var err error
	if len(next.Generations) == 0 {
		err = statefile.Remove(s.path)
	} else {
		err = statefile.Save(s.path, stateFormat, &next)
	}
	if err != nil && !s.stale {
		s.logger.Warn("cannot save the list of IPVS tables", "file", s.path, "error", err)
	}
	s.stale = err != nil
}
