// Package harness makes throwaway hosts on which Ginkgo specs run real
// container runtimes.
//
// A [Host] has its own network, mount, PID, UTS, IPC and cgroup namespaces,
// and its only link leads to an [Outside], whose listeners report the source
// address that they saw. Neither has a link to the machine's own network.
// Both register their own clean-up, and die with the test process.
package harness
