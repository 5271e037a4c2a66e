package selector

import (
	"errors"
	"strings"
)

// The text of each error here is the remedy; the caller adds the value and its place.

const (
	longestName, longestPrefix = 63, 253

	lowerAlphanumerics = "abcdefghijklmnopqrstuvwxyz0123456789"
	alphanumerics      = lowerAlphanumerics + "ABCDEFGHIJKLMNOPQRSTUVWXYZ"
	nameRule           = "at most 63 letters, digits and -_. with a letter or digit at each end"
)

// ParseOperator minds the letter case, as Kubernetes does.
func ParseOperator(text string) (Operator, error) {
	switch operator := Operator(text); operator {
	case In, NotIn, Exists, DoesNotExist:
		return operator, nil
	}
	return "", errors.New("use In, NotIn, Exists or DoesNotExist")
}

// TakesValues reports whether the operator needs values. The others may have none.
func (o Operator) TakesValues() bool { return o == In || o == NotIn }

// CheckKey accepts what Kubernetes does as a label's key.
func CheckKey(key string) error {
	prefix, name, hasPrefix := strings.Cut(key, "/")
	if !hasPrefix {
		name = key
	}
	if !isName(name) || hasPrefix && !isDomain(prefix) {
		return errors.New("use a label's key, such as app or app.kubernetes.io/name: " + nameRule + ", after a lower-case domain and a / if any")
	}
	return nil
}

// CheckValue accepts what Kubernetes does as a label's value.
func CheckValue(value string) error {
	if value != "" && !isName(value) {
		return errors.New("use a label's value: " + nameRule + "; a selector has no globs")
	}
	return nil
}

func isName(text string) bool { return len(text) <= longestName && isWord(text, alphanumerics, "-_.") }

func isDomain(text string) bool {
	for part := range strings.SplitSeq(text, ".") {
		if !isWord(part, lowerAlphanumerics, "-") {
			return false
		}
	}
	return len(text) <= longestPrefix
}

// isWord reports whether text is of letters, with joiners only between them.
func isWord(text, letters, joiners string) bool {
	return text != "" && strings.Trim(text, joiners) == text && strings.Trim(text, letters+joiners) == ""
}
