package iptables

import (
	"errors"
	"net"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	"golang.org/x/sys/unix"

	"fairlead/internal/lab/labtest"
)

func TestRepeatedSyncsWriteNothingHoweverRulesArePrinted(t *testing.T) {
	everyKind(t, func(t *testing.T, h host) {
		d := h.driver("test")
		h.apply(d, h.sample()...)
		before, writes := h.dump(), h.stats(d).Writes
		for _, printed := range []string{"--set-xmark 0x10/0xffffffff", "-j FL-test-count", `it\'s \"a\" \\b $(c) -j DROP # é`} {
			if !strings.Contains(before, printed) {
				t.Errorf("no %s in:\n%s", printed, before)
			}
		}
		for range 100 {
			h.apply(d, h.sample()...)
		}
		if s := h.stats(d); s.Writes != writes || s.Repairs != 0 {
			t.Errorf("after %d writes at first: %+v", writes, s)
		}
		restarted := h.driver("test")
		h.apply(restarted, h.sample()...)
		if s := h.stats(restarted); s.Writes != 0 {
			t.Errorf("after a restart: %+v", s)
		}
		if diff := cmp.Diff(before, h.dump()); diff != "" {
			t.Error(diff)
		}
	})
}

func TestOtherPeoplesRulesSurviveSyncRestartAndCleanup(t *testing.T) {
	everyKind(t, func(t *testing.T, h host) {
		h.edit("-N THEIRS")
		h.edit("-A INPUT -p udp -j THEIRS")
		h.edit("-A INPUT -m comment --comment", "two\n-A INPUT lines, \"quoted\"")
		h.edit("-A THEIRS -m comment --comment", "not fairlead:test:0123456789abcdef")
		h.edit("-t mangle -A PREROUTING -j MARK --set-mark 1")
		neighbour, its := h.driver("test2"), Chain{Family: h.family, Table: Filter, Name: "in", Hooks: []Hook{Input}, Rules: rules("-j RETURN")}
		h.apply(neighbour, its)
		theirs := h.dump()

		d := h.driver("test")
		h.apply(d, h.sample()...)
		writes := h.stats(neighbour).Writes
		if h.apply(neighbour, its); h.stats(neighbour).Writes != writes {
			t.Error("two owners fight for the top of a chain")
		}

		// The mangle chain left the configuration while no driver ran.
		d = h.driver("test")
		h.apply(d, h.sample()[:2]...)
		if dump := h.dump(); strings.Contains(dump, "FL-test-mark") || !strings.Contains(dump, "FL-test-in") {
			t.Errorf("after a restart without the chain \"mark\":\n%s", dump)
		}

		h.edit("-A THEIRS -j FL-test-count")
		h.apply(h.driver("test"))
		if dump := h.dump(); !strings.Contains(dump, "-A THEIRS -j FL-test-count") || strings.Contains(dump, "-A FL-test-") {
			t.Errorf("a chain that an operator jumps to should stay, empty:\n%s", dump)
		}
		h.edit("-D THEIRS -j FL-test-count")
		h.apply(h.driver("test"))
		if diff := cmp.Diff(theirs, h.dump()); diff != "" {
			t.Error(diff)
		}
	})
}

func TestDamageIsRepairedAndCounted(t *testing.T) {
	everyKind(t, func(t *testing.T, h host) {
		d := h.driver("test")
		h.apply(d, h.sample()...)
		intact := h.dump()
		forge := "-R FL-test-count 1 -j DROP -m comment --comment " + h.tag("FL-test-count")
		forgeJump := "-R INPUT 1 -p udp -j FL-test-in -m comment --comment " + h.tag("INPUT")
		for _, damage := range []string{
			forge, forgeJump,
			"-D FL-test-in 2", "-I FL-test-in 1 -j DROP", "-D INPUT 1", "-F; -X", "-t mangle -F; -t mangle -X",
			"-A INPUT -j FL-test-in -m comment --comment " + h.tag("INPUT"),
		} {
			repairs := h.stats(d).Repairs
			for command := range strings.SplitSeq(damage, ";") {
				h.edit(command)
			}
			h.apply(d, h.sample()...)
			if diff := cmp.Diff(intact, h.dump()); diff != "" || h.stats(d).Repairs == repairs {
				t.Errorf("after %q, repairs went from %d to %d\n%s", damage, repairs, h.stats(d).Repairs, diff)
			}
		}

		h.edit(forge)
		h.edit(forgeJump)
		d = h.driver("test")
		h.apply(d, h.sample()...)
		if diff := cmp.Diff(intact, h.dump()); diff != "" {
			t.Errorf("after edits made while no driver ran:\n%s", diff)
		}

		h.edit("-I INPUT 1 -j DROP")
		h.apply(d, h.sample()...)
		if dump := h.dump(); strings.Index(dump, "-A INPUT -m comment") > strings.Index(dump, "-A INPUT -j DROP") {
			t.Errorf("our jump should be ahead of the operator's rule again:\n%s", dump)
		}
	})
}

