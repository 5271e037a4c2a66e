# scripts/package sets the variables.
name: ip-masq
version: ${VERSION}
arch: ${ARCH}
section: net
license: Apache-2.0
maintainer: The ip-masq authors
description: |-
  CNI plugin that masquerades container traffic, with exemptions
  Decides for each container and destination whether the far end sees the
  container's address or the node's. Run "ip-masq install" to add it to a network.
suggests:
  - iptables
rpm:
  # The default is the builder's host name.
  buildhost: localhost
overrides:
  deb:
    scripts:
      postinstall: deploy/packages/deb-postinst
      preremove: deploy/packages/deb-prerm
      postremove: deploy/packages/deb-postrm
  rpm:
    scripts:
      preinstall: deploy/packages/rpm-pre
      postinstall: deploy/packages/rpm-post
      preremove: deploy/packages/rpm-preun
contents:
  - {src: "${STAGE}/ip-masq", dst: /usr/bin/ip-masq, expand: true}
  - {src: "${STAGE}/man/*", dst: /usr/share/man/man8/, expand: true}
  - {src: "${STAGE}/completion.bash", dst: /usr/share/bash-completion/completions/ip-masq, expand: true}
  - {src: "${STAGE}/completion.fish", dst: /usr/share/fish/vendor_completions.d/ip-masq.fish, expand: true}
  - {src: "${STAGE}/completion.zsh", dst: /usr/share/zsh/vendor-completions/_ip-masq, expand: true, packager: deb}
  - {src: "${STAGE}/completion.zsh", dst: /usr/share/zsh/site-functions/_ip-masq, expand: true, packager: rpm}
  - {src: deploy/systemd/ip-masq.service, dst: /usr/lib/systemd/system/ip-masq.service, file_info: {mode: 0644}}
  - {src: deploy/systemd/90-ip-masq.preset, dst: /usr/lib/systemd/system-preset/90-ip-masq.preset, file_info: {mode: 0644}, packager: rpm}
  - {src: LICENSE, dst: /usr/share/doc/ip-masq/copyright, file_info: {mode: 0644}}
  - {src: docs/policy.schema.json, dst: /usr/share/ip-masq/policy.schema.json, file_info: {mode: 0644}}
  - {dst: /etc/cni/ip-masq.d, type: dir, file_info: {mode: 0755}}
