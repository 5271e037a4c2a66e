package fakeapi

import (
	"cmp"
	"net/http"
	"slices"
	"strconv"
	"strings"

	v1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/serializer/streaming"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/client-go/kubernetes/scheme"
	restwatch "k8s.io/client-go/rest/watch"
)

// request is one list or watch.
type request struct {
	*http.Request
	fields  fields.Selector
	labels  labels.Selector
	format  runtime.SerializerInfo
	encoder runtime.Encoder
}

func (r request) selects(o Object) bool {
	if o == nil || keyOf(o).resource != r.PathValue("resource") {
		return false
	}
	set := fields.Set{"metadata.name": o.GetName()}
	if pod, isPod := o.(*v1.Pod); isPod {
		set["spec.nodeName"] = pod.Spec.NodeName
	}
	return r.fields.Matches(set) && r.labels.Matches(labels.Set(o.GetLabels()))
}

// eventOf returns nil for a change that the request does not see. An object that stops matching is deleted to it.
func (r request) eventOf(c change) *watch.Event {
	switch was, is := r.selects(c.before), r.selects(c.after); {
	case was && is:
		return &watch.Event{Type: watch.Modified, Object: c.after}
	case is:
		return &watch.Event{Type: watch.Added, Object: c.after}
	case was:
		return &watch.Event{Type: watch.Deleted, Object: cmp.Or(c.after, c.before)}
	}
	return nil
}

func (s *Server) serve(w http.ResponseWriter, raw *http.Request) {
	selector, err := fields.ParseSelector(raw.FormValue("fieldSelector"))
	byLabels, badLabels := labels.Parse(raw.FormValue("labelSelector"))
	accepted, _, _ := strings.Cut(raw.Header.Get("Accept"), ",")
	format, known := runtime.SerializerInfoForMediaType(scheme.Codecs.SupportedMediaTypes(), accepted)
	if err != nil || badLabels != nil || !known {
		http.Error(w, "bad selector or Accept", http.StatusBadRequest)
		return
	}
	r := request{raw, selector, byLabels, format, scheme.Codecs.EncoderForVersion(format.Serializer, v1.SchemeGroupVersion)}
	if r.PathValue("resource") == rows {
		s.mu.Lock()
		defined := s.definesRows
		s.mu.Unlock()
		if !defined {
			refuse(w, key{resource: rows}.notFound())
			return
		}
		r.encoder = unstructured.UnstructuredJSONScheme
	}
	w.Header().Set("Content-Type", format.MediaType)
	if r.FormValue("watch") == "true" {
		s.watch(w, r)
	} else if err := s.list(w, r); err != nil {
		http.Error(w, err.Error(), http.StatusInternalServerError)
	}
}

// list ignores the limit at resource version 0, as the real server does. Every
// page has the first one's version, so the watch brings what changed meanwhile.
func (s *Server) list(w http.ResponseWriter, r request) error {
	version, after, continued := strings.Cut(r.FormValue("continue"), " ")
	place := func(o runtime.Object) string { return o.(Object).GetNamespace() + "/" + o.(Object).GetName() }
	var items []runtime.Object
	s.mu.Lock()
	if !continued {
		version = strconv.Itoa(len(s.events))
	}
	for _, o := range s.objects {
		if r.selects(o) && place(o) > after {
			items = append(items, o)
		}
	}
	s.mu.Unlock()
	slices.SortFunc(items, func(a, b runtime.Object) int { return strings.Compare(place(a), place(b)) })

	head := metav1.ListMeta{ResourceVersion: version}
	if limit, _ := strconv.Atoi(r.FormValue("limit")); limit > 0 && limit < len(items) && r.FormValue("resourceVersion") != "0" {
		items, head.Continue = items[:limit], version+" "+place(items[limit-1])
	}
	list := map[string]runtime.Object{
		"pods": &v1.PodList{ListMeta: head}, "namespaces": &v1.NamespaceList{ListMeta: head}, "nodes": &v1.NodeList{ListMeta: head},
		"configmaps": &v1.ConfigMapList{ListMeta: head},
		rows:         &unstructured.UnstructuredList{Object: map[string]any{"apiVersion": rowGroup, "kind": "IPMasqNodeList", "metadata": map[string]any{"resourceVersion": version}}},
	}[r.PathValue("resource")]
	if err := meta.SetList(list, items); err != nil {
		return err
	}
	return r.encoder.Encode(list, w)
}

func (s *Server) watch(w http.ResponseWriter, r request) {
	stream := r.format.StreamSerializer
	out := restwatch.NewEncoder(streaming.NewEncoder(stream.NewFrameWriter(w), stream.Serializer), r.encoder)
	next, _ := strconv.Atoi(r.FormValue("resourceVersion"))
	name := r.PathValue("resource") + "?" + r.fields.String() + r.labels.String()
	s.mu.Lock()
	s.watching[name]++
	expired := next < s.compacted
	s.mu.Unlock()
	defer func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		s.watching[name]--
	}()
	if expired {
		_ = out.Encode(&watch.Event{Type: watch.Error, Object: &apierrors.NewResourceExpired("too old").ErrStatus})
		return
	}
	for sent := 0; ; {
		s.mu.Lock()
		events, news := s.events[next:], s.news
		s.sent, sent = s.sent+sent, 0
		s.mu.Unlock()
		for _, c := range events {
			if event := r.eventOf(c); event != nil {
				// The encoder sets the object's kind for a moment, and other watches share it.
				_ = out.Encode(event.DeepCopy()) // a client that has left shows below
				sent++
			}
		}
		next += len(events)
		_ = http.NewResponseController(w).Flush()
		if sent > 0 {
			continue
		}
		select {
		case <-news:
		case <-r.Context().Done():
			return
		}
	}
}
