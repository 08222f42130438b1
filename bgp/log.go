package bgp

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"os"
	"slices"
	"sync"
	"sync/atomic"
	"syscall"

	gobgplog "github.com/osrg/gobgp/v3/pkg/log"
	packet "github.com/osrg/gobgp/v3/pkg/packet/bgp"

	"fairlead/internal/wait"
)

// journal passes one session's GoBGP log on to slog. It also keeps what GoBGP
// tells nobody but its logger: the reason for the last failure, and that routes have left.
type journal struct {
	log *slog.Logger
	// changed is woken when there is a failure, and when updated is set.
	changed chan<- struct{}
	// updated says that routes have been sent on the present connection.
	updated atomic.Bool

	mu      sync.Mutex
	failure string
}

// The session reports its own ups and downs, once each. GoBGP repeats its account
// of them at every retry, so that is for debugging.

func (j *journal) Debug(msg string, f gobgplog.Fields) { j.record(slog.LevelDebug, msg, f) }
func (j *journal) Info(msg string, f gobgplog.Fields)  { j.record(slog.LevelDebug, msg, f) }
func (j *journal) Warn(msg string, f gobgplog.Fields)  { j.record(slog.LevelWarn, msg, f) }
func (j *journal) Error(msg string, f gobgplog.Fields) { j.record(slog.LevelError, msg, f) }
func (j *journal) Fatal(msg string, f gobgplog.Fields) { j.Panic(msg, f) }
func (j *journal) SetLevel(gobgplog.LogLevel)          {}

// Panic must not return: GoBGP calls it where it cannot go on.
func (j *journal) Panic(msg string, f gobgplog.Fields) {
	j.record(slog.LevelError, msg, f)
	panic("gobgp: " + msg)
}

// GetLevel asks for everything, as failures to connect are logged at no other level.
func (j *journal) GetLevel() gobgplog.LogLevel { return gobgplog.DebugLevel }

func (j *journal) record(level slog.Level, msg string, fields gobgplog.Fields) {
	switch failure := explain(msg, fields); {
	case failure != "":
		j.setFailure(failure)
		wait.Wake(j.changed)
		level = slog.LevelDebug
	case msg == "try to connect":
		j.setFailure("") // an earlier attempt's failure does not explain this one's
		j.updated.Store(false)
	case msg == "sent update" && !j.updated.Swap(true):
		wait.Wake(j.changed)
	case fields["Topic"] == "Table" && level == slog.LevelWarn:
		level = slog.LevelDebug // it warns of every route that a router sends and we reject
	}
	ctx := context.Background()
	if !j.log.Enabled(ctx, level) {
		return
	}
	var attrs []slog.Attr
	for _, key := range slices.Sorted(maps.Keys(fields)) {
		attrs = append(attrs, slog.String(key, fmt.Sprint(fields[key])))
	}
	j.log.LogAttrs(ctx, level, "gobgp: "+msg, attrs...)
}

func (j *journal) setFailure(failure string) {
	j.mu.Lock()
	defer j.mu.Unlock()
	j.failure = failure
}

func (j *journal) lastFailure() string {
	j.mu.Lock()
	defer j.mu.Unlock()
	return j.failure
}

// explain puts a log entry that tells of a failure in an operator's words.
func explain(msg string, fields gobgplog.Fields) string {
	switch msg {
	case "failed to connect":
		err, _ := fields["Error"].(error)
		return explainDial(err)
	case "received notification":
		code, _ := fields["Code"].(uint8)
		subcode, _ := fields["Subcode"].(uint8)
		return "the router ended the session: " + packet.NewNotificationErrorCode(code, subcode).String()
	case "sent notification":
		if err, ok := fields["Data"].(error); ok {
			return fmt.Sprintf("we refused the router: %v", err)
		}
		code, _ := fields["Code"].(uint8)
		subcode, _ := fields["Subcode"].(uint8)
		return "we ended the session: " + packet.NewNotificationErrorCode(code, subcode).String()
	default:
		return ""
	}
}

func explainDial(err error) string {
	switch {
	case errors.Is(err, syscall.ECONNREFUSED):
		return "connection refused; check that the router runs BGP on this address and port"
	case errors.Is(err, syscall.ENETUNREACH), errors.Is(err, syscall.EHOSTUNREACH):
		return "no route to the router; check its address, and multihop if it is not directly connected"
	case errors.Is(err, syscall.EADDRNOTAVAIL):
		return "the source is not an address of this host"
	case os.IsTimeout(err):
		return "no answer; check that the router is up, that both ends have the same password and TTL security, and multihop if it is not directly connected"
	default:
		return fmt.Sprintf("cannot connect: %v", err)
	}
}
