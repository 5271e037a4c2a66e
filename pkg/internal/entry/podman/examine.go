package podman

import (
	"fmt"
	"maps"
	"os"
	"slices"

	"ip-masq/pkg/internal/base/names"
	"ip-masq/pkg/internal/core/inventory"
	"ip-masq/pkg/internal/tools/doctor"
	"ip-masq/pkg/internal/tools/install"
)

const check = string(names.Podman)

// Examine goes by files alone: the periodic doctor has no right to run podman.
func (Engine) Examine(node *inventory.Snapshot) []doctor.Finding {
	if _, err := node.Policies().LastGood(names.Podman.DefaultNetwork()); err != nil && !install.Exists(copyPath) {
		return nil
	}
	findings := examinePassed()
	if err := examineHook(); err != nil {
		message := "podman does not use ip-masq, so its new containers get no policy: " + err.Error()
		return append(findings, doctor.Finding{Level: doctor.Fault, Check: check, Message: message, Remedy: "ip-masq install --podman"})
	}
	const message = "podman is set to call ip-masq in place of netavark. Rootless containers, and networks that are internal or not bridges, go to netavark unchanged"
	return append(findings, doctor.Finding{Level: doctor.OK, Check: check, Message: message})
}

func examineHook() error {
	i, _ := readInstallation()
	if target, _ := os.Readlink(i.Link); target != copyPath || !install.Exists(copyPath) {
		return fmt.Errorf("%s does not lead to the wrapper", i.Link)
	}
	real, err := realBeside(home)
	if err != nil {
		return err
	}
	search, err := readSearchPath(i.Prefix.files())
	if err == nil && !search.leadsTo(i.Link, real) {
		return fmt.Errorf("helper_binaries_dir does not lead to %s first", i.Link)
	}
	return err
}

// examinePassed has one finding for each reason.
func examinePassed() (findings []doctor.Finding) {
	unknown := map[string]bool{}
	for _, note := range readNotes() {
		if install.Exists(note.Namespace) {
			unknown[note.Reason] = note.Unknown
		}
	}
	for _, reason := range slices.Sorted(maps.Keys(unknown)) {
		finding := doctor.Finding{Level: doctor.Warning, Check: check, Message: reason, Remedy: "# put the container on a bridge network, or drop the request"}
		if unknown[reason] {
			finding.Level = doctor.Fault
			finding.Message = "a running container has no policy: podman's call had an unknown form, and went to netavark unchanged: " + reason
			finding.Remedy = "# upgrade ip-masq, and restart the container"
		}
		findings = append(findings, finding)
	}
	return findings
}
