package fakeapi

import (
	"encoding/json"
	"io"
	"net/http"

	jsonpatch "gopkg.in/evanphx/json-patch.v4"
	coordinationv1 "k8s.io/api/coordination/v1"
	v1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/kubernetes/scheme"
)

const (
	rowGroup, rows = "ip-masq.internal/v1", "ipmasqnodes"
	leasesPath     = "/apis/coordination.k8s.io/v1/namespaces/{namespace}/leases"
)

// handler answers with an object or an error, while it has the server to itself.
type handler func(r *http.Request, body []byte) (Object, *apierrors.StatusError)

func (s *Server) routeWrites(mux *http.ServeMux) {
	for pattern, handle := range map[string]handler{
		"GET " + leasesPath + "/{name}":                    s.getLease,
		"PUT " + leasesPath + "/{name}":                    s.write,
		"POST " + leasesPath:                               s.write,
		"POST /api/v1/namespaces/{namespace}/events":       s.write,
		"PATCH /apis/" + rowGroup + "/" + rows + "/{name}": s.patchRow,
	} {
		mux.HandleFunc(pattern, func(w http.ResponseWriter, r *http.Request) {
			body, _ := io.ReadAll(r.Body) // a short one does not decode
			s.mu.Lock()
			o, failure := handle(r, body)
			s.mu.Unlock()
			if failure != nil {
				refuse(w, failure)
				return
			}
			w.Header().Set("Content-Type", "application/json")
			_ = json.NewEncoder(w).Encode(o) // the client tells of an answer that did not come
		})
	}
}

func refuse(w http.ResponseWriter, failure *apierrors.StatusError) {
	failure.ErrStatus.APIVersion, failure.ErrStatus.Kind = "v1", "Status"
	w.Header().Set("Content-Type", "application/json")
	w.WriteHeader(int(failure.ErrStatus.Code))
	_ = json.NewEncoder(w).Encode(failure.ErrStatus) // as above
}

func (k key) notFound() *apierrors.StatusError {
	return apierrors.NewNotFound(schema.GroupResource{Resource: k.resource}, k.name)
}

func (s *Server) getLease(r *http.Request, _ []byte) (Object, *apierrors.StatusError) {
	k := key{"leases", r.PathValue("namespace"), r.PathValue("name")}
	if s.objects[k] == nil {
		return nil, k.notFound()
	}
	return s.objects[k], nil
}

// write refuses an update of any version but the last, on which an election rests.
func (s *Server) write(r *http.Request, body []byte) (Object, *apierrors.StatusError) {
	decoded, _, err := scheme.Codecs.UniversalDeserializer().Decode(body, nil, nil)
	if err != nil {
		return nil, apierrors.NewBadRequest(err.Error())
	}
	o := decoded.(Object)
	k := keyOf(o)
	switch old, resource := s.objects[k], (schema.GroupResource{Resource: k.resource}); {
	case r.Method == http.MethodPost && old != nil:
		return nil, apierrors.NewAlreadyExists(resource, k.name)
	case r.Method == http.MethodPut && old == nil:
		return nil, k.notFound()
	case r.Method == http.MethodPut && old.GetResourceVersion() != o.GetResourceVersion():
		return nil, apierrors.NewConflict(resource, k.name, io.ErrNoProgress)
	}
	s.put(o)
	return o, nil
}

// patchRow takes an apply for the whole row, and a merge for a change to it.
func (s *Server) patchRow(r *http.Request, body []byte) (Object, *apierrors.StatusError) {
	k, row := key{rows, "", r.PathValue("name")}, &unstructured.Unstructured{}
	isMerge := r.Header.Get("Content-Type") == string(types.MergePatchType)
	if !s.definesRows || isMerge && s.objects[k] == nil {
		return nil, k.notFound()
	}
	var err error
	if isMerge {
		stored, _ := json.Marshal(s.objects[k]) // it was decoded from JSON
		body, err = jsonpatch.MergePatch(stored, body)
	}
	if err == nil {
		err = json.Unmarshal(body, &row.Object)
	}
	if err != nil {
		return nil, apierrors.NewBadRequest(err.Error())
	}
	s.rowWrites++
	s.put(row)
	return row, nil
}

// DefineRows installs the resource ipmasqnodes.
func (s *Server) DefineRows() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.definesRows = true
}

// Row returns a Node's IPMasqNode, which is empty if there is none.
func (s *Server) Row(nodeName string) *unstructured.Unstructured {
	s.mu.Lock()
	defer s.mu.Unlock()
	if row, found := s.objects[key{rows, "", nodeName}].(*unstructured.Unstructured); found {
		return row
	}
	return &unstructured.Unstructured{}
}

// RowWrites counts the writes to ipmasqnodes, also those that changed nothing.
func (s *Server) RowWrites() int {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.rowWrites
}

// Lease returns one that is empty if there is none.
func (s *Server) Lease(namespace, name string) *coordinationv1.Lease {
	s.mu.Lock()
	defer s.mu.Unlock()
	if lease, found := s.objects[key{"leases", namespace, name}].(*coordinationv1.Lease); found {
		return lease
	}
	return &coordinationv1.Lease{}
}

// Events returns the messages of a Node's Events that have some reason.
func (s *Server) Events(nodeName, reason string) (messages []string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, o := range s.objects {
		if event, isEvent := o.(*v1.Event); isEvent && event.InvolvedObject.Name == nodeName && event.Reason == reason {
			messages = append(messages, event.Message)
		}
	}
	return messages
}
