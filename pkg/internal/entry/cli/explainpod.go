package cli

import (
	"cmp"
	"fmt"
	"strings"

	"github.com/spf13/pflag"

	"ip-masq/pkg/internal/input/config"
	"ip-masq/pkg/internal/input/selector"
)

// labelFlags holds the KEY=VALUE pairs by which explain describes a pod that does not run.
type labelFlags map[config.Object]*[]string

func addLabelFlags(flags *pflag.FlagSet) labelFlags {
	l := labelFlags{}
	for _, object := range []config.Object{config.Pod, config.Namespace, config.Node} {
		l[object] = flags.StringArray(string(object)+"-label", nil, fmt.Sprintf("with --conflist, one `KEY=VALUE` of the %s's labels", object))
	}
	return l
}

func (l labelFlags) given() bool {
	return len(*l[config.Pod])+len(*l[config.Namespace])+len(*l[config.Node]) > 0
}

// describe gives a pod just these labels. With any of them, c is a pod.
func (l labelFlags) describe(c *config.Container) error {
	if l.given() {
		c.MakePod()
	}
	c.Labels = config.Labels{}
	for object, pairs := range l {
		c.Labels[object] = map[string]string{}
		for _, pair := range *pairs {
			key, value, paired := strings.Cut(pair, "=")
			if !paired {
				return usageErrorf("invalid --%s-label %q; use KEY=VALUE", object, pair)
			}
			if err := cmp.Or(selector.CheckKey(key), selector.CheckValue(value)); err != nil {
				return usageErrorf("invalid --%s-label %q; %w", object, pair, err)
			}
			c.Labels[object][key] = value
		}
	}
	return nil
}
