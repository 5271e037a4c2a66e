package flows

import (
	"bytes"
	"encoding/json"
	"log/slog"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"ip-masq/pkg/internal/store/flowlog"
)

const (
	// queueLen is three seconds of 5,000 connections each.
	queueLen   = 15_000
	batchBytes = flowlog.MaxAppend / 4
	// maxName keeps a tenant from pushing others' lines out with a long name.
	maxName = 256
	// A line waits this long for others, to share a write with them.
	gatherFor  = 10 * time.Millisecond
	retryAfter = time.Second
)

// writer stands between the kernel's events and a disk that may stall. What it
// cannot take or write it counts, and tells of in the next line that it can.
type writer struct {
	file  flowlog.File
	limit atomic.Int64
	log   *slog.Logger
	queue chan *Event
	done  chan struct{}

	mutex sync.Mutex
	// gap is the loss that the file does not tell of yet.
	gap *Event
	// warned is when the process's own log last told of a loss.
	warned time.Time
}

func startWriter(path string, limit int64, log *slog.Logger) *writer {
	w := &writer{file: flowlog.File{Path: path}, log: log.With("flowLog", path), queue: make(chan *Event, queueLen), done: make(chan struct{})}
	w.limit.Store(limit)
	go w.run()
	return w
}

// stop lets the writer end once its queue is written.
func (w *writer) stop() { close(w.queue) }

// offer never waits.
func (w *writer) offer(e Event) {
	select {
	case w.queue <- &e:
	default:
		w.loseLines(1, e.Time, "the log took lines more slowly than they came")
	}
}

func (w *writer) loseLines(count int, since time.Time, reason string) {
	gap := gapSince(since, reason)
	gap.Lines = count
	w.lose(gap)
}

func (w *writer) lose(gap Event) {
	w.mutex.Lock()
	w.gap = joinGaps(w.gap, gap)
	warn := time.Since(w.warned) > time.Minute
	if warn {
		w.warned = time.Now()
	}
	w.mutex.Unlock()
	if warn {
		w.log.Warn("the flow log is losing lines", "reason", gap.Reason)
	}
}

// joinGaps returns a gap that covers both. The first may be nil.
func joinGaps(first *Event, second Event) *Event {
	if first == nil {
		return &second
	}
	gap := Gap{Since: first.Since, Lines: first.Lines + second.Lines, Reason: first.Reason}
	if second.Since.Before(gap.Since) {
		gap.Since = second.Since
	}
	const longestReason = 1000
	if !strings.Contains(gap.Reason, second.Reason) && len(gap.Reason) < longestReason {
		gap.Reason += "; " + second.Reason
	}
	return &Event{Time: time.Now().UTC(), Kind: KindLost, Gap: &gap}
}

func (w *writer) run() {
	defer close(w.done)
	defer w.file.Close()
	w.noteDowntime()
	w.log.Info("keeping the flow log")
	var batch bytes.Buffer
	var first *Event
	retry := time.Tick(retryAfter)
	for open := true; ; {
		w.write(&batch, first)
		if !open {
			return
		}
		select {
		case first, open = <-w.queue:
		case <-retry:
			first = nil
		}
		if first != nil && len(w.queue) == 0 {
			time.Sleep(gatherFor)
		}
	}
}

// noteDowntime makes a gap of the time since an earlier writer's last line.
func (w *writer) noteDowntime() {
	r, err := flowlog.Open(w.file.Path)
	if err != nil {
		return // a pipe has no past, and another fault shows at the first write
	}
	defer r.Close()
	if line, found := r.LastLine(); found {
		var last Event
		_ = json.Unmarshal(line, &last) // without its time, the gap has no start
		w.restore(gapSince(last.Time, "nothing was keeping the log"))
	}
}

// restore is lose for a gap that needs no warning.
func (w *writer) restore(gap Event) {
	w.mutex.Lock()
	defer w.mutex.Unlock()
	w.gap = joinGaps(w.gap, gap)
}

func (w *writer) takeGap() (gap *Event) {
	w.mutex.Lock()
	defer w.mutex.Unlock()
	gap, w.gap = w.gap, nil
	return gap
}

// write appends the gap, if there is one, then first and what is queued behind it.
func (w *writer) write(batch *bytes.Buffer, first *Event) {
	batch.Reset()
	lines := json.NewEncoder(batch)
	gap := w.takeGap()
	if gap != nil {
		_ = lines.Encode(gap) // text, addresses and the time always encode
	}
	count, since := 0, time.Now()
	if first != nil {
		since = first.Time
	}
	for e := first; e != nil; e = w.more(batch) {
		e.Name, e.Namespace = e.Name[:min(len(e.Name), maxName)], e.Namespace[:min(len(e.Namespace), maxName)]
		_ = lines.Encode(e)
		count++
	}
	err := w.file.Append(batch.Bytes(), w.limit.Load())
	if err == nil {
		return
	}
	if gap != nil {
		w.restore(*gap)
	}
	w.loseLines(count, since, err.Error())
}

// more returns the next queued event, if there is one and the batch has room.
func (w *writer) more(batch *bytes.Buffer) *Event {
	if batch.Len() >= batchBytes || len(w.queue) == 0 {
		return nil
	}
	return <-w.queue
}
