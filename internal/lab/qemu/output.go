package qemu

import (
	"bufio"
	"bytes"
	"crypto/rand"
	"fmt"
	"io"
)

// markers frame the command's output. The status travels behind the output on
// the same port, so once it has arrived nothing is still on its way.
type markers struct {
	started, finished string
}

// newMarkers returns markers that no output contains. The first byte is rare
// in text and does not recur within a marker.
func newMarkers() markers {
	nonce := "\x1e" + rand.Text()
	return markers{started: nonce + "<", finished: nonce + ">"}
}

// relay copies the command's output to w and returns its exit status.
func (m markers) relay(w io.Writer, port io.Reader, onStart func()) (int, error) {
	r := bufio.NewReader(port)
	if err := copyUntil(io.Discard, r, m.started); err != nil {
		return 0, err
	}
	onStart()
	if err := copyUntil(w, r, m.finished); err != nil {
		return 0, err
	}
	var status int
	_, err := fmt.Fscanf(r, "%d\n", &status)
	return status, err
}

// copyUntil copies up to marker, and consumes that. It holds back only what
// may be the marker's beginning, so a line without an end shows at once.
func copyUntil(w io.Writer, r *bufio.Reader, marker string) error {
	for {
		if _, err := r.Peek(1); err != nil {
			return err
		}
		chunk, _ := r.Peek(r.Buffered())
		n := bytes.IndexByte(chunk, marker[0])
		switch {
		case n < 0:
			n = len(chunk)
		case n == 0:
			if chunk, _ = r.Peek(len(marker)); string(chunk) == marker {
				_, err := r.Discard(len(marker))
				return err
			}
			n = 1
		}
		if _, err := io.CopyN(w, r, int64(n)); err != nil {
			return err
		}
	}
}
