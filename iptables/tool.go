package iptables

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"os/exec"
	"regexp"
	"strconv"
	"strings"
	"time"

	goiptables "github.com/coreos/go-iptables/iptables"
)

// Flavor is one of the kernel's two separate stores of iptables rules.
type Flavor string

// The flavors. Auto stands for whichever the host uses.
const (
	Auto   Flavor = ""
	Legacy Flavor = "legacy"
	NFT    Flavor = "nft"
)

var (
	// errUnavailable says that the host cannot hold such rules, so it has none of ours.
	errUnavailable = errors.New("not available on this host")
	errLocked      = errors.New("another program holds the xtables lock")

	unsupported = regexp.MustCompile(`(?i)(protocol|family) not supported|generation id: Invalid argument|Cannot initialize: iptables who`)
	failedLine  = regexp.MustCompile(`line:? (\d+)`)
)

// tool runs the programs of one family and flavor.
type tool struct {
	family  Family
	program string // such as "ip6tables-nft"
	wait    int    // seconds to wait for the lock
}

func newTool(family Family, flavor Flavor, plain Flavor, wait time.Duration) tool {
	t := tool{family: family, program: "iptables", wait: int((wait + time.Second - 1) / time.Second)}
	if family == IPv6 {
		t.program = "ip6tables"
	}
	// Some distributions ship one flavor, under the plain name alone.
	named := t.program + "-" + string(flavor)
	if _, err := exec.LookPath(named); err == nil || flavor != plain {
		t.program = named
	}
	return t
}

// plainFlavor is the flavor of the command "iptables", or Auto if there is none.
func plainFlavor(ctx context.Context) Flavor {
	version, err := run(ctx, "", "iptables", "--version")
	switch {
	case err != nil:
		return Auto
	case strings.Contains(version, "nf_tables"):
		return NFT
	default:
		return Legacy
	}
}

func run(ctx context.Context, input, program string, args ...string) (string, error) {
	var stdout, stderr bytes.Buffer
	cmd := exec.CommandContext(ctx, program, args...)
	cmd.Stdin, cmd.Stdout, cmd.Stderr = strings.NewReader(input), &stdout, &stderr
	err := cmd.Run()
	message := strings.Join(strings.Fields(stderr.String()), " ")
	switch {
	case err == nil:
		return stdout.String(), nil
	case ctx.Err() != nil:
		return "", fmt.Errorf("%s: %w", program, ctx.Err())
	case errors.Is(err, exec.ErrNotFound):
		return "", fmt.Errorf("%s is %w; install the iptables package", program, errUnavailable)
	case unsupported.MatchString(message):
		return "", fmt.Errorf("%s is %w: %s", program, errUnavailable, message)
	case strings.Contains(message, "xtables lock"):
		return "", fmt.Errorf("%s: %w", program, errLocked)
	default:
		return "", fmt.Errorf("%s: %w: %s", program, err, message)
	}
}

func (t tool) read(ctx context.Context) (ruleset, error) {
	text, err := run(ctx, "", t.program+"-save", "--counters")
	if err != nil {
		return nil, err
	}
	rules, err := parseSave(text)
	if err != nil {
		return nil, fmt.Errorf("output of %s-save: %w", t.program, err)
	}
	return rules, nil
}

func (t tool) write(ctx context.Context, b batch) error {
	_, err := run(ctx, b.script(), t.program+"-restore", "--noflush", "--counters", "--wait", strconv.Itoa(t.wait))
	if err == nil {
		return nil
	}
	if m := failedLine.FindStringSubmatch(err.Error()); m != nil {
		if n, _ := strconv.Atoi(m[1]); n >= 1 && n <= len(b.lines) {
			return fmt.Errorf("%w (line %d is: %s)", err, n, b.lines[n-1])
		}
	}
	return err
}

// holds asks iptables whether the chain has these very rules. Unlike a comparison
// of text, that does not depend on how they are printed.
func (t tool) holds(ctx context.Context, table Table, chain wantedChain) (bool, error) {
	protocol := goiptables.ProtocolIPv4
	if t.family == IPv6 {
		protocol = goiptables.ProtocolIPv6
	}
	client, err := goiptables.New(goiptables.IPFamily(protocol), goiptables.Path(t.program), goiptables.Timeout(t.wait))
	if err != nil {
		return false, fmt.Errorf("%s: %w", t.program, err)
	}
	for _, rule := range chain.rules {
		if err := ctx.Err(); err != nil {
			return false, err
		}
		found, err := client.Exists(string(table), chain.name, rule.args...)
		switch {
		case err != nil && strings.Contains(err.Error(), "xtables lock"):
			return false, fmt.Errorf("%s: %w", t.program, errLocked)
		case err != nil || !found:
			// In doubt the chain is rewritten, which is safe, and reports any lasting fault.
			return false, nil //nolint:nilerr // see above
		}
	}
	return true, nil
}

// usage is what one flavor holds, in both families.
type usage struct {
	available       bool
	tagged, foreign int
}

func survey(ctx context.Context, tools []tool) (usage, error) {
	var u usage
	for _, t := range tools {
		rules, err := t.read(ctx)
		if errors.Is(err, errUnavailable) {
			continue
		}
		if err != nil {
			return usage{}, err
		}
		tagged, foreign := rules.census()
		u = usage{available: true, tagged: u.tagged + tagged, foreign: u.foreign + foreign}
	}
	return u, nil
}

// choose picks the flavor that the host's own rules are in, since an ACCEPT in
// one flavor does not override a DROP in the other. Failing that it stays where
// Fairlead's rules are, and then follows the plain command.
func choose(legacy, nft usage, plain Flavor) Flavor {
	pick := func(isLegacy bool) Flavor {
		if isLegacy {
			return Legacy
		}
		return NFT
	}
	switch {
	case legacy.available != nft.available:
		return pick(legacy.available)
	case legacy.foreign != nft.foreign:
		return pick(legacy.foreign > nft.foreign)
	case legacy.tagged != nft.tagged:
		return pick(legacy.tagged > nft.tagged)
	default:
		return pick(plain == Legacy)
	}
}
