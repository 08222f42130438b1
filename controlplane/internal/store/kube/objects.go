package kube

import (
	"context"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/rest"

	"fairlead/controlplane/internal/kubeclient"
)

// objects reads and writes the objects of one kind in one namespace.
type objects[T any, P interface {
	*T
	runtime.Object
	metav1.Object
}] struct {
	client              *rest.RESTClient
	namespace, resource string
}

func (o objects[T, P]) request(verb string) *rest.Request {
	return o.client.Verb(verb).Namespace(o.namespace).Resource(o.resource).Timeout(kubeclient.RequestTime)
}

// get returns an object, or if there is none a blank one of that name, which has no version.
func (o objects[T, P]) get(ctx context.Context, name string) (P, error) {
	object := P(new(T))
	err := o.request("GET").Name(name).Do(ctx).Into(object)
	if apierrors.IsNotFound(err) {
		object.SetName(name)
		err = nil
	}
	return object, err
}

// put writes an object unless the server has another version of it, and updates it with the answer.
func (o objects[T, P]) put(ctx context.Context, object P) error {
	request := o.request("POST")
	if object.GetResourceVersion() != "" {
		request = o.request("PUT").Name(object.GetName())
	}
	var answer T
	err := request.Body(object).Do(ctx).Into(P(&answer))
	if err == nil {
		*object = answer
	}
	return err
}

func (o objects[T, P]) delete(ctx context.Context, name string) error {
	if err := o.request("DELETE").Name(name).Do(ctx).Error(); !apierrors.IsNotFound(err) {
		return err
	}
	return nil
}
