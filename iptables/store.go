package iptables

import (
	"context"
	"errors"
	"fmt"
	"slices"
)

const (
	// maxAttempts bounds the passes that lose a race with another program's edit.
	maxAttempts = 3
	// maxChecks bounds the processes spent on vouching for rules found at start-up.
	// Past it, rewriting a chain in one atomic batch is cheaper than asking.
	maxChecks = 128
)

// store is our rules in one family and flavor.
type store struct {
	tool tool
	planner
	// vacant is set while nothing of ours is there, so that no process is spent on it.
	vacant          bool
	writes, repairs uint64
	// counted is our rules' counters at the last read.
	counted []RuleStats
}

func (s *store) apply(ctx context.Context, want []wantedTable) error {
	if len(want) == 0 && s.vacant {
		return nil
	}
	s.vacant = false
	err := s.converge(ctx, want)
	if err != nil && (len(want) > 0 || !errors.Is(err, errUnavailable)) {
		return err
	}
	s.previous, s.vacant = want, len(want) == 0
	return nil
}

func (s *store) converge(ctx context.Context, want []wantedTable) error {
	var (
		failed batch
		cause  error
	)
	for range maxAttempts {
		have, err := s.read(ctx, want)
		if err != nil {
			return err
		}
		if err := s.adopt(ctx, have, want); err != nil {
			return err
		}
		b := s.plan(have, want)
		if b.changes == 0 {
			return nil
		}
		if slices.Equal(b.lines, failed.lines) {
			break // nothing moved under us, so the batch itself is at fault
		}
		cause = s.tool.write(ctx, b)
		if cause == nil {
			s.writes += b.changes
			s.repairs += b.repairs
			return s.learn(ctx, want)
		}
		if errors.Is(cause, errLocked) {
			return fmt.Errorf("%w; gave up after %d s", cause, s.tool.wait)
		}
		failed = b
	}
	return cause
}

func (s *store) read(ctx context.Context, want []wantedTable) (ruleset, error) {
	have, err := s.tool.read(ctx)
	if err != nil {
		return nil, err
	}
	s.counted = s.owner.counters(s.tool.family, have)
	for _, table := range slices.Concat(want, s.previous) {
		if have.table(table.name).unreadable {
			return nil, fmt.Errorf("table %s holds nftables rules that %s cannot read; move them to a table of another name",
				table.name, s.tool.program)
		}
	}
	return have, nil
}

// adopt learns the spelling of rules that an earlier process left. Their comments
// prove nothing about their bodies, so iptables is asked about each.
func (s *store) adopt(ctx context.Context, have ruleset, want []wantedTable) error {
	budget := maxChecks
	for _, table := range want {
		for _, chain := range table.chains {
			live, ok := s.owner.placed(have.table(table.name), chain)
			unknown := slices.ContainsFunc(live, func(rule liveRule) bool { return s.known[rule.tag] == "" })
			if !ok || !unknown || len(live) > budget {
				continue
			}
			budget -= len(live)
			held, err := s.tool.holds(ctx, table.name, chain)
			if err != nil {
				return err
			}
			if held {
				for _, rule := range live {
					s.known[rule.tag] = rule.text
				}
			}
		}
	}
	return nil
}

// learn reads back how iptables spells the rules just written, and forgets the
// rules that are no longer wanted.
func (s *store) learn(ctx context.Context, want []wantedTable) error {
	known := spellings{}
	if len(want) > 0 {
		have, err := s.read(ctx, want)
		if err != nil {
			return err
		}
		for _, table := range want {
			for _, chain := range table.chains {
				live, _ := s.owner.placed(have.table(table.name), chain)
				for _, rule := range live {
					known[rule.tag] = rule.text
					// A known spelling stands: another would be an edit made since the write.
					if text, ok := s.known[rule.tag]; ok {
						known[rule.tag] = text
					}
				}
			}
		}
	}
	s.known = known
	return nil
}
