package cni

import (
	"errors"
	"fmt"
	"os"
	"strings"

	"github.com/containernetworking/cni/pkg/types"

	"ip-masq/pkg/internal/base/refusal"
	"ip-masq/pkg/internal/core/node"
	"ip-masq/pkg/internal/rules/backend"
)

// Coded gives err its CNI code.
func Coded(err error) error {
	_, isPath := errors.AsType[*os.PathError](err)
	_, isLink := errors.AsType[*os.LinkError](err)
	coded, hasCode := errors.AsType[*types.Error](err)
	refused, isRefusal := errors.AsType[*refusal.Error](err)
	switch {
	case err == nil:
		return nil
	case hasCode:
		return coded
	case isRefusal:
		return types.NewError(codeOf(refused.Kind), refused.Message, refused.Remedy)
	case node.Busy(err):
		return types.NewError(types.ErrTryAgainLater, err.Error(), "")
	case errors.Is(err, backend.ErrNoProgram):
		return types.NewError(types.ErrInvalidNetworkConfig, err.Error(), "")
	case isPath, isLink:
		return types.NewError(types.ErrIOFailure, err.Error(), "make dataDir a writable folder with free space")
	}
	return types.NewError(types.ErrInternal, err.Error(), "")
}

func codeOf(kind refusal.Kind) uint {
	switch kind {
	case refusal.Unworkable:
		return types.ErrInvalidNetworkConfig
	case refusal.Undecodable:
		return types.ErrDecodingFailure
	case refusal.Unreadable:
		return types.ErrIOFailure
	case refusal.NoContainer:
		return types.ErrUnknownContainer
	case refusal.NotYet:
		return types.ErrTryAgainLater
	}
	return types.ErrInternal
}

// withRemedy completes those of skel's own errors that name no key or remedy.
func withRemedy(e *types.Error) *types.Error {
	const validName = "use letters, digits, '_', '.' and '-', and start with a letter or digit"
	switch {
	case strings.HasPrefix(e.Msg, "invalid characters found in network name"):
		return types.NewError(e.Code, fmt.Sprintf("invalid network name %q", e.Details), validName)
	case strings.HasPrefix(e.Msg, "invalid characters in containerID"):
		return types.NewError(e.Code, fmt.Sprintf("invalid containerID %q in CNI_CONTAINERID", e.Details), validName)
	case strings.HasPrefix(e.Msg, "interface name"):
		return types.NewError(e.Code, fmt.Sprintf("invalid CNI_IFNAME %q: %s", os.Getenv("CNI_IFNAME"), e.Msg), "use a name such as eth0")
	case e.Msg == "missing network name":
		return types.NewError(e.Code, e.Msg, `set "name" in the conflist`)
	case e.Msg == "incompatible CNI versions":
		return types.NewError(e.Code, e.Msg+": "+e.Details, `set "cniVersion" in the conflist to a supported one`)
	}
	return e
}

// NotAvailable turns err, unless it is nil, into STATUS's refusal.
func NotAvailable(err error) error {
	if err == nil {
		return nil
	}
	return types.NewError(types.ErrPluginNotAvailable, "ip-masq cannot add containers", Coded(err).Error())
}
