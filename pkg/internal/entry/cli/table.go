package cli

import (
	"cmp"
	"io"
	"strings"
	"text/tabwriter"
)

// table aligns rows under a header. Every cell is made safe, and an empty one
// shows as "-" so that awk still counts the columns.
type table struct{ rows []string }

func newTable(header ...string) *table {
	t := &table{}
	t.add(header...)
	return t
}

func (t *table) add(cells ...string) {
	shown := make([]string, len(cells))
	for i, cell := range cells {
		shown[i] = cmp.Or(safe(cell), "-")
	}
	t.rows = append(t.rows, strings.Join(shown, "\t")+"\n")
}

func (t *table) print(w io.Writer) error {
	var aligned strings.Builder
	const gap = 3
	columns := tabwriter.NewWriter(&aligned, 0, 0, gap, ' ', 0)
	if _, err := io.WriteString(columns, strings.Join(t.rows, "")); err != nil {
		return err
	}
	if err := columns.Flush(); err != nil {
		return err
	}
	// Painted after aligning: tabwriter would count the colour codes as width.
	header, body, _ := strings.Cut(aligned.String(), "\n")
	_, err := io.WriteString(w, colorsFor(w).bold(header)+"\n"+body)
	return err
}
