package events

import (
	"context"
	"errors"
	"log/slog"
	"os"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"
	"unicode/utf8"

	. "github.com/onsi/gomega"
	v1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"ip-masq/pkg/internal/store/nodestatus"
)

type server struct {
	sync.Mutex
	away     bool
	messages map[string]string
}

func (s *server) Create(_ context.Context, e *v1.Event, _ metav1.CreateOptions) (*v1.Event, error) {
	s.Lock()
	defer s.Unlock()
	if s.away {
		return nil, errors.New("connection refused")
	}
	if _, exists := s.messages[e.Name]; exists {
		return nil, apierrors.NewAlreadyExists(v1.Resource("events"), e.Name)
	}
	s.messages[e.Name] = e.Message
	return e, nil
}

func TestEachTroubleGivesOneEventThroughOutagesAndRestarts(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		g := NewWithT(t)
		folder, err := os.OpenRoot(t.TempDir())
		g.Expect(err).NotTo(HaveOccurred())
		defer func() { _ = folder.Close() }()
		api := &server{away: true, messages: map[string]string{}}
		start := func() {
			go (&Publisher{Events: api, NodeName: "a", StatusDir: folder.Name(), Log: slog.New(slog.DiscardHandler)}).Run(t.Context())
		}
		tell := func(message string) {
			trouble := nodestatus.Trouble{Reason: nodestatus.BadPolicy, Message: message, Since: time.Now()}
			g.Expect(nodestatus.Write(folder, nodestatus.Status{Troubles: []nodestatus.Trouble{trouble}})).To(Succeed())
			time.Sleep(time.Minute)
		}

		start()
		tell("over before the server is back")
		tell("lasting")
		api.Lock()
		api.away = false
		api.Unlock()
		start()
		time.Sleep(time.Minute)
		tell("lasting")
		api.Lock()
		defer api.Unlock()
		g.Expect(api.messages).To(ConsistOf("over before the server is back", "lasting", "lasting"))
	})
}

func TestAMessageIsOneShortLine(t *testing.T) {
	g := NewWithT(t)
	g.Expect(nodestatus.Trouble{Message: "a\nb\x1b[2J"}.Line()).To(Equal("a b [2J"))
	const maxMessage = 1024
	long := nodestatus.Trouble{Message: strings.Repeat("ü", maxMessage)}.Line()
	g.Expect(len(long)).To(BeNumerically("<=", maxMessage))
	g.Expect(utf8.ValidString(long)).To(BeTrue())
}