func TestCountersOutliveChangesToOtherRules(t *testing.T) {
	everyKind(t, func(t *testing.T, h host) {
		d, chains := h.driver("test"), h.sample()
		h.apply(d, chains...)
		conn, err := h.ListenPacket("udp", net.JoinHostPort(h.pick("127.0.0.1", "::1"), "7000"))
		labtest.Must(t, err)
		defer conn.Close()
		for range 3 {
			_, sendErr := conn.WriteTo([]byte("ping"), conn.LocalAddr())
			_, _, err := conn.ReadFrom(make([]byte, 4))
			labtest.Must(t, sendErr, err)
		}
		// ip6tables-nft-restore 1.8.9 ignores the counters that it is given, so there only another chain changes.
		changed := &chains[1]
		if h.flavor == NFT && h.family == IPv6 {
			changed = &chains[0]
		}
		changed.Rules = append(changed.Rules, Rule{"-j", "DROP"})
		h.apply(d, chains...)
		want := RuleStats{Family: h.family, Table: Filter, Chain: "count", Packets: 3, Bytes: 3 * map[Family]uint64{IPv4: 32, IPv6: 52}[h.family]}
		for _, s := range []Stats{d.LastStats(), h.stats(d)} {
			if !slices.Contains(s.Rules, want) || s.Repairs != 0 {
				t.Errorf("got %+v, want no repair and %+v", s, want)
			}
		}
	})
}

func TestARefusedRuleIsNamedAndItsTableStays(t *testing.T) {
	everyKind(t, func(t *testing.T, h host) {
		d, chains := h.driver("test"), h.sample()
		h.apply(d, chains...)
		before := h.dump()
		chains[0].Rules = rules("-j count")
		chains[1].Rules = rules("-p tcp --dport 80x")
		if err := h.try(d, chains...); err == nil || !strings.Contains(err.Error(), "FL-test-count") || !strings.Contains(err.Error(), "80x") {
			t.Errorf("got %v", err)
		}
		if diff := cmp.Diff(before, h.dump()); diff != "" {
			t.Error(diff)
		}
	})
}

func TestAHeldLockIsAnErrorAndNotAbsence(t *testing.T) {
	h := newHost(t, IPv4, Legacy)
	h.apply(h.driver("test"), h.sample()...)
	before := h.dump()
	lock, err := os.Open(os.Getenv("XTABLES_LOCKFILE"))
	labtest.Must(t, err, unix.Flock(int(lock.Fd()), unix.LOCK_EX))
	defer lock.Close()

	d, err := New(Config{Owner: "test", Flavor: Legacy, LockTimeout: time.Second})
	labtest.Must(t, err)
	// The first has to check the rules that it finds, and the second to write.
	for _, chains := range [][]Chain{h.sample(), nil} {
		if err := h.try(d, chains...); !errors.Is(err, errLocked) {
			t.Errorf("got %v", err)
		}
	}
	labtest.Must(t, unix.Flock(int(lock.Fd()), unix.LOCK_UN))
	h.apply(d, h.sample()...)
	if s := h.stats(d); s.Writes != 0 || h.dump() != before {
		t.Errorf("after %d writes:\n%s", s.Writes, h.dump())
	}
}

func TestRulesFollowTheFlavorThatTheHostUses(t *testing.T) {
	t.Parallel()
	for used, unused := range map[Flavor]Flavor{Legacy: NFT, NFT: Legacy} {
		h := newHost(t, IPv4, used)
		other := host{h.Namespace, t, IPv4, unused}
		other.apply(other.driver("test"), h.sample()...)
		h.edit("-A INPUT -j ACCEPT")

		d, err := New(Config{Owner: "test"})
		labtest.Must(t, err)
		h.apply(d, h.sample()...)
		if got := h.stats(d).Flavor; got != used || !strings.Contains(h.dump(), "FL-test-in") || other.dump() != "" {
			t.Errorf("chose %s\n%s has:\n%s%s has:\n%s", got, used, h.dump(), unused, other.dump())
		}
	}
}

func TestATableThatIptablesCannotReadIsNotTakenForEmpty(t *testing.T) {
	t.Parallel()
	h, nft := newHost(t, IPv4, NFT), labtest.NeedTool(t, "nft")
	d := h.driver("test")
	h.apply(d, h.sample()...)
	_, err := h.Run(t.Context(), nft, "add rule ip filter INPUT ct state vmap { established : accept }")
	labtest.Must(t, err)
	if err := h.try(d, h.sample()...); err == nil || !strings.Contains(err.Error(), "table filter holds nftables rules") {
		t.Errorf("got %v", err)
	}
}
