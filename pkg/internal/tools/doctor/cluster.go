package doctor

import (
	"ip-masq/pkg/internal/base/names"
	"ip-masq/pkg/internal/base/words"
	"ip-masq/pkg/internal/core/pods"
)

const seeDaemonSet = "kubectl get pods --all-namespaces -l app.kubernetes.io/name=ip-masq -o wide"

// checkNames is about containers that were adopted by their lease.
func (e *exam) checkNames() {
	var unnamed []string
	finding := Finding{Level: Fault, Check: "names", Remedy: "# restart them"}
	for _, r := range e.Live {
		if rev, err := e.RevisionOf(r); err != nil || r.Unnamed == nil || !rev.Settings.GoesByNames() {
			continue
		}
		unnamed = append(unnamed, names.ShortID(r.ContainerID))
		if pods.Named(r) != r {
			finding.Remedy = e.command("sync")
		}
		if finding.Since.IsZero() || r.Added.Before(finding.Since) {
			finding.Since = r.Added
		}
	}
	if len(unnamed) > 0 {
		finding.Message = "no workload or request applies to " + count(len(unnamed), "container") + " known only by a lease from host-local: " + words.Summary(unnamed)
		e.findings = append(e.findings, finding)
	}
}

// checkCluster says nothing unless a running pod's policy goes by labels or by the cluster's ranges.
func (e *exam) checkCluster() {
	const check = "cluster"
	var concerned, held, behind, rangeless, unfound int
	var reason error
	for _, r := range e.Live {
		today, err := e.Today(r)
		if err != nil || !r.Container.IsPod() && !r.Container.HasOnlyPodName() {
			continue
		}
		needsRanges := pods.NeedsRanges(e.Policies(), today.Settings, r.Container)
		if !needsRanges && !today.Settings.HasSelectors() {
			continue
		}
		concerned++
		switch moved, err := pods.Moved(e.Policies(), r, today); {
		case err != nil:
			held, reason = held+1, err
		case !moved.Container.IsPod() && today.Settings.HasSelectors():
			unfound++
		case needsRanges && moved.Container.RangesID == "":
			rangeless++
		case moved.Revision == r.Revision && (pods.IsBehind(today.Settings, r, moved) || e.Policies().RangesOutdated(r.Container)):
			behind++
		}
	}
	if concerned == 0 {
		return
	}
	if held > 0 {
		e.add(Fault, check, count(held, "pod")+" cannot have the policy that the files give: "+reason.Error(), seeDaemonSet)
	}
	if unfound > 0 {
		e.add(Fault, check, "no selector can match "+count(unfound, "pod")+": the runtime sends no UID, and ip-masq-kube has never run here", seeDaemonSet)
	}
	if rangeless > 0 {
		e.add(Warning, check, "for "+count(rangeless, "pod")+", "+pods.NoRanges, seeDaemonSet)
	}
	if _, err := e.Policies().TodaysRanges(); err != nil {
		e.add(Warning, check, "the cluster's ranges cannot be read: "+err.Error(), seeDaemonSet)
	}
	if behind > 0 {
		e.add(Warning, check, "the labels or Nodes have changed for "+count(behind, "pod"), e.command("sync"))
	}
	if !e.Policies().Cluster().HasWriter() {
		e.add(Warning, check, "ip-masq-kube is not running, so no change of labels or Nodes arrives, and new pods that a selector may concern cannot start", seeDaemonSet)
	}
	e.otherwise(check, "ip-masq-kube is running, and what it last stored is in force for "+count(concerned, "pod"))
}
