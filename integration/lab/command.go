package lab

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

var systemPath = []string{"/usr/local/sbin", "/usr/local/bin", "/usr/sbin", "/usr/bin", "/sbin", "/bin"}

// ErrNotInstalled is wrapped by the error for a program that the machine lacks.
var ErrNotInstalled = errors.New("not installed")

// Command is a program to run in a node.
type Command struct {
	// Args starts with a path, or a name on the node's PATH.
	Args []string
	// Env holds "KEY=value" pairs that overrule the inherited ones, PATH too.
	Env   []string
	Stdin string
}

// Result is how a command ended.
type Result struct {
	Stdout, Stderr string
	// Code is the exit status; -1 if the command was killed or did not start.
	Code int
	// Elapsed runs from just before the fork to the exit.
	Elapsed time.Duration
}

// Err is nil for exit status 0, and else holds all the output.
func (r Result) Err() error {
	if r.Code == 0 {
		return nil
	}
	return fmt.Errorf("exit status %d: %s", r.Code, strings.TrimSpace(r.Stdout+r.Stderr))
}

// Process is a command that runs in the background, until the node halts at
// the latest.
type Process struct {
	cmd            *exec.Cmd
	stdout, stderr syncBuffer
	elapsed        time.Duration
	done           chan struct{}
}

// Start starts a command in the node.
func (n *Node) Start(c Command) (*Process, error) {
	p := &Process{done: make(chan struct{})}
	var started time.Time
	err := n.Do(func() error {
		path, err := lookPath(c.Args[0], n.Path)
		if err != nil {
			return err
		}
		p.cmd = &exec.Cmd{
			Path: path, Args: c.Args, Env: slices.Concat(os.Environ(), n.pathVariable(), c.Env),
			Stdin: strings.NewReader(c.Stdin), Stdout: &p.stdout, Stderr: &p.stderr,
			SysProcAttr: &syscall.SysProcAttr{Setpgid: true},
			WaitDelay:   time.Second, // an orphan may keep the pipes open
		}
		started = time.Now()
		return p.cmd.Start()
	})
	if err != nil {
		return nil, err
	}
	go func() {
		_ = p.cmd.Wait() // ProcessState has the outcome
		p.elapsed = time.Since(started)
		close(p.done)
	}()
	n.mutex.Lock()
	defer n.mutex.Unlock()
	n.processes = append(slices.DeleteFunc(n.processes, (*Process).Exited), p)
	return p, nil
}

// Exec runs a command in the node to its end.
func (n *Node) Exec(c Command) Result {
	p, err := n.Start(c)
	if err != nil {
		return Result{Stderr: err.Error(), Code: -1}
	}
	return p.Wait()
}

// Run returns a command's standard output, and an error unless it exits 0.
func (n *Node) Run(args ...string) (string, error) {
	result := n.Exec(Command{Args: args})
	if err := result.Err(); err != nil {
		return result.Stdout, fmt.Errorf("%s: %w", strings.Join(args, " "), err)
	}
	return result.Stdout, nil
}

// Sh runs a shell script that stops at its first failure.
func (n *Node) Sh(script string) error {
	_, err := n.Run("sh", "-ec", script)
	return err
}

// Tool runs the operator's tool: ip-masq ARGS.
func (n *Node) Tool(args ...string) Result {
	return n.Exec(Command{Args: append([]string{n.Binary}, args...)})
}

func (n *Node) pathVariable() []string {
	return []string{"PATH=" + strings.Join(n.Path, ":")}
}

func lookPath(name string, folders []string) (string, error) {
	if filepath.IsAbs(name) {
		return name, nil
	}
	for _, folder := range folders {
		if path, err := exec.LookPath(filepath.Join(folder, name)); err == nil {
			return path, nil
		}
	}
	return "", fmt.Errorf("%s is %w", name, ErrNotInstalled)
}

// Pid returns the process ID.
func (p *Process) Pid() int { return p.cmd.Process.Pid }

// Signal sends a signal to the process alone, not to its children.
func (p *Process) Signal(signal os.Signal) error { return p.cmd.Process.Signal(signal) }

// Pause returns when every thread has stopped. They run on after SIGSTOP until one of them has taken it.
func (p *Process) Pause() error {
	if err := p.Signal(syscall.SIGSTOP); err != nil {
		return err
	}
	// WNOWAIT leaves an exit for the goroutine that waits for it.
	return unix.Waitid(unix.P_PID, p.Pid(), &unix.Siginfo{}, unix.WSTOPPED|unix.WEXITED|unix.WNOWAIT, nil)
}

// Kill ends the process and its children, and waits for it.
func (p *Process) Kill() {
	if !p.Exited() {
		_ = syscall.Kill(-p.Pid(), syscall.SIGKILL) // it may have just exited
	}
	<-p.done
}

// Exited reports whether the process has ended.
func (p *Process) Exited() bool {
	select {
	case <-p.done:
		return true
	default:
		return false
	}
}

// Output returns what the process has written so far: stdout, then stderr.
func (p *Process) Output() string { return p.stdout.String() + p.stderr.String() }

// Wait waits for the process to end.
func (p *Process) Wait() Result {
	<-p.done
	return Result{Stdout: p.stdout.String(), Stderr: p.stderr.String(), Code: p.cmd.ProcessState.ExitCode(), Elapsed: p.elapsed}
}

type syncBuffer struct {
	mutex  sync.Mutex
	buffer bytes.Buffer
}

func (b *syncBuffer) Write(data []byte) (int, error) {
	b.mutex.Lock()
	defer b.mutex.Unlock()
	return b.buffer.Write(data)
}

func (b *syncBuffer) String() string {
	b.mutex.Lock()
	defer b.mutex.Unlock()
	return b.buffer.String()
}
