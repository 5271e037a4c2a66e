package nodelock

import (
	"fmt"
	"os"
	"path/filepath"
	"testing"
	"time"

	"golang.org/x/sys/unix"
)

func TestWaitsThatWereGivenUpHoldNothing(t *testing.T) {
	dir := t.TempDir()
	holder, err := Take(dir, "first")
	if err != nil {
		t.Fatal(err)
	}
	const waits = 5
	ended, givenUp := make(chan struct{}, waits), make(chan struct{})
	for range waits {
		file, err := os.Open(holder.File.Name())
		if err != nil {
			t.Fatal(err)
		}
		go func() {
			await(file, unix.LOCK_EX, make(chan error), givenUp)
			ended <- struct{}{}
		}()
	}
	close(givenUp)
	for range waits - 1 {
		select {
		case <-ended:
		case <-time.After(time.Minute):
			t.Fatal("more than one thread is stuck in flock")
		}
	}
	holder.Release()
	<-ended
	if next, err := os.Open(filepath.Join(dir, "lock")); err != nil || unix.Flock(int(next.Fd()), unix.LOCK_EX|unix.LOCK_NB) != nil {
		t.Errorf("got %+v, %v", next, err)
	}
}

func TestANoteReplacesTheLastOneWhole(t *testing.T) {
	lock, err := Take(t.TempDir(), "sync of a network with a long name")
	if err != nil {
		t.Fatal(err)
	}
	defer lock.Release()
	lock.Note("gc")
	want := fmt.Sprintf(`process %d (ip-masq "gc")`, os.Getpid())
	if got := describeHolder(lock.File, readNote(lock.File)); got != want {
		t.Errorf("got %s, want %s", got, want)
	}
}
