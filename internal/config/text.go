package config

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"regexp"
	"sort"
	"strconv"
	"strings"
	"unicode"
	"unicode/utf8"

	"go.yaml.in/yaml/v3"
	"golang.org/x/text/encoding"
	"golang.org/x/text/encoding/charmap"
	utf16 "golang.org/x/text/encoding/unicode"
)

// tidy undoes what editors, browsers and chat programs do to text. It keeps every line in its place.
var tidy = strings.NewReplacer(
	"\r\r\n", "\n", "\r\n", "\n", "\r", "\n",
	"\u00a0", " ", "\u2007", " ", "\u2009", " ", "\u202f", " ", "\u3000", " ",
	"\u0085", " ", "\u2028", " ", "\u2029", " ", // YAML counts these as line ends, and editors do not
	"\ufeff", "", "\u200b", "", "\u200e", "", "\u200f", "", "\u2060", "",
)

// jsonToYAML removes what JSON allows and the YAML library does not: tabs as white space, and escaped slashes.
var jsonToYAML = strings.NewReplacer("\t", " ", `\\`, `\\`, `\/`, "/")

// Text returns a file as tidy UTF-8, however an editor saved it.
func Text(data []byte) string {
	var from encoding.Encoding
	switch {
	case len(data) < 2:
	case data[0] == 0xff && data[1] == 0xfe, data[0] != 0 && data[1] == 0:
		from = utf16.UTF16(utf16.LittleEndian, utf16.IgnoreBOM)
	case data[0] == 0xfe && data[1] == 0xff, data[0] == 0 && data[1] != 0:
		from = utf16.UTF16(utf16.BigEndian, utf16.IgnoreBOM)
	case !utf8.Valid(data):
		// The guess is safe: other than in comments and paths, no value may leave ASCII.
		from, data = charmap.Windows1252, bytes.TrimPrefix(data, []byte("\ufeff"))
	}
	if from != nil {
		if decoded, err := from.NewDecoder().Bytes(data); err == nil {
			data = decoded
		}
	}
	text := tidy.Replace(string(data))
	if strings.HasPrefix(strings.TrimSpace(text), "```") {
		return codeFence.ReplaceAllString(text, "")
	}
	return text
}

// codeFence comes along when a block is copied from Markdown.
var codeFence = regexp.MustCompile("(?m)^```\\w* *$")

func lineAt(text string, offset int) int { return 1 + strings.Count(text[:offset], "\n") }

// parse returns the file's one document as a tree, or nil after reporting why not.
func (f *findings) parse(data []byte) *node {
	if len(data) > MaxFileSize {
		f.errorf(1, "the file is larger than the limit of %d MiB", MaxFileSize>>20)
		return nil
	}
	text := Text(data)
	if i := strings.IndexFunc(text, unprintable); i >= 0 {
		r, _ := utf8.DecodeRuneInString(text[i:])
		f.errorf(lineAt(text, i), "unprintable character %U; the file is damaged, half written or not text", r)
		return nil
	}
	if json.Valid([]byte(text)) {
		text = jsonToYAML.Replace(text)
	}
	text = hideVariables(text)
	documents, err := readDocuments(text)
	switch {
	case err != nil:
		line, cause := explainSyntax(text, err)
		f.errorf(line, "%s", cause)
	case len(documents) == 0:
		f.errorf(1, "the file is empty")
	case len(documents) > 1:
		f.errorf(documents[1].Line, "a second document starts here; a file holds one, so join them or split the file")
	default:
		return f.buildTree(documents[0].Content[0])
	}
	return nil
}

func unprintable(r rune) bool {
	return unicode.IsControl(r) && r != '\n' && r != '\t' || r == 0xfffe || r == 0xffff || r == variableOpen || r == variableClose
}

// readDocuments returns up to two documents that hold something.
func readDocuments(text string) ([]*yaml.Node, error) {
	var documents []*yaml.Node
	for decoder := yaml.NewDecoder(strings.NewReader(text)); len(documents) < 2; {
		document := new(yaml.Node)
		if err := decoder.Decode(document); errors.Is(err, io.EOF) {
			break
		} else if err != nil {
			return nil, err
		}
		if len(document.Content) > 0 && document.Content[0].ShortTag() != "!!null" {
			documents = append(documents, document)
		}
	}
	return documents, nil
}

var (
	yamlError = regexp.MustCompile(`(?s)^(?:yaml: )?(?:line (\d+): )?(.*)$`)
	jsonStart = regexp.MustCompile(`^\s*\{\s*"`)
	tabIndent = regexp.MustCompile(`^[ -]*\t`)
	bareIPv6  = regexp.MustCompile(`[\[,]\s*::|\s\[[0-9a-fA-F:]+\]:\d`)
)

// explainSyntax finds the line of a syntax error, and the way out.
func explainSyntax(text string, err error) (line int, cause string) {
	var syntax *json.SyntaxError
	if jsonStart.MatchString(text) && errors.As(json.Unmarshal([]byte(text), new(json.RawMessage)), &syntax) {
		return lineAt(text, max(0, min(int(syntax.Offset), len(text))-1)), "not valid JSON: " + syntax.Error()
	}
	parts := yamlError.FindStringSubmatch(err.Error())
	lines := strings.Split(strings.TrimSuffix(text, "\n"), "\n")
	line, _ = strconv.Atoi(parts[1])
	line = min(max(line, 1), len(lines))
	// The library names the start of the enclosing block, or no line at all. The shortest run of lines that
	// fails in the same way ends at the fault. Searching costs several parses, so huge files go without.
	if len(text) <= MaxFileSize/8 {
		first := max(line-1, 1)
		line = first + sort.Search(len(lines)-first, func(i int) bool {
			_, again := readDocuments(strings.Join(lines[:first+i], "\n") + "\n")
			return again != nil && again.Error() == err.Error()
		})
	}
	return line, fmt.Sprintf("not valid YAML: %s; %s", parts[2], syntaxHint(parts[2], lines[line-1]))
}

func syntaxHint(cause, line string) string {
	switch {
	case tabIndent.MatchString(line):
		return "indent with spaces, not tabs"
	case bareIPv6.MatchString(line):
		return "put the IPv6 address in quotes"
	case strings.HasPrefix(line, "<<<<<<<"), strings.HasPrefix(line, "======="):
		return "finish the merge that left this marker"
	case strings.Contains(cause, "anchor"):
		return "define it with & above its first use"
	case strings.Contains(cause, "depth"):
		return fmt.Sprintf("the limit on nesting is %d", maxDepth)
	case strings.Contains(cause, "','"), strings.Contains(cause, "end of stream"), strings.Contains(cause, "node content"):
		return "look for a missing comma, bracket or quote, or a file that was cut short"
	}
	return "check the indentation, and that a colon and a space follow each key"
}
