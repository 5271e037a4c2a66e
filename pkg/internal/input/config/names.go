package config

// GoesByNames reports whether a container's names or requests can change its policy.
func (s *Settings) GoesByNames() bool { return len(s.Workloads) > 0 || !s.AllowRequests.isEmpty() }
