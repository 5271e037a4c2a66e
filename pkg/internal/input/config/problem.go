package config

import (
	"fmt"
	"strconv"
	"strings"
	"unicode/utf8"

	"ip-masq/pkg/internal/base/refusal"
	"ip-masq/pkg/policy"
)

// Error is input that cannot be used. It unwraps to a refusal.
type Error struct {
	policy.Origin
	Message string       `json:"message"`
	Remedy  string       `json:"remedy"`
	Kind    refusal.Kind `json:"-"`
}

func (e *Error) Error() string { return e.Unwrap().Error() }

// Unwrap puts the origin into the message.
func (e *Error) Unwrap() error {
	return refusal.New(e.Kind, located(e.Origin, e.Message), e.Remedy)
}

func invalid(at policy.Origin, message, remedy string) *Error {
	return &Error{Origin: at, Message: message, Remedy: remedy}
}

func badValue(at policy.Origin, key, value, remedy string) *Error {
	return invalid(at, fmt.Sprintf("invalid %s %s", key, quote(value)), remedy)
}

// Warning is input that was used, but may not mean what its author wanted.
type Warning struct {
	policy.Origin
	Message string `json:"message"`
}

func (w Warning) String() string { return located(w.Origin, w.Message) }

// Place renders an origin as file:line, safe for a terminal or a log.
func Place(at policy.Origin) string {
	file := at.File
	if quoted := strconv.Quote(file); quoted[1:len(quoted)-1] != file {
		file = quoted
	}
	if at.Line == 0 {
		return file
	}
	return file + ":" + strconv.Itoa(at.Line)
}

func located(at policy.Origin, message string) string {
	if at.File == "" {
		return message
	}
	return Place(at) + ": " + message
}

// quote makes the user's text short and inert enough for a message.
func quote(text string) string {
	const longest = 80
	if utf8.RuneCountInString(text) > longest {
		return fmt.Sprintf("%.*q...", longest, text)
	}
	return strconv.Quote(text)
}

// nearMiss returns the known key that is closest to key, if it is within two
// edits of it. Letter case does not count.
func nearMiss(key string, known []string) (string, bool) {
	const tolerance = 2
	best, bestDistance := "", tolerance+1
	for _, candidate := range known {
		if gap := utf8.RuneCountInString(key) - len(candidate); gap > tolerance || gap < -tolerance {
			continue
		}
		if d := editDistance([]rune(strings.ToLower(key)), []rune(strings.ToLower(candidate))); d < bestDistance {
			best, bestDistance = candidate, d
		}
	}
	return best, best != ""
}

func editDistance(a, b []rune) int {
	row := make([]int, len(b)+1)
	for j := range row {
		row[j] = j
	}
	for i := range a {
		diagonal := row[0]
		row[0] = i + 1
		for j := range b {
			replace := diagonal
			if a[i] != b[j] {
				replace++
			}
			diagonal, row[j+1] = row[j+1], min(replace, row[j+1]+1, row[j]+1)
		}
	}
	return row[len(b)]
}
