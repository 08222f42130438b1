package ipvsengine

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"maps"
	"os"
	"path/filepath"

	"github.com/google/renameio/v2"
)

const stateFormat = 1

type stateFile struct {
	Format int `json:"format"`
	state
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
	if err := s.load(); err != nil && !errors.Is(err, fs.ErrNotExist) {
		s.stale = true
		logger.Warn("cannot read the list of IPVS tables; they will be recognised by their contents", "file", s.path, "error", err)
	}
	return s
}

func (s *store) load() error {
	data, err := os.ReadFile(s.path)
	if err != nil {
		return err
	}
	var file stateFile
	if err := json.Unmarshal(data, &file); err != nil {
		return err
	}
	if file.Format != stateFormat {
		return fmt.Errorf("format %d is not %d", file.Format, stateFormat)
	}
	s.state = file.state
	return nil
}

func (s *store) save(next state) {
	same := next.LastMark == s.state.LastMark && maps.Equal(next.Generations, s.state.Generations)
	s.state = next
	if s.path == "" || same && !s.stale {
		return
	}
	err := s.write()
	if err != nil && !s.stale {
		s.logger.Warn("cannot save the list of IPVS tables", "file", s.path, "error", err)
	}
	s.stale = err != nil
}

func (s *store) write() error {
	if len(s.state.Generations) == 0 {
		if err := os.Remove(s.path); !errors.Is(err, fs.ErrNotExist) {
			return err
		}
		return nil
	}
	data, err := json.Marshal(stateFile{stateFormat, s.state})
	if err != nil {
		return err
	}
	return renameio.WriteFile(s.path, data, 0o600)
}
