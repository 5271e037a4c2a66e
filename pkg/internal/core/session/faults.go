package session

import "ip-masq/pkg/internal/store/records"

// Faults names each way in which the kernel differs from a live record.
func (s *Session) Faults(r *records.Record) ([]string, error) {
	faults, err := s.Rules.Faults(r)
	if err != nil {
		return nil, err
	}
	unguarded, err := s.Guard.Faults(r)
	return append(faults, unguarded...), err
}
