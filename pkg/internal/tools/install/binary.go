package install

import (
	"bytes"
	"crypto/sha256"
	"fmt"
	"io"
	"math"
	"os"
	"path/filepath"
)

// Binary is the program to install, held open so that it outlasts a chroot.
type Binary struct {
	file   *os.File
	digest []byte
}

// OpenBinary opens the program at path.
func OpenBinary(path string) (*Binary, error) {
	file, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	digest, err := digestOf(file)
	if err != nil {
		_ = file.Close()
		return nil, err
	}
	return &Binary{file, digest}, nil
}

// Close releases the program's file, which was only read.
func (b *Binary) Close() { _ = b.file.Close() }

func (b *Binary) isAt(path string) bool {
	if info, err := os.Stat(path); err != nil || !info.Mode().IsRegular() || info.Mode()&0o100 == 0 {
		return false
	}
	installed, err := OpenBinary(path)
	if err != nil {
		return false
	}
	defer installed.Close()
	return bytes.Equal(installed.digest, b.digest)
}

// copyTo replaces path in one step, so a runtime runs the old program or the new.
func (b *Binary) copyTo(path string) error {
	if err := os.MkdirAll(filepath.Dir(path), 0o755); err != nil {
		return err
	}
	pending, err := newPendingFile(path, 0o755)
	if err != nil {
		return err
	}
	defer pending.Cleanup() //nolint:errcheck // a stray dot file harms nothing
	if _, err := io.Copy(pending, io.NewSectionReader(b.file, 0, math.MaxInt64)); err != nil {
		return fmt.Errorf("copying the program to %s: %w", path, err)
	}
	return pending.CloseAtomicallyReplace()
}

func digestOf(r io.Reader) ([]byte, error) {
	hash := sha256.New()
	_, err := io.Copy(hash, r)
	return hash.Sum(nil), err
}
