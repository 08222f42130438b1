package schema

import (
	"regexp"
	"strings"
)

// YAML would take the braces of `[${NAME}]` for a mapping. So, before parsing, they are swapped for two
// code points that Unicode keeps out of text, and a variable's value is put in only when the tree is finished.
const (
	variableOpen  = "\ufdd0"
	variableClose = "\ufdd1"
)

var (
	writtenVariable = regexp.MustCompile(`\$\{([\w:.=?+/-]*)\}`)
	variable        = regexp.MustCompile(`\$?\$\{[^}]*\}?`)
	variableName    = regexp.MustCompile(`^\$\{([A-Za-z_]\w*)\}$`)
	showVariables   = strings.NewReplacer(variableOpen, "${", variableClose, "}")
)

// expand returns a scalar's text with the variables put in. What they hold is not expanded again.
func expand(d *Decoder, _ string, n *Node) string {
	if !strings.Contains(n.Text, "${") {
		return n.Text
	}
	if d.LookupEnv == nil {
		d.Errorf(n.Line, "%s: this file is the same on every host, so it cannot use variables; write the value out", Quote(n.Text))
		return ""
	}
	return variable.ReplaceAllStringFunc(n.Text, func(written string) string {
		if strings.HasPrefix(written, "$$") {
			return written[1:]
		}
		name := variableName.FindStringSubmatch(written)
		if name == nil {
			d.Errorf(n.Line, "%s is not a variable; write ${NAME}, or $${ for the characters themselves", Quote(written))
			return ""
		}
		value, set := d.LookupEnv(name[1])
		switch {
		case !set:
			d.lacks(n.Line, "environment variable %s is not set", name[1])
		case value == "":
			d.lacks(n.Line, "environment variable %s is empty", name[1])
		}
		return strings.TrimSpace(value)
	})
}
