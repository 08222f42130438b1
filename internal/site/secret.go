package site

import "log/slog"

const redacted = "(secret)"

// Secret is a token or password. It prints as a placeholder; convert it to a string to use it.
type Secret string

func (Secret) String() string { return redacted }

// GoString keeps the secret out of %#v.
func (Secret) GoString() string { return redacted }

// LogValue keeps the secret out of logs.
func (Secret) LogValue() slog.Value { return slog.StringValue(redacted) }
