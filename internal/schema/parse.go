package schema

import (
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
)

// jsonToYAML removes what JSON allows and the YAML library does not: tabs as white space, and escaped slashes.
// Neither changes a value, since a JSON string holds no bare tab.
var jsonToYAML = strings.NewReplacer("\t", " ", `\\`, `\\`, `\/`, "/")

func lineAt(text string, offset int) int { return 1 + strings.Count(text[:offset], "\n") }

// Parse returns the file's one document as a tree, or nil after reporting why not.
func (d *Decoder) Parse(data []byte) *Node {
	if len(data) > MaxFileSize {
		d.Errorf(1, "the file is larger than the limit of %d MiB", MaxFileSize>>20)
		return nil
	}
	text := Text(data)
	if countEntries(text) > maxEntries {
		d.Errorf(1, "the file has more than %d lines and entries, counting each comma, bracket and dash; remove some", maxEntries)
		return nil
	}
	if i := strings.IndexFunc(text, unprintable); i >= 0 {
		r, _ := utf8.DecodeRuneInString(text[i:])
		d.Errorf(lineAt(text, i), "unprintable character %U; the file is damaged or half written, or is neither UTF-8 nor UTF-16 with a byte-order mark. "+
			`In double quotes, write the character as \u%04[1]x`, r)
		return nil
	}
	if json.Valid([]byte(text)) {
		text = jsonToYAML.Replace(text)
	}
	text = writtenVariable.ReplaceAllString(text, variableOpen+"${1}"+variableClose)
	documents, err := readDocuments(text)
	switch {
	case err != nil:
		line, cause := explainSyntax(text, err)
		d.Errorf(line, "%s", cause)
	case len(documents) == 0:
		d.Errorf(1, "the file is empty")
	case len(documents) > 1:
		d.Errorf(documents[1].Line, "a second document starts here; a file holds one, so join them or split the file")
	default:
		b := treeBuilder{Decoder: d, anchors: map[*yaml.Node]*Node{}}
		if root := b.build(documents[0].Content[0]); !b.aborted {
			return root
		}
	}
	return nil
}

// countEntries bounds the values in a text without parsing it, which takes several hundred bytes for each.
func countEntries(text string) int {
	count := 0
	for _, start := range []string{"\n", ",", "[", "{", "- ", "? "} {
		count += strings.Count(text, start)
	}
	return count
}

// unprintable reports the characters that the YAML library would refuse, or change inside a quoted value.
func unprintable(r rune) bool {
	return unicode.IsControl(r) && r != '\n' && r != '\t' || strings.ContainsRune("\u2028\u2029\ufeff\ufffe\uffff"+variableOpen+variableClose, r)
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
