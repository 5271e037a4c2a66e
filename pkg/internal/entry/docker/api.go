package docker

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/url"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"time"
)

const (
	defaultSocket = "/run/docker.sock"
	// dockerd accepts connections while it restores its containers, and answers only afterwards.
	callTimeout = 10 * time.Second
)

var (
	errNotRunning = errors.New("dockerd is not running")
	errNotFound   = errors.New("it does not exist")
)

// api is the few calls of dockerd's public API that we need. Their paths name no
// version, so each release answers in its own; these fields are in all since 20.10.
type api struct {
	socket string
	client http.Client
}

func newAPI(socket string) *api {
	dial := func(ctx context.Context, _, _ string) (net.Conn, error) {
		return new(net.Dialer).DialContext(ctx, "unix", socket)
	}
	return &api{socket, http.Client{Transport: &http.Transport{DialContext: dial}}}
}

// chosenSocket is the one that the docker command would use.
func chosenSocket() (string, error) {
	host := os.Getenv("DOCKER_HOST")
	path, isLocal := strings.CutPrefix(host, "unix://")
	if host != "" && (!isLocal || !filepath.IsAbs(path)) {
		return "", fmt.Errorf("DOCKER_HOST is %q, which is not a socket on this node; unset it, or use unix:///PATH", host)
	}
	return cmp.Or(path, defaultSocket), nil
}

// daemons lists the processes called dockerd. Ask before connecting: where systemd
// holds the socket, a connection would start a Docker that was stopped on purpose.
func daemons() (pids []string) {
	entries, _ := os.ReadDir("/proc") // with no /proc, nothing else works either
	for _, entry := range entries {
		if name, _ := os.ReadFile("/proc/" + entry.Name() + "/comm"); string(name) == "dockerd\n" {
			pids = append(pids, entry.Name())
		}
	}
	return pids
}

func (a *api) open(ctx context.Context, path string) (io.ReadCloser, error) {
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, "http://docker"+path, nil)
	if err != nil {
		return nil, err
	}
	response, err := a.client.Do(request)
	if failed, ok := errors.AsType[*url.Error](err); ok {
		err = failed.Err
	}
	if err != nil {
		return nil, fmt.Errorf("asking Docker at %s: %w", a.socket, err)
	}
	if response.StatusCode == http.StatusOK {
		return response.Body, nil
	}
	defer func() { _ = response.Body.Close() }()
	err = errNotFound
	if response.StatusCode != http.StatusNotFound {
		var answer struct{ Message string }
		_ = json.NewDecoder(response.Body).Decode(&answer) // the status says enough
		err = fmt.Errorf("%s %q", response.Status, answer.Message)
	}
	return nil, fmt.Errorf("asking Docker for %s: %w", request.URL.Path, err)
}

func get[T any](ctx context.Context, a *api, path string) (answer T, err error) {
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	body, err := a.open(ctx, path)
	if err != nil {
		return answer, err
	}
	defer func() { _ = body.Close() }()
	data, err := io.ReadAll(body)
	if err == nil {
		err = json.Unmarshal(data, &answer)
	}
	if err != nil {
		return answer, fmt.Errorf("reading Docker's answer for %s: %w", path, err)
	}
	return answer, nil
}

func filters(by map[string][]string) string {
	text, _ := json.Marshal(by) // it never fails
	return "filters=" + url.QueryEscape(string(text))
}

type network struct {
	ID, Name, Driver     string
	Internal, ConfigOnly bool
	Options, Labels      map[string]string
	// Containers is filled only for a single network. Its keys are not all containers'.
	Containers map[string]endpoint
}

type endpoint struct{ IPv4Address, IPv6Address string }

// bridge returns "" for a network that has none.
func (n network) bridge() string {
	const idDigits = 12
	if n.Driver != "bridge" || n.ConfigOnly {
		return ""
	}
	return cmp.Or(n.Options["com.docker.network.bridge.name"], "br-"+n.ID[:min(idDigits, len(n.ID))])
}

type container struct {
	ID, ImageID string
	Names       []string
	Labels      map[string]string
}

// name passes over the aliases that links give, such as /web/db.
func (c container) name() string {
	for _, name := range c.Names {
		if strings.LastIndex(name, "/") == 0 {
			return name[1:]
		}
	}
	return ""
}

// containers asks for the list, since inspect waits until a container's start is over.
func (a *api) containers(ctx context.Context, ids []string) (map[string]container, error) {
	const few = 20
	query := ""
	if len(ids) <= few {
		query = "&" + filters(map[string][]string{"id": ids})
	}
	all, err := get[[]container](ctx, a, "/containers/json?all=1"+query)
	byID := map[string]container{}
	for _, c := range all {
		byID[c.ID] = c
	}
	return byID, err
}

func (a *api) imageLabels(ctx context.Context, id string) (map[string]string, error) {
	image, err := get[struct {
		Config struct{ Labels map[string]string }
	}](ctx, a, "/images/"+url.PathEscape(id)+"/json")
	return image.Config.Labels, err
}

// release returns Docker's major version, or 0 for a build that has none.
func (a *api) release(ctx context.Context) (int, error) {
	version, err := get[struct{ Version string }](ctx, a, "/version")
	first, _, _ := strings.Cut(version.Version, ".")
	major, _ := strconv.Atoi(first)
	return major, err
}

// follow calls opened once it listens, and then seen with each event's action, until the stream ends.
func (a *api) follow(ctx context.Context, opened func(), seen func(action string)) error {
	body, err := a.open(ctx, "/events?"+filters(map[string][]string{
		"type": {"container", "network"}, "event": {"start", "rename", "create", "destroy", "connect", "disconnect"},
	}))
	if err != nil {
		return err
	}
	defer func() { _ = body.Close() }()
	opened()
	for events := json.NewDecoder(body); ; {
		var event struct{ Type, Action string }
		if err := events.Decode(&event); err != nil {
			return err
		}
		seen(event.Type + " " + event.Action)
	}
}
