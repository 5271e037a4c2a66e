version: "2"

run:
  build-tags: [e2e]

linters:
  default: standard
  enable: [depguard, errorlint, misspell, nolintlint, unconvert, ginkgolinter]
  settings:
    # docs/architecture.md shows the layers. Tests may reach past them.
    depguard:
      rules:
        back-ends:
          files: ["**/pkg/internal/{entry,kube,tools,core,store,input}/**", "!$test"]
          deny:
            - {pkg: ip-masq/pkg/internal/rules/iptables$, desc: go through rules/backend}
            - {pkg: ip-masq/pkg/internal/rules/nftables$, desc: go through rules/backend}
            - {pkg: ip-masq/pkg/internal/rules/xtables$, desc: go through rules/backend}
            - {pkg: ip-masq/pkg/internal/rules/foreign$, desc: go through rules/backend}
            - {pkg: ip-masq/pkg/internal/linux/nft$, desc: go through rules/backend}
        real-kernel:
          files: ["**/pkg/internal/**", "!**/pkg/internal/core/inventory/**", "!$test"]
          deny:
            - {pkg: ip-masq/pkg/internal/rules/netfilter$, desc: take the kernel from the host}
        plain-core:
          files: ["**/pkg/internal/{core,store,input/config}/**", "!$test"]
          deny: [{pkg: github.com/containernetworking/cni/, desc: use input/cniresult and base/refusal}]
        below-entry:
          files: ["**/pkg/internal/{kube,tools,core,store,rules,input,linux,base}/**", "!$test"]
          deny: [{pkg: ip-masq/pkg/internal/entry/, desc: layers point down}]
        below-kube:
          files: ["**/pkg/internal/{tools,core,store,rules,input,linux,base}/**", "!$test"]
          deny: [{pkg: ip-masq/pkg/internal/kube/, desc: layers point down}]
        below-tools:
          files: ["**/pkg/internal/{core,store,rules,input,linux,base}/**", "!$test"]
          deny: [{pkg: ip-masq/pkg/internal/tools/, desc: layers point down}]
        below-core:
          files: ["**/pkg/internal/{store,rules,input,linux,base}/**", "!$test"]
          deny: [{pkg: ip-masq/pkg/internal/core/, desc: layers point down}]
        below-store:
          files: ["**/pkg/internal/{rules,input,linux,base}/**", "!$test"]
          deny: [{pkg: ip-masq/pkg/internal/store/, desc: layers point down}]
        below-rules:
          files: ["**/pkg/internal/{input,linux,base}/**", "!$test"]
          list-mode: lax
          allow: [ip-masq/pkg/internal/rules/egress]
          deny: [{pkg: ip-masq/pkg/internal/rules/, desc: layers point down}]
        below-input:
          files: ["**/pkg/internal/{linux,base}/**", "!$test"]
          deny: [{pkg: ip-masq/pkg/internal/input/, desc: layers point down}]
        below-linux:
          files: ["**/pkg/internal/base/**", "!$test"]
          deny: [{pkg: ip-masq/pkg/internal/linux/, desc: layers point down}]
        policy:
          files: ["**/pkg/policy/**", "!$test"]
          deny: [{pkg: ip-masq/pkg/internal/, desc: the decision stands alone}]
    errcheck:
      # A report cut short by a closed pipe is no fault of ours.
      exclude-functions: [fmt.Fprint, fmt.Fprintf, fmt.Fprintln]
    staticcheck:
      dot-import-whitelist: [ip-masq/integration/fixture, github.com/onsi/ginkgo/v2, github.com/onsi/gomega]
    nolintlint:
      require-explanation: true
      require-specific: true

formatters:
  enable: [gofmt]

issues:
  max-issues-per-linter: 0
  max-same-issues: 0
