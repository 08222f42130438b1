package config

import (
	"regexp"
	"strings"
)

// YAML would take the braces of `[${NAME}]` for a mapping. So, before parsing, they are swapped for two
// private-use characters, and a variable's value is put in only when the tree is finished.
const (
	variableOpen  = '\ue000'
	variableClose = '\ue001'
)

var (
	writtenVariable = regexp.MustCompile(`\$\{([\w:.=?+/-]*)\}`)
	variable        = regexp.MustCompile(`\$?\$\{[^}]*\}?`)
	variableName    = regexp.MustCompile(`^\$\{([A-Za-z_]\w*)\}$`)
	showVariables   = strings.NewReplacer(string(variableOpen), "${", string(variableClose), "}")
)

func hideVariables(text string) string {
	return writtenVariable.ReplaceAllString(text, string(variableOpen)+"${1}"+string(variableClose))
}

// expand returns a scalar's text with the variables put in. What they hold is not expanded again.
func (d *decoder) expand(n *node) (text string, ok bool) {
	if !strings.Contains(n.text, "${") {
		return n.text, true
	}
	if d.lookupEnv == nil {
		d.errorf(n.line, "%s: a services file is the same on every host, so it cannot use variables; write the value out", quote(n.text))
		return "", false
	}
	ok = true
	text = variable.ReplaceAllStringFunc(n.text, func(written string) string {
		if strings.HasPrefix(written, "$$") {
			return written[1:]
		}
		name := variableName.FindStringSubmatch(written)
		if name == nil {
			d.errorf(n.line, "%s is not a variable; write ${NAME}, or $${ for the characters themselves", quote(written))
			ok = false
			return ""
		}
		value, set := d.lookupEnv(name[1])
		switch {
		case !set:
			d.lacks(n.line, "environment variable %s is not set", name[1])
			ok = false
		case value == "":
			d.lacks(n.line, "environment variable %s is empty", name[1])
			ok = false
		}
		return value
	})
	return strings.TrimSpace(text), ok
}
