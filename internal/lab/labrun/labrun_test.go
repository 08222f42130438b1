package main

import (
	"errors"
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
)

// framed marks lines as -test.v=test2json does.
func framed(lines ...string) string {
	var out strings.Builder
	for _, line := range lines {
		if !strings.HasPrefix(line, " ") {
			out.WriteByte(0x16)
		}
		out.WriteString(line + "\n")
	}
	return out.String()
}

func TestOnlyCleanPassesPass(t *testing.T) {
	exit1 := errors.New("exit status 1")
	good := framed("=== RUN   TestGood", "    quiet", "--- PASS: TestGood (1.50s)")
	for name, c := range map[string]struct {
		output       string
		exit         error
		totals, show string
	}{
		"pass": {good + framed("PASS"), nil, "1 passed, 0 failed", "1.5s ipvs TestGood"},
		"failure": {
			good + framed("=== RUN   TestBad", "    the cause", "--- FAIL: TestBad (0.00s)", "FAIL"),
			exit1, "1 passed, 1 failed", "the cause",
		},
		"skip": {
			good + framed("=== RUN   TestShy", "    needs root", "--- SKIP: TestShy (0.00s)", "PASS"),
			nil, "1 passed, 1 failed", "needs root",
		},
		"skipped subtest": {
			framed("=== RUN   TestA", "=== RUN   TestA/b", "--- SKIP: TestA/b (0.00s)", "--- PASS: TestA (0.00s)", "PASS"),
			nil, "1 passed, 1 failed", "FAIL (skipped) ipvs TestA/b",
		},
		"time-out":              {good + framed("=== RUN   TestSlow") + "panic: test timed out\n", exit1, "1 passed, 2 failed", "timed out"},
		"failure after the end": {good + framed("PASS") + "leaked\n", exit1, "1 passed, 1 failed", "leaked"},
		"early exit":            {"", nil, "0 passed, 1 failed", "did not finish"},
	} {
		t.Run(name, func(t *testing.T) {
			events, err := goTool(t.Context(), strings.NewReader(c.output), "tool", "test2json", "-t")
			if err != nil {
				t.Fatal(err)
			}
			var report strings.Builder
			var s summary
			s.add(&report, "ipvs", time.Second, judge(events, c.exit))
			err = s.close(&report)
			got := report.String()
			if (err == nil) != (name == "pass") || !strings.HasSuffix(got, "\n"+c.totals+"\n") ||
				!strings.Contains(got, c.show) || strings.Contains(got, "quiet") {
				t.Errorf("want %q and %q; got error %v and:\n%s", c.totals, c.show, err, got)
			}
		})
	}
}

func TestEachFunctionRunsWhereItBelongs(t *testing.T) {
	var source string
	for _, name := range strings.Fields("TestMain TestA TestGuestB FuzzC Example BenchmarkD BenchmarkGuestE helper") {
		source += "func " + name + "() {}\n"
	}
	pkgs := []pkg{{path: "fairlead/p", functions: functionsIn(source)}, {path: "fairlead/untested"}}
	for _, c := range []struct {
		kind  kind
		match string
		want  []string
	}{
		{tests, ".", []string{"p -test.run=^(TestA|FuzzC|Example)$", "p (guest) -test.run=^(TestGuestB)$"}},
		{tests, "A$/ipv6", []string{"p -test.run=^(TestA)$/ipv6"}},
		{guestTests, ".", []string{"p (guest) -test.run=^(TestGuestB)$"}},
		{benchmarks, ".", []string{"p -test.bench=^(BenchmarkD)$", "p (guest) -test.bench=^(BenchmarkGuestE)$"}},
		{guestTests, "TestA", nil},
		{tests, "(", nil},
	} {
		jobs, err := plan(pkgs, c.kind, c.match, time.Minute)
		var got []string
		for _, j := range jobs {
			got = append(got, j.String()+" "+j.flags[len(j.flags)-1])
		}
		if diff := cmp.Diff(c.want, got); diff != "" || (err != nil) != (c.want == nil) {
			t.Errorf("kind %d, %q: error %v\n%s", c.kind, c.match, err, diff)
		}
	}
}

func TestNamesakesCompileApart(t *testing.T) {
	var jobs []job
	for _, path := range []string{"a/x", "a/x", "y", "b/x"} {
		jobs = append(jobs, job{pkg: pkg{path: path}})
	}
	if diff := cmp.Diff([][]string{{"a/x", "y"}, {"b/x"}}, batches(jobs)); diff != "" {
		t.Error(diff)
	}
}

func TestOutputSplitsByPackage(t *testing.T) {
	stream := "one\n" + fmt.Sprintf(trailerFormat, 0) + "two\nno end" + fmt.Sprintf(trailerFormat, 2) + "cut off"
	for _, size := range []int{1, 7, len(stream)} {
		var got []string
		s := &splitter{done: func(output []byte, exit error) { got = append(got, fmt.Sprintf("%s: %v", output, exit)) }}
		for i := 0; i < len(stream); i += size {
			fmt.Fprint(s, stream[i:min(i+size, len(stream))])
		}
		s.flush(errors.New("crash"))
		if diff := cmp.Diff([]string{"one\n: <nil>", "two\nno end: exit status 2", "cut off: crash"}, got); diff != "" {
			t.Errorf("writes of %d bytes: %s", size, diff)
		}
	}
}
