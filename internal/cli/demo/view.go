package demo

import (
	"encoding/json"
	"fmt"
	"io"
	"strings"
)

// View shows the demo. A failure to write does not stop it: Finish has the only line that matters.
type View interface {
	// Live says that the view wants a frame several times a second, from another goroutine, and not just after each step.
	Live() bool
	Step(title string)
	Command(line string)
	Note(text string)
	Show(Frame)
	Finish(Result) error
	// Close is called last, however the demo ends.
	Close()
}

// Plain returns a view that writes lines of text.
func Plain(w io.Writer) View { return &plain{w: w} }

type plain struct {
	w     io.Writer
	steps int
}

func (*plain) Live() bool { return false }
func (*plain) Close()     {}

func (p *plain) Step(title string) {
	p.steps++
	fmt.Fprintf(p.w, "%d. %s\n", p.steps, title)
}

func (p *plain) Command(line string) { p.Note("$ " + line) }
func (p *plain) Note(text string)    { fmt.Fprintf(p.w, "   %s\n", text) }

func (p *plain) Show(f Frame) {
	var balancers, backends []string
	for _, b := range f.Balancers {
		balancers = append(balancers, fmt.Sprintf("%s (%s) %d", b.Name, b.Engine, b.Connections))
	}
	for _, b := range f.Backends {
		backends = append(backends, fmt.Sprintf("%s %d", b.Name, b.Connections))
	}
	p.Note(fmt.Sprintf("Connections: %s; %s; broken %d.", strings.Join(balancers, ", "), strings.Join(backends, ", "), f.Broken))
}

func (p *plain) Finish(r Result) error {
	_, err := fmt.Fprintf(p.w, "\n%s\n", r.summary())
	return err
}

func (r Result) summary() string {
	text := fmt.Sprintf("Broken connections: %d of %d (%d of them long-lived).", r.Broken, r.Connections, r.LongLived)
	if r.FirstFailure != "" {
		text += " The first: " + r.FirstFailure
	}
	return text
}

// JSON returns a view that writes an object on each line, the last of which is the Result.
func JSON(w io.Writer) View { return jsonLines{json.NewEncoder(w)} }

type jsonLines struct{ encoder *json.Encoder }

type event struct {
	Step    string `json:"step,omitempty"`
	Command string `json:"command,omitempty"`
	Note    string `json:"note,omitempty"`
	Site    *Frame `json:"site,omitempty"`
}

func (j jsonLines) write(e event)         { _ = j.encoder.Encode(e) }
func (jsonLines) Live() bool              { return false }
func (jsonLines) Close()                  {}
func (j jsonLines) Step(title string)     { j.write(event{Step: title}) }
func (j jsonLines) Command(line string)   { j.write(event{Command: line}) }
func (j jsonLines) Note(text string)      { j.write(event{Note: text}) }
func (j jsonLines) Show(f Frame)          { j.write(event{Site: &f}) }
func (j jsonLines) Finish(r Result) error { return j.encoder.Encode(r) }
