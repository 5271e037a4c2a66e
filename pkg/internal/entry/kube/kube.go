// Package kube is ip-masq-kube: all of the DaemonSet that talks to the API server.
package kube

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"os/signal"
	"strings"
	"sync/atomic"
	"syscall"

	"github.com/spf13/pflag"
	"k8s.io/apimachinery/pkg/util/validation"
	"k8s.io/client-go/dynamic"
	coordinationv1 "k8s.io/client-go/kubernetes/typed/coordination/v1"
	corev1 "k8s.io/client-go/kubernetes/typed/core/v1"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"
	"k8s.io/klog/v2"

	"ip-masq/pkg/internal/base/buildinfo"
	"ip-masq/pkg/internal/input/config"
	"ip-masq/pkg/internal/kube/events"
	"ip-masq/pkg/internal/kube/labels"
	"ip-masq/pkg/internal/kube/lease"
	"ip-masq/pkg/internal/kube/status"
	"ip-masq/pkg/internal/kube/taint"
	"ip-masq/pkg/internal/store/facts"
	"ip-masq/pkg/internal/store/holding"
	"ip-masq/pkg/internal/store/nodestatus"
)

const exitFailure, exitUsage = 1, 2

type options struct {
	kubeconfig, nodeName, dataDir, statusDir, taintKey string
	policyNamespace, leaseNamespace                    string
	version                                            bool
}

// Main runs until a signal, and returns the exit status. args omits the program's name.
func Main(args []string) int {
	o, err := parse(args)
	switch {
	case errors.Is(err, pflag.ErrHelp):
		return 0
	case err != nil:
		fmt.Fprintf(os.Stderr, "error: %v\nRun 'ip-masq-kube --help' for usage.\n", err)
		return exitUsage
	case o.version:
		fmt.Println("ip-masq-kube", buildinfo.Version)
		return 0
	}
	log := slog.New(slog.NewTextHandler(os.Stderr, nil))
	klog.SetSlogLogger(slog.New(&quiet{Handler: log.Handler()}))
	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGTERM, syscall.SIGINT)
	defer stop()
	if err := o.run(ctx, log); err != nil {
		log.Error(err.Error())
		return exitFailure
	}
	return 0
}

func parse(args []string) (o options, err error) {
	flags := pflag.NewFlagSet("ip-masq-kube", pflag.ContinueOnError)
	flags.StringVar(&o.kubeconfig, "kubeconfig", "", "`file` that says how to reach the API server (default: the pod's service account)")
	flags.StringVar(&o.nodeName, "node", os.Getenv("NODE_NAME"), "this Node's `name`; NODE_NAME sets it too")
	flags.StringVar(&o.dataDir, "data-dir", config.DefaultDataDir, "the conflist's dataDir, the `folder` under which labels are written")
	flags.StringVar(&o.statusDir, "status-dir", "", "the agent's --status-dir; without this `folder` there are no Events")
	flags.StringVar(&o.taintKey, "startup-taint", "", "`key` of a taint to remove from the Node once the policy is in force")
	flags.StringVar(&o.policyNamespace, "policy-namespace", "", "`namespace` of the policy's ConfigMaps; without it the Node has no row in ipmasqnodes")
	flags.StringVar(&o.leaseNamespace, "lease-namespace", lease.DefaultNamespace, "`namespace` of the Leases that say who holds a floating address")
	flags.BoolVar(&o.version, "version", false, "print the version")
	if err := flags.Parse(args); err != nil || o.version {
		return o, err
	}
	switch keyFaults := validation.IsQualifiedName(o.taintKey); {
	case flags.NArg() > 0:
		return o, fmt.Errorf("unexpected argument %q; the operator's commands are ip-masq's", flags.Arg(0))
	case o.nodeName == "":
		return o, errors.New("no Node is named; give --node, or set NODE_NAME")
	case o.taintKey != "" && len(keyFaults) > 0:
		return o, fmt.Errorf("invalid --startup-taint %q; give the key alone: %s", o.taintKey, strings.Join(keyFaults, "; "))
	case o.taintKey != "" && o.statusDir == "":
		return o, errors.New("--startup-taint needs --status-dir")
	case o.policyNamespace != "" && o.statusDir == "":
		return o, errors.New("--policy-namespace needs --status-dir")
	case o.policyNamespace != "" && len(validation.IsDNS1123Label(o.policyNamespace)) > 0:
		return o, fmt.Errorf("invalid --policy-namespace %q; give a namespace's name", o.policyNamespace)
	case len(validation.IsDNS1123Label(o.leaseNamespace)) > 0:
		return o, fmt.Errorf("invalid --lease-namespace %q; give a namespace's name", o.leaseNamespace)
	}
	return o, nil
}

