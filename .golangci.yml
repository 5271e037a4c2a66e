version: "2"

run:
  build-tags: [e2e]

linters:
  default: standard
  enable: [errorlint, misspell, nolintlint, unconvert, ginkgolinter]
  settings:
    errcheck:
      # A report cut short by a closed pipe is no fault of ours.
      exclude-functions: [fmt.Fprint, fmt.Fprintf, fmt.Fprintln]
    staticcheck:
      dot-import-whitelist: [github.com/onsi/ginkgo/v2, github.com/onsi/gomega]
    nolintlint:
      require-explanation: true
      require-specific: true

formatters:
  enable: [gofmt]

issues:
  max-issues-per-linter: 0
  max-same-issues: 0
