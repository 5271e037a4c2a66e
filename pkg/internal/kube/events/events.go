// Package events makes one Event on the Node of each trouble that the agent tells of.
package events

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"time"

	v1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"ip-masq/pkg/internal/store/nodestatus"
)

const (
	poll = 500 * time.Millisecond
	// A whole fleet may be retrying.
	retryAfter  = 15 * time.Second
	callTimeout = 10 * time.Second
	// maxUnsent bounds what piles up while the API server is away.
	maxUnsent = 100
	component = "ip-masq"
)

// Namespace is where Kubernetes keeps the Events of Nodes.
const Namespace = metav1.NamespaceDefault

// Creator is the part of the typed client that is used.
type Creator interface {
	Create(context.Context, *v1.Event, metav1.CreateOptions) (*v1.Event, error)
}

// Publisher tells of one node.
type Publisher struct {
	// Events is a client for Namespace.
	Events    Creator
	NodeName  string
	StatusDir string
	Log       *slog.Logger

	// seen holds the troubles of the last reading, and unsent those with no Event yet.
	seen, unsent []*v1.Event
	retryAt      time.Time
}

// Run returns when ctx ends.
func (p *Publisher) Run(ctx context.Context) {
	for tick := time.Tick(poll); ; {
		err := p.collect()
		if time.Now().After(p.retryAt) {
			if err = errors.Join(err, p.send(ctx)); err != nil && ctx.Err() == nil {
				p.Log.Warn("cannot report as Events; will try again", "error", err)
				p.retryAt = time.Now().Add(retryAfter)
			}
		}
		select {
		case <-ctx.Done():
			return
		case <-tick:
		}
	}
}

func (p *Publisher) collect() error {
	status, err := nodestatus.Read(p.StatusDir)
	if err != nil {
		return err
	}
	var now []*v1.Event
	for _, trouble := range status.Troubles {
		event := p.eventOf(trouble)
		if !slices.ContainsFunc(p.seen, func(old *v1.Event) bool { return old.Name == event.Name }) {
			p.unsent = append(p.unsent, event)
		}
		now = append(now, event)
	}
	p.seen, p.unsent = now, p.unsent[max(0, len(p.unsent)-maxUnsent):]
	return nil
}

func (p *Publisher) send(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	for len(p.unsent) > 0 {
		if _, err := p.Events.Create(ctx, p.unsent[0], metav1.CreateOptions{}); err != nil && !apierrors.IsAlreadyExists(err) {
			return err
		}
		p.unsent = p.unsent[1:]
	}
	return nil
}

// eventOf gives a trouble the same name each time, so that no restart or retry doubles it.
func (p *Publisher) eventOf(t nodestatus.Trouble) *v1.Event {
	digest := sha256.Sum256(fmt.Appendln(nil, p.NodeName, t.Reason, t.Since.UnixNano(), t.Message))
	return &v1.Event{
		ObjectMeta: metav1.ObjectMeta{Name: fmt.Sprintf("%s.%x", component, digest[:10]), Namespace: Namespace},
		// The name stands for the UID, as in kubelet's Events, and kubectl describe looks for that.
		InvolvedObject: v1.ObjectReference{APIVersion: "v1", Kind: "Node", Name: p.NodeName, UID: types.UID(p.NodeName)},
		Type:           v1.EventTypeWarning,
		Reason:         string(t.Reason),
		Message:        t.Line(),
		Source:         v1.EventSource{Component: component, Host: p.NodeName},
		FirstTimestamp: metav1.NewTime(t.Since),
		LastTimestamp:  metav1.NewTime(t.Since),
		Count:          1,
	}
}
