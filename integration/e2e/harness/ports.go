package harness

import . "github.com/onsi/ginkgo/v2"

// AddSourcePort makes one more TCP port of the outside answer as [SourcePort] does.
func (o *Outside) AddSourcePort(port string) {
	GinkgoHelper()
	o.listen(port, tellSource)
}
