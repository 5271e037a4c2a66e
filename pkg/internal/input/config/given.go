package config

const (
	keyNetworkName, keyContainerName     = "NETWORK_NAME", "CONTAINER_NAME"
	keyComposeProject, keyComposeService = "COMPOSE_PROJECT", "COMPOSE_SERVICE"
)

// Given holds the keys of match that we set ourselves. They stand apart from
// CNI_ARGS, into which a container's owner may write.
type Given struct {
	// Network is the name that the runtime knows.
	Network string `json:"network,omitempty"`
	// The rest is known under podman 5 and Docker alone.
	Name           string `json:"name,omitempty"`
	ComposeProject string `json:"composeProject,omitempty"`
	ComposeService string `json:"composeService,omitempty"`
}

// field is nil for a key of CNI_ARGS.
func (g *Given) field(key string) *string {
	switch key {
	case keyNetworkName:
		return &g.Network
	case keyContainerName:
		return &g.Name
	case keyComposeProject:
		return &g.ComposeProject
	case keyComposeService:
		return &g.ComposeService
	}
	return nil
}

// value returns what a key of match is compared with.
func (c *Container) value(key string) (value string, present bool) {
	if given := c.Given.field(key); given != nil {
		return *given, *given != ""
	}
	value, present = c.Args[key]
	return value, present
}

// TrustArgs is for a container that the operator makes up, whose arguments may set our keys too.
func (c *Container) TrustArgs() {
	for key, value := range c.Args {
		if given := c.Given.field(key); given != nil {
			*given = value
		}
	}
}
