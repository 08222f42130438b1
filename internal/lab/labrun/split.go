package main

import (
	"bytes"
	"fmt"
)

const (
	trailerPrefix = "\x1flabrun: exit status "
	// trailerFormat ends each package's part of the guest's output.
	trailerFormat = trailerPrefix + "%d\n"
)

// splitter cuts the guest's output at the trailers.
type splitter struct {
	done   func(output []byte, exit error)
	buffer []byte
}

func (s *splitter) Write(p []byte) (int, error) {
	for line := range bytes.Lines(p) {
		s.buffer = append(s.buffer, line...)
		if !bytes.HasSuffix(line, []byte("\n")) {
			break
		}
		// The trailer may have begun in an earlier write.
		start := bytes.LastIndexByte(s.buffer[:len(s.buffer)-1], '\n') + 1
		text, status, found := bytes.Cut(s.buffer[start:], []byte(trailerPrefix))
		if !found {
			continue
		}
		s.buffer = s.buffer[:start+len(text)]
		if string(status) == "0\n" {
			s.flush(nil)
		} else {
			s.flush(fmt.Errorf("exit status %s", bytes.TrimSpace(status)))
		}
	}
	return len(p), nil
}

// flush ends the current package's part.
func (s *splitter) flush(exit error) {
	s.done(s.buffer, exit)
	s.buffer = nil
}
