package fakeapi

import (
	"fmt"
	"strings"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
)

// The objects here have the bulk of real ones. They share it, so that thousands fit in a test.

var (
	images = func() (list []v1.ContainerImage) {
		const listedByKubelet = 50
		for i := range listedByKubelet {
			name := fmt.Sprint("localhost/platform/team/service-", i)
			list = append(list, v1.ContainerImage{Names: []string{fmt.Sprintf("%s@sha256:%064d", name, i), name + ":v1.24.3"}, SizeBytes: 1 << 27})
		}
		return list
	}()
	managedFields = func() (list []metav1.ManagedFieldsEntry) {
		fields := &metav1.FieldsV1{Raw: []byte(`{"f:status":{` + strings.Repeat(`"f:someFieldOfTheObject":{},`, 50) + `".":{}}}`)}
		for _, manager := range []string{"kubelet", "kube-controller-manager", "cloud-controller-manager", "network"} {
			list = append(list, metav1.ManagedFieldsEntry{Manager: manager, Operation: "Update", APIVersion: "v1", FieldsType: "FieldsV1", FieldsV1: fields})
		}
		return list
	}()
	capacity = v1.ResourceList{
		v1.ResourceCPU: resource.MustParse("64"), v1.ResourceMemory: resource.MustParse("256Gi"),
		v1.ResourcePods: resource.MustParse("250"), v1.ResourceEphemeralStorage: resource.MustParse("500Gi"),
	}
)

func metaOf(name string, number, labels int) metav1.ObjectMeta {
	m := metav1.ObjectMeta{
		Name: name, UID: types.UID(fmt.Sprintf("00000000-0000-4000-8000-%012d", number)), ManagedFields: managedFields,
		Labels: map[string]string{}, Annotations: map[string]string{},
	}
	for i := range labels {
		m.Labels[fmt.Sprint("topology.example.org/label-", i)] = name
		m.Annotations[fmt.Sprint("example.org/annotation-", i)] = "a value of a usual length, for " + name
	}
	return m
}

// BusyNode returns a dual-stack Node, numbered below 16,384, whose heartbeat is now.
// No two have neighbouring ranges or addresses, which the kernel would hold as one.
func BusyNode(number int) *v1.Node {
	high, low := number/128, number%128*2
	node := &v1.Node{
		ObjectMeta: metaOf(fmt.Sprint("node-", number), number, 15),
		Spec:       v1.NodeSpec{PodCIDRs: []string{fmt.Sprintf("10.%d.%d.0/24", high, low), fmt.Sprintf("fd00:1:%x::/64", number)}},
		Status: v1.NodeStatus{Capacity: capacity, Allocatable: capacity, Images: images, Addresses: []v1.NodeAddress{
			{Type: v1.NodeInternalIP, Address: fmt.Sprintf("172.16.%d.%d", high, low+1)},
			{Type: v1.NodeInternalIP, Address: fmt.Sprintf("fd00:2::%x", 2*number+1)},
			{Type: v1.NodeHostName, Address: fmt.Sprint("node-", number)},
		}},
	}
	node.Spec.PodCIDR = node.Spec.PodCIDRs[0]
	for _, kind := range []v1.NodeConditionType{v1.NodeReady, v1.NodeMemoryPressure, v1.NodeDiskPressure, v1.NodePIDPressure, v1.NodeNetworkUnavailable} {
		node.Status.Conditions = append(node.Status.Conditions, v1.NodeCondition{
			Type: kind, Status: v1.ConditionFalse, LastHeartbeatTime: metav1.Now(), Reason: "KubeletReportsIt", Message: "kubelet is posting its status",
		})
	}
	return node
}

// BusyNamespace returns a namespace of a team.
func BusyNamespace(number int) *v1.Namespace {
	return &v1.Namespace{ObjectMeta: metaOf(fmt.Sprint("namespace-", number), number, 5)}
}

// BusyPod returns a pod of the namespace of the same number, with that app label.
func BusyPod(number int, node, app string) *v1.Pod {
	pod := &v1.Pod{ObjectMeta: metaOf(fmt.Sprint("pod-", number), number, 8), Spec: v1.PodSpec{NodeName: node}}
	pod.Namespace, pod.Labels["app"] = fmt.Sprint("namespace-", number), app
	for _, name := range []string{"main", "proxy", "logs"} {
		c := v1.Container{Name: name, Image: images[0].Names[0], Resources: v1.ResourceRequirements{Limits: capacity}}
		for i := range 20 {
			c.Env = append(c.Env, v1.EnvVar{Name: fmt.Sprint("SETTING_", i), Value: "a value of a usual length"})
		}
		pod.Spec.Containers = append(pod.Spec.Containers, c)
	}
	return pod
}
