package api

import (
	"bufio"
	"cmp"
	"context"
	"encoding/json"
	"io"
	"net/http"
	"time"

	"fairlead/internal/report"
)

// StreamProtocol is what a connection is upgraded to at RouteReports: a line of JSON one way, and then one back.
const StreamProtocol = "fairlead-lines"

// streamRetryTime is how long an agent does without a stream once it has failed to get one.
const streamRetryTime = 10 * time.Second

// AddUpgrade adds the headers that ask for StreamProtocol, or grant it.
func AddUpgrade(h http.Header) {
	h.Set("Connection", "Upgrade")
	h.Set("Upgrade", StreamProtocol)
}

// Lines splits one direction of a stream into its messages.
func Lines(r io.Reader) *bufio.Scanner {
	lines := bufio.NewScanner(r)
	lines.Buffer(make([]byte, 512), MaxRequestSize) // A conductor has one for each agent, and most lines are heartbeats.
	return lines
}

// Report tells the conductor of an agent's state, in a request of its own.
func (c *Client) Report(ctx context.Context, r *report.Report) (report.Receipt, error) {
	return call[report.Receipt](ctx, c, RouteReport, r)
}

// Reporter sends one agent's reports on a stream, which costs a conductor far less than a request for each. It falls back
// on requests, since a conductor of format 1 has no streams, and a proxy may pass none. It is for one goroutine.
type Reporter struct {
	// reached is where the last report was answered, if it was. Only that is asked for a stream.
	reached destination
	stream  *reportStream
	retry   time.Time
}

// destination differs once the agent has other credentials, or another conductor is the active one.
type destination struct {
	client *Client
	target string
}

// Send tells the conductor of the agent's state. The report must not change afterwards.
func (p *Reporter) Send(ctx context.Context, c *Client, r *report.Report) (report.Receipt, error) {
	active, err := c.lately(ctx)
	if err != nil {
		return report.Receipt{}, err
	}
	to := destination{c, active.target}
	if p.reached == to && p.stream == nil && time.Now().After(p.retry) {
		if p.stream, err = active.openReportStream(ctx); err != nil {
			p.retry = time.Now().Add(streamRetryTime)
		}
	}
	if p.reached == to && p.stream != nil {
		if receipt, err := p.stream.send(ctx, r); err == nil {
			return receipt, nil
		}
	}
	// A conductor ends the stream on which it refuses a report. The answer to a request says why.
	p.Close()
	receipt, err := c.Report(ctx, r)
	if err == nil {
		p.reached = to
	}
	return receipt, err
}

// Close ends the stream, if there is one. The reporter can still be used.
func (p *Reporter) Close() {
	if p.stream != nil {
		_ = p.stream.conn.Close() // every report on it has been answered, or is sent again
	}
	p.reached, p.stream = destination{}, nil
}

type reportStream struct {
	conn     io.ReadWriteCloser
	receipts *bufio.Scanner
	last     *report.Report
}

func (c *Client) openReportStream(ctx context.Context) (*reportStream, error) {
	ctx, cancel := context.WithTimeout(ctx, dialTime)
	defer cancel()
	answer, err := c.open(ctx, RouteReports, nil)
	if err != nil {
		return nil, err
	}
	conn, upgraded := answer.(io.ReadWriteCloser)
	if !upgraded {
		return nil, cmp.Or(answer.Close(), error(http.ErrNotSupported))
	}
	return &reportStream{conn: conn, receipts: Lines(conn)}, nil
}

// send leaves the stream unusable if it fails.
func (s *reportStream) send(ctx context.Context, r *report.Report) (receipt report.Receipt, err error) {
	defer context.AfterFunc(ctx, func() { _ = s.conn.Close() })()
	if err := json.NewEncoder(s.conn).Encode(r.Since(s.last)); err != nil {
		return receipt, err
	}
	s.last = r
	if !s.receipts.Scan() {
		return receipt, cmp.Or(s.receipts.Err(), io.EOF)
	}
	err = json.Unmarshal(s.receipts.Bytes(), &receipt)
	return receipt, err
}
