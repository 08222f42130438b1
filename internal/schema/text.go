package schema

import (
	"regexp"
	"strings"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

// Browsers and chat programs put these characters into text that is copied from them. The last three of oddSpaces
// end a line in YAML, and not in editors.
const (
	oddSpaces = "\u00a0\u2007\u2009\u202f\u3000\u0085\u2028\u2029"
	invisible = "\ufeff\u200b\u200e\u200f\u2060"
	space     = `[ \t` + oddSpaces + `]`
	word      = `[^\s,\[\]{}` + oddSpaces + `]`
)

var (
	lineEnds = strings.NewReplacer("\r\r\n", "\n", "\r\n", "\n", "\r", "\n")
	// codeFence comes along when a block is copied from Markdown.
	codeFence = regexp.MustCompile("(?m)^```\\w*" + space + "*$")
	// token finds the values that must stay as written. It also matches comments, anchors, tags and plain values,
	// since a quote inside one of those opens nothing.
	token = regexp.MustCompile(`(?P<quoted>"(?:\\(?s:.)|[^"\\])*"|'[^']*')` +
		`|(?P<block>[|>][-+\d]*` + space + `*(?:#.*)?\n(?: *\n)*)` +
		`|#.*|[&!]` + word + `*` +
		`|[^-?:\s,\[\]{}` + oddSpaces + invisible + `](?:[^\n,\[\]{}:#]|:+` + word + `|\b#)*`)
	oddSpace      = regexp.MustCompile("[" + oddSpaces + "]")
	invisibleMark = regexp.MustCompile("[" + invisible + "]")
	indentation   = regexp.MustCompile(`^(?: +|` + space + `+)`)
)

// Text returns a file as UTF-8 with plain line ends, and undoes what pasting does to it. Every line keeps its place,
// and quoted and block values stay as written. A byte that cannot be decoded becomes U+FFFD.
func Text(data []byte) string {
	// These decoders replace what they cannot read, so there is no error.
	data, _, _ = transform.Bytes(unicode.BOMOverride(transform.Nop), data)
	text := lineEnds.Replace(strings.ToValidUTF8(string(data), "\ufffd"))
	if strings.HasPrefix(strings.TrimSpace(text), "```") {
		text = codeFence.ReplaceAllString(text, "")
	}
	if !strings.ContainsAny(text, oddSpaces+invisible) {
		return text
	}
	var out strings.Builder
	for at := token.FindStringSubmatchIndex(text); at != nil; at = token.FindStringSubmatchIndex(text) {
		isQuoted, isBlock := at[2] >= 0, at[4] >= 0
		if isQuoted {
			out.WriteString(tidy(text[:at[0]]) + text[at[0]:at[1]])
		} else {
			out.WriteString(tidy(text[:at[1]]))
		}
		text = text[at[1]:]
		if isBlock {
			text = copyBlock(&out, text)
		}
	}
	return out.String() + tidy(text)
}

// copyBlock copies the lines of the block value that text starts with, and returns the rest.
func copyBlock(out *strings.Builder, text string) string {
	indent := indentation.FindString(text)
	for line := range strings.Lines(text) {
		if content, inside := strings.CutPrefix(line, indent); inside && indent != "" {
			out.WriteString(tidy(indent) + content)
		} else if strings.TrimSpace(line) == "" {
			out.WriteString(tidy(line))
		} else {
			break
		}
		text = text[len(line):]
	}
	return text
}

func tidy(text string) string {
	return oddSpace.ReplaceAllString(invisibleMark.ReplaceAllString(text, ""), " ")
}
