// Package buildinfo says which build of Fairlead is running.
package buildinfo

import "runtime/debug"

// version is set by the linker in packaged builds.
var version string

// Version returns the release's version, else the one that Go derived from the checkout, else "devel".
func Version() string {
	if version != "" {
		return version
	}
	if info, ok := debug.ReadBuildInfo(); ok && info.Main.Version != "" && info.Main.Version != "(devel)" {
		return info.Main.Version
	}
	return "devel"
}
