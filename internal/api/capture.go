package api

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net/netip"
	"time"
)

// RouteCapture is served on an agent's socket only. Its answer starts once the capture has, and is a CaptureEvent a
// line. The capture ends when the caller hangs up, if not before.
const RouteCapture = "POST /v1/capture"

// MaxCaptureCount is the most packets that one capture takes.
const MaxCaptureCount = 1_000_000

// CaptureRequest has the fields of ebpf.CaptureConfig, and a limit on time that may be 0.
type CaptureRequest struct {
	Service string        `json:"service,omitempty"`
	Client  netip.Prefix  `json:"client,omitzero"`
	Verdict string        `json:"verdict,omitempty"`
	Count   int           `json:"count"`
	Length  int           `json:"length,omitempty"`
	For     time.Duration `json:"for,omitempty"`
}

// CaptureEvent is a packet, or without one the capture's end.
type CaptureEvent struct {
	Packet *CapturedPacket `json:"packet,omitempty"`
	// Lost counts the packets that have been left out so far because the caller was too slow.
	Lost uint64 `json:"lost,omitempty"`
}

// CapturedPacket is as ebpf.CapturedPacket.
type CapturedPacket struct {
	Time    time.Time  `json:"time"`
	Frame   []byte     `json:"frame"`
	Length  int        `json:"length"`
	Backend netip.Addr `json:"backend,omitzero"`
	Drop    string     `json:"drop,omitempty"`
}

// CaptureStream is a running capture.
type CaptureStream struct {
	io.Closer
	events *json.Decoder
}

// Capture starts a capture on the agent whose socket the client has.
func (c *Client) Capture(ctx context.Context, request *CaptureRequest) (*CaptureStream, error) {
	body, err := json.Marshal(request)
	if err != nil {
		return nil, err
	}
	answer, err := c.open(ctx, RouteCapture, body)
	if err != nil {
		return nil, err
	}
	return &CaptureStream{answer, json.NewDecoder(answer)}, nil
}

// Next waits for the next event.
func (s *CaptureStream) Next() (event CaptureEvent, err error) {
	if err := s.events.Decode(&event); err != nil {
		return event, fmt.Errorf("the agent broke off the capture: %w", err)
	}
	return event, nil
}
