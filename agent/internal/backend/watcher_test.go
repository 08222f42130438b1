package backend

import (
	"testing"
	"time"

	"fairlead/internal/lab/labtest"
	"fairlead/internal/site"
)

func TestSettledNumberMatures(t *testing.T) {
	type step struct {
		second        int
		read          uint64 // if not 0, the step reads this number instead of reporting
		cookies, want uint64
	}
	for name, steps := range map[string][]step{
		"nothing read":           {{second: 100}},
		"after the grace":        {{read: 7}, {second: 4}, {second: 5, want: 7}},
		"the newest that is old": {{read: 7}, {second: 2, read: 8}, {second: 4, read: 9}, {second: 8, want: 8}},
		"a repeat keeps its age": {{read: 7}, {second: 4, read: 7}, {second: 5, want: 7}},
		"a lower number resets":  {{read: 7}, {second: 10, read: 3}, {second: 11}, {second: 15, want: 3}},
		"cookies lengthen it": {
			{read: 7}, {second: 5, want: 7}, {second: 100, read: 8}, {second: 110, cookies: 1},
			{second: 120, cookies: 1, want: 7}, {second: 200, read: 9}, {second: 229, cookies: 1, want: 8},
			{second: 230, cookies: 1, want: 9},
		},
		"a flood delays but does not stop it": {
			{read: 7}, {second: 60, read: 8}, {second: 121, read: 9}, {second: 130, cookies: 5, want: 7},
			{second: 190, read: 10}, {second: 191, cookies: 9, want: 8},
		},
	} {
		t.Run(name, func(t *testing.T) {
			w, start := new(Receiver).NewWatcher(5*time.Second), time.Now()
			for _, s := range steps {
				now := start.Add(time.Duration(s.second) * time.Second)
				if s.read != 0 {
					w.Settled(s.read, now)
				} else if got := w.matured(s.cookies, now); got != s.want {
					t.Errorf("at %d s: settled %d, want %d", s.second, got, s.want)
				}
			}
		})
	}
}

func TestRealSYNCookieDelaysTheReport(t *testing.T) {
	h := newHost(t)
	w, start := new(Receiver).NewWatcher(time.Second), time.Now()
	w.Settled(7, start)
	settledAfter := func(d time.Duration) uint64 {
		var usage *site.Usage
		labtest.Must(t, h.backend.Do(func() (err error) {
			usage, err = w.Usage(h.snapshot, "a", start.Add(d))
			return err
		}))
		return usage.Settled
	}
	if got := settledAfter(time.Second); got != 7 {
		t.Fatalf("without cookies: settled %d, want 7", got)
	}
	labtest.Must(t, h.backend.Sysctl("net/ipv4/tcp_syncookies", "2"))
	h.connect(h.listen(":80"), "192.0.2.10:80")
	if got := settledAfter(2 * time.Second); got != 0 {
		t.Errorf("just after a cookie: settled %d, want 0", got)
	}
	if got := settledAfter(cookieLifetime); got != 7 {
		t.Errorf("after a cookie's lifetime: settled %d, want 7", got)
	}
}