func (o options) connection() (*rest.Config, error) {
	if o.kubeconfig != "" {
		return clientcmd.BuildConfigFromFlags("", o.kubeconfig)
	}
	connection, err := rest.InClusterConfig()
	if err != nil {
		return nil, fmt.Errorf("%w; outside a pod, give --kubeconfig", err)
	}
	return connection, nil
}

func (o options) run(ctx context.Context, log *slog.Logger) error {
	connection, err := o.connection()
	if err != nil {
		return err
	}
	connection.UserAgent = "ip-masq-kube/" + buildinfo.Version
	client, err := corev1.NewForConfig(connection)
	if err != nil {
		return err
	}

	elections, err := o.elections(connection)
	if err != nil {
		return err
	}

	var labelsKnown atomic.Bool
	var nodeUID atomic.Pointer[string]
	nodeUID.Store(new(""))
	if o.policyNamespace != "" {
		custom, err := dynamic.NewForConfig(connection)
		if err != nil {
			return err
		}
		publisher := &status.Publisher{
			Rows: custom.Resource(status.Resource), Client: client, Namespace: o.policyNamespace,
			NodeName: o.nodeName, StatusDir: o.statusDir, NodeUID: func() string { return *nodeUID.Load() }, Log: log,
		}
		elections.Replaced = publisher.Replaced
		go publisher.Run(ctx)
	}
	go elections.Run(ctx)
	if o.statusDir != "" {
		publisher := events.Publisher{Events: client.Events(events.Namespace), NodeName: o.nodeName, StatusDir: o.statusDir, Log: log}
		go publisher.Run(ctx)
	}
	if o.taintKey != "" {
		inForce := func() bool { return o.isInstalled() && labelsKnown.Load() && o.hasRanges() }
		go taint.Remover{Client: client, NodeName: o.nodeName, Key: o.taintKey, InForce: inForce, Log: log}.Run(ctx)
	}
	return labels.Run(ctx, labels.Options{
		Config: connection, NodeName: o.nodeName, DataDir: o.dataDir, Log: log,
		Ready: labelsKnown.Store, NodeUID: func(uid string) { nodeUID.Store(&uid) },
	})
}

func (o options) elections(connection *rest.Config) (*lease.Elections, error) {
	connection = rest.CopyConfig(connection)
	// The elections pace themselves, and two would exceed the usual 5 requests a second.
	connection.Timeout, connection.QPS = lease.CallTimeout, -1
	leases, err := coordinationv1.NewForConfig(connection)
	cluster := facts.Store{Dir: o.dataDir}.Cluster()
	return &lease.Elections{
		Leases: leases, Namespace: o.leaseNamespace, NodeName: o.nodeName, Cluster: cluster, Holder: holding.Client(cluster.HolderSocket()),
	}, err
}

func (o options) isInstalled() bool {
	told, err := nodestatus.Read(o.statusDir)
	return err == nil && told.InForce
}

// hasRanges is true too of a policy that needs none of the cluster's.
func (o options) hasRanges() bool {
	store := facts.Store{Dir: o.dataDir}.Cluster()
	if !store.RangesWanted() {
		return true
	}
	ranges, err := store.Ranges()
	return err == nil && ranges != nil
}
