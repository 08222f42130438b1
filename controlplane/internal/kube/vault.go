package kube

import (
	"bytes"
	"compress/gzip"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"
	"sync"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"fairlead/controlplane/internal/store"
	"fairlead/internal/envelope"
)

const (
	// partSize leaves room below the 1 MiB that a Secret may hold.
	partSize         = 768 << 10
	annotationWriter = prefix + "writer"
	labelPart        = prefix + "state-part"
	keyData          = "data"
	keyParts         = "parts"
)

// vault is one term's access to the stored state.
//
// The head is a Secret with the start of the compressed state, and the names of the Secrets that hold any more. Those
// parts are written first, under fresh names, so one write to the head commits all. That write is conditional on the
// head's version, and each term starts by changing it, which fences off all earlier terms however long they pause.
type vault struct {
	secrets objects[corev1.Secret, *corev1.Secret]
	owner   *candidate
	active  context.Context
	end     context.CancelCauseFunc

	mu   sync.Mutex
	head *corev1.Secret
	// stored is the checksum of the state, if that is known.
	stored string
	// litter names the parts to delete once the head is known not to need them.
	litter []string
}

func partsOf(head *corev1.Secret) []string { return strings.Fields(string(head.Data[keyParts])) }

// claim makes the head this term's.
func (v *vault) claim(ctx context.Context) error {
	head, err := v.secrets.get(ctx, stateName)
	if err != nil {
		return err
	}
	var parts corev1.SecretList
	if err := v.secrets.request("GET").Param("labelSelector", labelPart).Do(ctx).Into(&parts); err != nil {
		return err
	}
	// The Lease is looked at after the head. So a successor's claim either fails this look, or changes the head later.
	if _, err := v.owner.own(ctx); err != nil {
		return err
	}
	metav1.SetMetaDataAnnotation(&head.ObjectMeta, annotationWriter, v.owner.id)
	if err := v.secrets.put(ctx, head); err != nil {
		return err
	}
	v.head, v.stored = head, ""
	for _, part := range parts.Items {
		v.litter = append(v.litter, part.Name)
	}
	v.sweep(ctx)
	return nil
}

// sweep deletes the litter that the head, just written, does not name.
func (v *vault) sweep(ctx context.Context) {
	needed := partsOf(v.head)
	v.litter = v.discard(ctx, slices.DeleteFunc(v.litter, func(name string) bool { return slices.Contains(needed, name) }))
}

// discard deletes parts, and returns those that are left.
func (v *vault) discard(ctx context.Context, names []string) []string {
	return slices.DeleteFunc(names, func(name string) bool { return v.secrets.delete(ctx, name) == nil })
}

// read returns the state's encoding, or nil if there is none.
func (v *vault) read(ctx context.Context) ([]byte, error) {
	v.mu.Lock()
	defer v.mu.Unlock()
	packed := slices.Clone(v.head.Data[keyData])
	if len(packed) == 0 {
		return nil, nil
	}
	for _, name := range partsOf(v.head) {
		part, err := v.secrets.get(ctx, name)
		if err != nil {
			return nil, err
		}
		packed = append(packed, part.Data[keyData]...)
	}
	var data []byte
	r, err := gzip.NewReader(bytes.NewReader(packed))
	if err == nil {
		data, err = io.ReadAll(r)
	}
	if err != nil {
		return nil, fmt.Errorf("it is %w, or lacks a part; delete it, and the conductor will adopt its agents' snapshot: %w", envelope.ErrDamaged, err)
	}
	v.stored = envelope.Checksum(data)
	return data, nil
}

func (v *vault) write(ctx context.Context, data []byte) error {
	v.mu.Lock()
	defer v.mu.Unlock()
	if v.active.Err() != nil {
		return store.ErrDeposed
	}
	checksum := envelope.Checksum(data)
	if checksum == v.stored {
		return nil
	}
	var packed bytes.Buffer
	// None of these fails with a valid level and a buffer.
	w, _ := gzip.NewWriterLevel(&packed, gzip.BestSpeed)
	_, _ = w.Write(data)
	_ = w.Close()
	pieces := slices.Collect(slices.Chunk(packed.Bytes(), partSize))

	names, err := v.writeParts(ctx, pieces[1:])
	if err != nil {
		v.litter = append(v.litter, v.discard(ctx, names)...)
		return err
	}
	// A write that fails may still have happened, so for now the head may need the old parts or the new.
	v.stored, v.litter = "", slices.Concat(v.litter, partsOf(v.head), names)
	err = v.commit(ctx, map[string][]byte{keyData: pieces[0], keyParts: []byte(strings.Join(names, "\n"))})
	if errors.Is(err, store.ErrDeposed) {
		v.end(err)
	}
	if err != nil {
		return err
	}
	v.stored = checksum
	v.sweep(ctx)
	return nil
}

func (v *vault) writeParts(ctx context.Context, pieces [][]byte) (names []string, _ error) {
	id := strings.ToLower(rand.Text()[:12])
	for i, piece := range pieces {
		names = append(names, fmt.Sprintf("%s-%s-%d", stateName, id, i+1))
		err := v.secrets.put(ctx, &corev1.Secret{
			ObjectMeta: metav1.ObjectMeta{Name: names[i], Labels: map[string]string{labelPart: id}},
			Data:       map[string][]byte{keyData: piece},
		})
		if err != nil {
			return names, err
		}
	}
	return names, nil
}

func (v *vault) commit(ctx context.Context, data map[string][]byte) error {
	put := func(head corev1.Secret) error {
		head.Data = data
		err := v.secrets.put(ctx, &head)
		if err == nil {
			v.head = &head
		}
		return err
	}
	if err := put(*v.head); !apierrors.IsConflict(err) && !apierrors.IsNotFound(err) {
		return err
	}
	// Besides a successor, the cause may be a write of ours whose answer was lost, or someone who labels or deletes Secrets.
	head, err := v.secrets.get(ctx, stateName)
	if err != nil {
		return err
	}
	if head.Annotations[annotationWriter] != v.owner.id {
		if _, err := v.owner.own(ctx); err != nil {
			return err
		}
		metav1.SetMetaDataAnnotation(&head.ObjectMeta, annotationWriter, v.owner.id)
	}
	return put(*head)
}
