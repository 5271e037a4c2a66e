// Package buildinfo holds what the linker knows about this binary.
package buildinfo

// Version is set by the Makefile. It must be a semantic version, because
// Nomad reads one from every program in its cni_path.
var Version = "0.0.0-dev"
