package outdated

import "ip-masq/pkg/internal/linux/conntrack"

// ListWith is List for a node that also has flows which conntrack does not hold.
func (owners Flows) ListWith(untracked []conntrack.Flow) ([]Group, error) {
	found := grouping{owners, map[Change]*Group{}}
	for _, f := range untracked {
		found.take(f)
	}
	err := conntrack.Each(func(f conntrack.Flow) { found.take(f) })
	return found.sorted(), err
}
