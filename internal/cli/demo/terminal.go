package demo

import (
	"fmt"
	"io"
	"math"
	"strings"
	"sync"
)

// style is a parameter of ANSI's "select graphic rendition".
type style string

const (
	normal style = "0"
	bold   style = "1"
	faint  style = "2"
	red    style = "1;31"
	green  style = "32"
	yellow style = "33"
	cyan   style = "36"
)

const (
	// A line of the panel that wrapped would throw off the count by which the cursor goes back.
	wrapOff, wrapOn = "\x1b[?7l", "\x1b[?7h"
	// erase takes the number of lines above the cursor to erase.
	erase = "\r\x1b[%dA\x1b[J"

	barWidth = 36
)

// Terminal returns a view that keeps a panel of who serves what beneath the story so far. It leaves the terminal in
// its ordinary state after every write, so nothing needs restoring.
func Terminal(w io.Writer, colour bool) View { return &terminal{w: w, colour: colour} }

type terminal struct {
	w      io.Writer
	colour bool

	mu     sync.Mutex
	steps  int
	panel  []string
	closed bool
}

func (t *terminal) paint(s style, text string) string {
	if !t.colour {
		return text
	}
	return "\x1b[" + string(s) + "m" + text + "\x1b[0m"
}

// draw adds lines to the story and puts a panel beneath it, in one write so that nothing flickers.
func (t *terminal) draw(story string, panel []string) error {
	if len(t.panel) > 0 {
		story = fmt.Sprintf(erase, len(t.panel)) + story
	}
	if t.panel = panel; len(panel) > 0 {
		story += wrapOff + strings.Join(panel, "\n") + "\n" + wrapOn
	}
	_, err := io.WriteString(t.w, story)
	return err
}

func (t *terminal) tell(line string) {
	t.mu.Lock()
	defer t.mu.Unlock()
	_ = t.draw(line+"\n", t.panel)
}

func (*terminal) Live() bool { return true }

func (t *terminal) Step(title string) {
	t.steps++
	t.tell(t.paint(bold, fmt.Sprintf("%d. %s", t.steps, title)))
}

func (t *terminal) Command(line string) { t.tell("   " + t.paint(cyan, "$ "+line)) }
func (t *terminal) Note(text string)    { t.tell("   " + text) }

func (t *terminal) Show(f Frame) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if !t.closed {
		_ = t.draw("", t.render(f))
	}
}

func (t *terminal) Finish(r Result) error {
	t.Close()
	verdict := green
	if r.Broken > 0 {
		verdict = red
	}
	_, err := fmt.Fprintf(t.w, "\n%s\n", t.paint(bold+";"+verdict, r.summary()))
	return err
}

// Close leaves the last panel on the screen.
func (t *terminal) Close() {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.closed, t.panel = true, nil
}

func (t *terminal) render(f Frame) []string {
	total := 0
	for _, b := range f.Backends {
		total += b.Connections
	}
	row := func(name, detail, state string, s style, connections int) string {
		bar := strings.Repeat("█", int(math.Ceil(float64(connections*barWidth)/float64(max(total, 1)))))
		return fmt.Sprintf("   %-10s%-8s%s%4d %s", name, detail, t.paint(s, fmt.Sprintf("%-11s", state)), connections, t.paint(s, bar))
	}
	heading := func(name, detail, state string) string {
		return t.paint(faint, fmt.Sprintf("   %-10s%-8s%-11s  CONNECTIONS", name, detail, state))
	}

	lines := []string{"", heading("BALANCER", "ENGINE", "ROUTE")}
	for _, b := range f.Balancers {
		state, s := "none", red
		if b.Routed {
			state, s = "announced", green
		}
		lines = append(lines, row(b.Name, string(b.Engine), state, s, b.Connections))
	}
	lines = append(lines, heading("BACKEND", "SHARE", "STATE"))
	for _, b := range f.Backends {
		state, s := b.state()
		lines = append(lines, row(b.Name, fmt.Sprintf("%.0f%%", 100*b.Share), state, s, b.Connections))
	}
	return append(lines, "", fmt.Sprintf("   %d open, %s, %d short ones served, %s",
		total, t.count(f.Stalled, "stalled", yellow), f.Short, t.count(f.Broken, "broken", red)))
}

func (t *terminal) count(n int, what string, alarm style) string {
	if n == 0 {
		alarm = normal
	}
	return t.paint(alarm, fmt.Sprint(n, " ", what))
}

func (b Backend) state() (string, style) {
	switch {
	case b.Drained && b.Connections > 0:
		return "draining", yellow
	case b.Drained:
		return "drained", faint
	case b.Share == 0:
		return "joining", yellow
	default:
		return "serving", green
	}
}
