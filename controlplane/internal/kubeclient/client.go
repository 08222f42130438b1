// Package kubeclient reaches a cluster's API server. It speaks to three API groups through plain REST clients, since
// client-go's clientset would double the program.
package kubeclient

import (
	"errors"
	"fmt"
	"log/slog"
	"os"
	"strings"
	"sync"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/runtime/serializer"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"
	"k8s.io/klog/v2"

	"fairlead/internal/buildinfo"
	"fairlead/internal/config"
)

const podNamespaceFile = "/var/run/secrets/kubernetes.io/serviceaccount/namespace"

// RequestTime bounds every request but a watch.
const RequestTime = 15 * time.Second

// Client is the way to a cluster's API server.
type Client struct {
	Core, Discovery, Coordination *rest.RESTClient
	// Namespace is where a store keeps its objects.
	Namespace string
}

// klog's logger is global, and may not be set while it is in use.
var redirectLog sync.Once

// New reads the credentials for a cluster. It sends nothing.
func New(cfg *config.Kubernetes, log *slog.Logger) (*Client, error) {
	redirectLog.Do(func() { klog.SetSlogLogger(log) })
	base, namespace, err := credentials(cfg)
	if err != nil {
		return nil, err
	}
	base.UserAgent = "fairlead/" + buildinfo.Version()
	base.ContentType = runtime.ContentTypeProtobuf
	// Few requests are in flight at once, and the server has its own flow control.
	base.QPS = -1

	scheme := runtime.NewScheme()
	if err := errors.Join(corev1.AddToScheme(scheme), discoveryv1.AddToScheme(scheme), coordinationv1.AddToScheme(scheme)); err != nil {
		return nil, err
	}
	base.NegotiatedSerializer = serializer.NewCodecFactory(scheme).WithoutConversion()
	group := func(path string, version schema.GroupVersion) *rest.RESTClient {
		own := rest.CopyConfig(base)
		own.APIPath, own.GroupVersion = path, &version
		client, failure := rest.RESTClientFor(own)
		if failure != nil {
			err = fmt.Errorf("kubernetes: %w", failure)
		}
		return client
	}
	c := &Client{
		Core: group("/api", corev1.SchemeGroupVersion), Discovery: group("/apis", discoveryv1.SchemeGroupVersion),
		Coordination: group("/apis", coordinationv1.SchemeGroupVersion), Namespace: namespace,
	}
	return c, err
}

func credentials(cfg *config.Kubernetes) (base *rest.Config, namespace string, err error) {
	if cfg.Kubeconfig != "" {
		// The usual loader would fall back on the pod's account, and so on another cluster, if the file were empty.
		file, err := (&clientcmd.ClientConfigLoadingRules{ExplicitPath: cfg.Kubeconfig}).Load()
		if err == nil {
			base, err = clientcmd.NewDefaultClientConfig(*file, nil).ClientConfig()
		}
		if err != nil {
			return nil, "", fmt.Errorf("kubeconfig %s: %w", cfg.Kubeconfig, err)
		}
		return base, cfg.Namespace, nil
	}
	if base, err = rest.InClusterConfig(); err != nil {
		return nil, "", fmt.Errorf(`kubernetes: outside a pod, set "kubeconfig": %w`, err)
	}
	if cfg.Namespace != "" {
		return base, cfg.Namespace, nil
	}
	own, err := os.ReadFile(podNamespaceFile)
	if err != nil {
		return nil, "", fmt.Errorf(`kubernetes: the pod's namespace is unknown; set "namespace": %w`, err)
	}
	return base, strings.TrimSpace(string(own)), nil
}
