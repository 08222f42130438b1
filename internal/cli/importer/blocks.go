package importer

import (
	"regexp"
	"slices"
	"strings"
)

// word is a word of keepalived's, or a brace. A brace in quotes is no brace.
type word struct {
	text   string
	quoted bool
}

var (
	code  = regexp.MustCompile(`(?m)^((?:"[^"\n]*"|[^#!\n])*).*$`)
	token = regexp.MustCompile(`"[^"]*"|'[^']*'|[{}]|(?:\$\{\w*\}|[^\s{};])+`)
)

func withoutComments(text string) string {
	if !strings.ContainsAny(text, "#!") {
		return strings.TrimSpace(text)
	}
	return strings.TrimSpace(code.ReplaceAllString(text, "$1"))
}

func split(line string) []word {
	var words []word
	for _, text := range token.FindAllString(line, -1) {
		if last := len(text) - 1; last > 0 && (text[0] == '"' || text[0] == '\'') && text[last] == text[0] {
			words = append(words, word{text[1:last], true})
		} else {
			words = append(words, word{text: text})
		}
	}
	return words
}

// statement is a keyword with its values, and the block after it, if any.
type statement struct {
	at     place
	words  []string
	opened bool
	block  []*statement
}

func (s *statement) keyword() string { return s.words[0] }

// value returns the first value, or "".
func (s *statement) value() string {
	if len(s.words) < 2 {
		return ""
	}
	return s.words[1]
}

// starters begin a statement even in the middle of a line, as in `url { path / status_code 200 }`.
var starters = []string{
	"real_server", "sorry_server", "weight", "protocol", "lb_algo", "lb_kind", "lvs_sched", "lvs_method", "delay_loop",
	"persistence_timeout", "virtualhost", "inhibit_on_failure", "url", "path", "status_code", "digest", "connect_port",
	"connect_timeout", "retry", "nb_get_retry", "delay_before_retry", "TCP_CHECK", "HTTP_GET", "SSL_GET", "DNS_CHECK", "MISC_CHECK",
}

// blocks builds a tree of statements from lines, wherever their braces are.
type blocks struct {
	*notes
	// open holds the root, and the statements whose blocks have not ended.
	open []*statement
}

func (b *blocks) add(at place, words []word) error {
	var current *statement
	for _, w := range words {
		parent := b.open[len(b.open)-1]
		switch {
		case w == word{text: "{"}:
			if len(parent.block) == 0 || parent.block[len(parent.block)-1].opened {
				return at.errorf(`"{" has no keyword before it`)
			}
			if len(b.open) > maxDepth {
				return at.errorf("blocks are nested more than %d deep", maxDepth)
			}
			owner := parent.block[len(parent.block)-1]
			owner.opened, b.open, current = true, append(b.open, owner), nil
		case w == word{text: "}"} && len(b.open) == 1:
			b.warnf(at, `the "}" on line %d closes nothing, and is skipped; look for a block that ended too early`, at.line)
		case w == word{text: "}"}:
			b.open, current = b.open[:len(b.open)-1], nil
		case current == nil, !w.quoted && len(b.open) > 1 && len(current.words) > 1 && slices.Contains(starters, w.text):
			current = &statement{at: at, words: []string{w.text}}
			parent.block = append(parent.block, current)
		default:
			current.words = append(current.words, w.text)
		}
	}
	return nil
}

func (b *blocks) finish() ([]*statement, error) {
	if last := b.open[len(b.open)-1]; len(b.open) > 1 {
		return nil, last.at.errorf(`the block of %s has no "}"; add it, or see if the file is cut short`, brief(last.words...))
	}
	return b.open[0].block, nil
}
