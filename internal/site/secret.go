package site

import (
	"encoding/hex"
	"errors"
	"log/slog"
)

const redacted = "(secret)"

// Secret is a token or password. It prints as a placeholder; convert it to a string to use it.
type Secret string

func (Secret) String() string { return redacted }

// GoString keeps the secret out of %#v.
func (Secret) GoString() string { return redacted }

// LogValue keeps the secret out of logs.
func (Secret) LogValue() slog.Value { return slog.StringValue(redacted) }

// Key is the site's key for the hash of adaptive tables. It prints as a placeholder, but JSON has its bytes.
type Key [16]byte

func (Key) String() string { return redacted }

// GoString keeps the key out of %#v.
func (Key) GoString() string { return redacted }

// LogValue keeps the key out of logs.
func (Key) LogValue() slog.Value { return slog.StringValue(redacted) }

// MarshalText implements encoding.TextMarshaler.
func (k Key) MarshalText() ([]byte, error) { return hex.AppendEncode(nil, k[:]), nil }

// UnmarshalText implements encoding.TextUnmarshaler.
func (k *Key) UnmarshalText(text []byte) error {
	if len(text) != hex.EncodedLen(len(k)) {
		return errors.New("the hash key is not 16 bytes long")
	}
	_, err := hex.Decode(k[:], text)
	return err
}
